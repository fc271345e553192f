"""Knows where on a Ray cluster each trainer rank goes, and which servers may share its GPU."""

import asyncio
import os
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from harness.errors import UsageError
from harness.hardware.gpus import Host, this_host


class SharedGpus(NamedTuple):
    """These GPUs of one node have ranks on them, and one server."""

    node: str
    ids: list[str]


class RankPlaces:
    """A node's ranks get neighbouring numbers, so that those which share a pass or the experts stay within it."""

    def __init__(self, group: PlacementGroup) -> None:
        """`group` is ready, and has a bundle for each rank."""
        by_node = defaultdict(list)
        for bundle, node in sorted(placement_group_table(group)["bundles_to_node_id"].items()):
            by_node[node].append(PlacementGroupSchedulingStrategy(group, bundle))
        self._by_node = dict(sorted(by_node.items(), key=lambda each: -len(each[1])))
        self.of_ranks = [place for places in self._by_node.values() for place in places]

    async def host(self) -> Host | None:
        """Returns the first rank's, which has the most ranks."""
        node = next(iter(self._by_node))
        [gpus] = [int(each["Resources"]["GPU"]) for each in ray.nodes() if each["NodeID"] == node]
        host = await _on_the_gpu(self.of_ranks[0], this_host)
        return host and replace(host, gpus=gpus)  # Ray shows a task only its own.

    async def for_servers(self, gpus_per_server: int) -> list[SharedGpus]:
        """Ask before the ranks start."""
        found = []
        for node, places in self._by_node.items():
            if len(places) % gpus_per_server:
                raise UsageError(
                    f"cluster.colocate: a node has {len(places)} of the ranks, "
                    f"which cluster.gpus_per_server = {gpus_per_server} does not divide"
                )
            ids = await asyncio.gather(*(_on_the_gpu(place, _own_gpu) for place in places))
            found += [SharedGpus(node, ids[at : at + gpus_per_server]) for at in range(0, len(ids), gpus_per_server)]
        return found


def _on_the_gpu(place: PlacementGroupSchedulingStrategy, work: Any) -> Any:
    return ray.remote(num_cpus=0, num_gpus=1, scheduling_strategy=place)(work).remote()


def _own_gpu() -> str:
    return os.environ["CUDA_VISIBLE_DEVICES"]
