"""Finds the least change to a job's settings with which it fits."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from harness.config.rules import unmet_for_colocation
from harness.config.schema import ClusterConfig, Config
from harness.trainer.degrees import Degrees, why_not_divisible

Change = dict[str, Any]
"""These are new values, by dotted key."""

_MOST_RANKS = 1024
_LORA = {"trainer.lora.rank": 32}


def least_change(
    args: Config, fits: Callable[[Config], bool], gpus_of_a_node: int, *, may_add_gpus: bool
) -> str | None:
    """Fewer GPUs come first, and then fewer keys. LoRA, which changes what is learnt, is named beside the others."""
    tries = (_least_on(layout, args, fits, gpus_of_a_node) for layout in _layouts(args, may_add_gpus))
    found = next(filter(None, tries), None)
    changes = [found] if found else []
    if may_add_gpus and not args.trainer.lora.rank and fits(changed(args, _LORA)):
        changes.append(_LORA)
    texts = (" and ".join(f"{key} = {json.dumps(value)}" for key, value in each.items()) for each in changes)
    return ", or with ".join(texts) or None


def changed(table: Any, change: Change) -> Any:
    """Returns a copy of a config, or of one of its tables."""
    for key, value in change.items():
        name, _, rest = key.partition(".")
        new = changed(getattr(table, name) or ClusterConfig(), {rest: value}) if rest else value
        table = table.model_copy(update={name: new})
    return table


def _layouts(args: Config, may_add_gpus: bool) -> Iterator[Change]:
    """Yields ways to place ranks and servers: as they are, all on the GPUs that the job has, and on ever more."""
    yield {}
    cluster = args.cluster or ClusterConfig()
    ranks, per_server = cluster.trainer_ranks, cluster.gpus_per_server or 1
    gpus = ranks + cluster.servers * per_server
    if cluster.colocate:
        if cluster.servers % 2 == 0 and per_server < 8:  # Fewer servers hold fewer copies of the weights.
            yield {"cluster.servers": cluster.servers // 2, "cluster.gpus_per_server": 2 * per_server}
    elif args.cluster and not args.engine.urls and gpus % per_server == 0:
        placed = {"cluster.colocate": True, "cluster.trainer_ranks": gpus, "cluster.servers": gpus // per_server}
        yield placed | ({"max_staleness": 0} if args.max_staleness else {})
    if not may_add_gpus:
        return
    engine = {"engine.type": "sglang"} if args.engine.type != "sglang" else {}
    more = ranks if not args.cluster else 2 * ranks  # A cluster's one rank has a GPU to itself.
    while more <= _MOST_RANKS:
        servers = {"cluster.servers": more // per_server} if cluster.colocate else {}
        yield {"cluster.trainer_ranks": more} | servers | engine
        more *= 2


def _least_on(layout: Change, args: Config, fits: Callable[[Config], bool], gpus_of_a_node: int) -> Change | None:
    placed = changed(args, layout)
    if why_not_divisible(placed, Degrees.of(placed)) or unmet_for_colocation(placed):
        return None
    most = min(Degrees.of(placed).ranks, gpus_of_a_node)  # Exchanges between nodes are slow.
    contexts, experts = (_higher_degrees(placed, kind, most) for kind in ("context_parallel", "expert_parallel"))
    offloads: list[Change] = [{}, {"trainer.offload": not args.trainer.offload}]
    divisions = [{}, *contexts, *experts, *(each | widest for each in contexts for widest in experts[-1:])]
    # Each try takes seconds, so first the divisions that save the most.
    best = [*contexts[-1:], *divisions[-1:]]
    if not any(fits(changed(placed, division | offload)) for division in best for offload in offloads):
        return None
    changes = sorted((division | offload for division in divisions for offload in offloads), key=len)
    return layout | next(change for change in changes if fits(changed(placed, change)))


def _higher_degrees(args: Config, key: str, most: int) -> list[Change]:
    degrees = range(getattr(args.trainer, key) + 1, most + 1)
    tried = (({f"trainer.{key}": degree}, changed(args, {f"trainer.{key}": degree})) for degree in degrees)
    return [change for change, other in tried if not why_not_divisible(other, Degrees.of(other))]
