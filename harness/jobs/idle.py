"""Measures which side of a job waits for the other, and says at the end what would even them out."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from harness.runtime import ledger
from harness.runtime.activity import EPISODES, KINDS
from harness.state import Metrics

_WORTH_SAYING = 0.15


class IdleMeter:
    """The meter divides the time since it was last read, so its readings cover the whole run."""

    def __init__(self) -> None:
        ledger.take()
        self._since = time.time()

    def read(self, servers: int, train_s: float | None) -> Metrics:
        """`train_s` is the time for which the trainer has worked since the last reading."""
        totals, spans = ledger.take()
        start, self._since = self._since, time.time()
        seconds = self._since - start
        metrics = {"time/wall": seconds}
        if train_s is not None:
            metrics["train/idle_share"] = max(0.0, 1 - train_s / seconds)
        if servers:
            metrics["engine/idle_share"] = max(0.0, 1 - _busy_s(spans, start) / (servers * seconds))
        if totals[ledger.PROMPT_TOKENS]:
            metrics["engine/cache_hit_rate"] = totals[ledger.CACHED_TOKENS] / totals[ledger.PROMPT_TOKENS]
        if totals[EPISODES]:
            metrics |= {f"rollout/time/{kind}": totals[kind] / totals[EPISODES] for kind in KINDS}
        return metrics


def _busy_s(spans: list[ledger.Span], since: float) -> float:
    """Sums, over the servers, the time in which each had a request and was not paused."""
    by_server = defaultdict(list)
    for span in spans:
        by_server[span.server].append(span)
    pauses = by_server.pop(ledger.PAUSED, [])
    return sum(_covered_s([*own, *pauses], since) - _covered_s(pauses, since) for own in by_server.values())


def _covered_s(spans: Iterable[ledger.Span], since: float) -> float:
    seconds = 0.0
    for span in sorted(spans, key=lambda each: each.start):
        seconds += max(0.0, span.end - max(span.start, since))
        since = max(since, span.end)
    return seconds


def advice(settings: dict[str, Any], lines: list[Metrics]) -> Iterator[str]:
    """Yields lines that say how long each side waited in these steps, and which setting would change that."""
    lines = [line for line in lines if "train/idle_share" in line and "engine/idle_share" in line]
    wall_s = sum(line["time/wall"] for line in lines)
    if not wall_s or "data" in settings["sft"]:
        return

    def mean(name: str) -> float:
        return sum(line.get(name, 0) * line["time/wall"] for line in lines) / wall_s

    def share_of(name: str) -> float:
        return sum(line.get(name, 0) for line in lines) / wall_s

    trainer, engine = mean("train/idle_share"), mean("engine/idle_share")
    yield f"The trainer waited for {trainer:.0%} of the time, and the engine for {engine:.0%}."
    remedies = {
        "time/eval_wait": ("evals", "raise eval.interval, lower eval.n_tasks, or add a server"),
        "time/checkpoint": ("checkpoints", "raise checkpoint_interval or checkpoint_minutes, or use a faster disk"),
        "time/publish": (
            "weight updates",
            "trainer.lora.rank shrinks them, and servers apart take a broadcast",
        ),
    }
    for name, (what, remedy) in remedies.items():
        if share_of(name) > _WORTH_SAYING:
            yield f"  {share_of(name):.0%} went on {what}: {remedy}."
    times = {kind: mean(f"rollout/time/{kind}") for kind in KINDS}
    engine -= sum(map(share_of, remedies))  # Moving GPUs would mend none of those waits.
    yield f"  {_remedy(settings, share_of('time/rollout'), engine, times)}"


def _remedy(settings: dict[str, Any], for_rollouts: float, engine_idle: float, times: dict[str, float]) -> str:
    """`for_rollouts` is the share of the time for which the trainer waited for a batch."""
    has_cluster = "cluster" in settings
    if max(for_rollouts, engine_idle) <= _WORTH_SAYING:
        return "Rollouts and training are in balance."
    if not settings["max_staleness"]:
        return "They take turns: with a device for each, max_staleness = 1 or more lets them overlap."
    if for_rollouts <= _WORTH_SAYING:
        more = "move GPUs from cluster.servers to cluster.trainer_ranks" if has_cluster else "give it a [cluster]"
        return f"The trainer is the slower: {more}, or set trainer.lora.rank."
    if engine_idle <= _WORTH_SAYING:
        more = "move GPUs from cluster.trainer_ranks to cluster.servers" if has_cluster else "raise engine.servers"
        return f"The engine is the slower: {more}."
    longest = max((kind for kind in times if kind != "queue"), key=times.__getitem__)
    started = (1 + settings["max_staleness"]) * settings["rollout_batch_size"] * settings["n_samples_per_prompt"]
    key = "max_in_flight" if settings["max_in_flight"] < started else "max_staleness or over_sampling_groups"
    return f"Both wait for episodes, mostly for rollout/time/{longest}: raise {key}, so that more run at once."
