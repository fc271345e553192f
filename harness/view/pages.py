"""What each page shows. Only the steps that a page needs are read."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from harness.state import FATES, Branch, RolloutState
from harness.store import layout, parquet
from harness.view.charts import HEIGHT, WIDTH, charts

PAGE_ROWS = 100

Query = dict[str, str]


def _matching(run: Path, query: Query) -> Iterator[tuple[layout.Part, RolloutState]]:
    """Newest first."""
    step = int(query["step"]) if "step" in query else None
    low = float(query.get("min_reward", "-inf"))
    high = float(query.get("max_reward", "inf"))
    by_reward = "min_reward" in query or "max_reward" in query
    for part in reversed(layout.parts(run)):
        if step not in (None, part.step):
            continue
        for sample in parquet.read_summary(part):
            named = all(query.get(key) in (None, getattr(sample, key)) for key in ("env", "fate"))
            if named and (not by_reward or (sample.reward is not None and low <= sample.reward <= high)):
                yield part, sample


def overview(run: Path, query: Query) -> dict[str, Any]:
    lines = layout.read_metrics(run)
    config = layout.read_config(run)
    offset = int(query.get("offset", 0))
    rows = list(itertools.islice(_matching(run, query), offset, offset + PAGE_ROWS + 1))
    envs = [*config.get("env", ()), *config.get("eval", {}).get("envs", ())]
    return {
        "config": config,
        "step": lines[-1]["step"] if lines else 0,
        "charts": charts(lines),
        "size": (WIDTH, HEIGHT),
        "rows": rows[:PAGE_ROWS],
        "older": query | {"offset": offset + PAGE_ROWS} if len(rows) > PAGE_ROWS else None,
        "envs": sorted({env["name"] for env in envs}),
        "fates": FATES,
    }


def group(run: Path, query: Query) -> dict[str, Any]:
    wanted = (int(query["step"]), query["mode"])
    [part] = (part for part in layout.parts(run) if (part.step, part.mode) == wanted)
    samples = list(parquet.read(part, only_group=int(query["group"])))
    if not samples:
        raise KeyError("group")
    return {"part": part, "samples": samples}


def rollout(run: Path, query: Query) -> dict[str, Any]:
    found = group(run, query)
    sample = next(sample for sample in found["samples"] if sample.index == int(query["index"]))
    branches = [list(_pieces(_tokenizer(run), branch)) for branch in sample.branches]
    return {"part": found["part"], "sample": sample, "branches": branches}


@functools.cache
def _tokenizer(run: Path) -> Tokenizer:
    return Tokenizer.from_file(str(run / "tokenizer.json"))


@dataclass
class Piece:
    text: str
    logprob: float | None = None
    """None for a stretch that is not trained."""
    version: int = 0

    @property
    def shade(self) -> int:
        """0 for a sure token, to 9 for a surprise."""
        return min(9, int(10 * (1 - math.exp(min(0.0, self.logprob or 0.0)))))


def _pieces(tokenizer: Tokenizer, branch: Branch) -> Iterator[Piece]:
    stream = DecodeStream(skip_special_tokens=False)  # Holds back a token that ends inside a character.
    for trained, stretch in itertools.groupby(range(len(branch.tokens)), branch.loss_mask.__getitem__):
        texts = [(i, stream.step(tokenizer, branch.tokens[i]) or "") for i in stretch]
        if trained:
            yield from (Piece(text, branch.logprobs[i], branch.versions[i]) for i, text in texts)
        else:
            yield Piece("".join(text for _, text in texts))
