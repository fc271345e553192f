"""What reading one conversation of `sft.data` costs, by its turns."""

import contextlib
import itertools
import json
import tempfile
import time
from pathlib import Path

from e2e.bench.common import tool_tokenizer
from harness.sft.source import SftSource
from harness.testing import stub_model
from tests.helpers.long_rows import KINDS, long_conversation
from tests.helpers.support import config

_RUNS = itertools.count()


def seconds(model, renderer, turns, kind):
    with tempfile.NamedTemporaryFile("w") as file:
        # Each has texts of its own, or only the short ones would come from the cache of tokens.
        json.dump(long_conversation(turns, kind, first=1000 * next(_RUNS)), file)
        file.flush()
        args = config(model=model, renderer={"name": renderer}, sft={"data": file.name})
        started = time.process_time()
        SftSource(args, Path(file.name))
        return time.process_time() - started


def compare(tiny):
    """Reports the least seconds of three, for a conversation and for one of ten times the turns."""
    turns, repeats, kinds = (2, 1, KINDS[:1]) if tiny else (40, 3, KINDS)
    ours = {}
    with contextlib.nullcontext() if tiny else tool_tokenizer() as smol:
        for renderer, model in {"template": stub_model(), **({} if tiny else {"qwen3": smol})}.items():
            for kind in kinds:
                short, long = (
                    min(seconds(model, renderer, n, kind) for _ in range(repeats)) for n in (turns, 10 * turns)
                )
                ours[f"{renderer}, {kind}"] = {
                    "short_s": round(short, 3),
                    "long_s": round(long, 3),
                    "ratio": round(long / short, 1),
                }
    return {"turns": turns, "ours": ours}
