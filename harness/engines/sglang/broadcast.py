"""Weights straight from the trainer's memory to the servers', through a process group. Disk is the fall-back."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

import tenacity

from harness.engines.sglang.http import ServerError
from harness.engines.sglang.needs import nccl_variables
from harness.engines.sglang.server import Server, on_each
from harness.engines.sglang.transfer import Transfer, Update
from harness.errors import UsageError
from harness.models.wire import BROADCAST_TIMEOUT_S, TensorSpec
from harness.runtime.aio import cancel, clean_up
from harness.runtime.error_text import describe
from harness.trainer.learner import Learner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _BroadcastGroup:
    name: str
    weights: Learner
    servers: list[Server]


class BroadcastTransfer(Transfer):
    _group: _BroadcastGroup | None = None
    _buckets: Sequence[dict[str, TensorSpec]] = ()
    _is_possible = True
    _membership_changed = False

    async def check(self, weights: Learner, servers: list[Server]) -> None:
        """With two NCCLs, the first broadcast would fail or hang."""
        if not (difference := await self._nccl_difference(weights, servers[0])):
            return
        if self._config.weight_transfer == "broadcast":
            raise UsageError(f"engine.weight_transfer = 'broadcast' cannot work: {difference}")
        log.warning("weights go by disk, which is slower than a broadcast: %s", difference)
        self._is_possible = False

    async def _nccl_difference(self, weights: Learner, server: Server) -> str | None:
        if server.info["device"] != "cuda":
            return None
        if (wanted := nccl_variables(server.info)) != nccl_variables({}):
            return f"the trainer needs {' '.join(map('='.join, wanted.items()))}, as {server.url} has"
        ours = await weights.cuda_report()
        if not server.process:
            log.warning("%s does not say which NCCL it has; a broadcast needs the trainer's, %s", server.url, ours.nccl)
            return None
        theirs = await server.process.cuda_report()
        if ours.nccl == theirs.nccl:
            return None
        return (
            f"the trainer loads NCCL {ours.nccl} (torch {ours.torch}) and SGLang loads {theirs.nccl} "
            f"(torch {theirs.torch}); install agent-rl-harness[cuda]"
        )

    async def prepare(self, update: Update, servers: list[Server]) -> list[ServerError]:
        if not self._is_possible:
            return await super().prepare(update, servers)
        self._buckets = self._buckets or await update.weights.buckets(self._dtype)
        return await on_each(servers[:1], partial(self._expect, update))

    async def resend(self, update: Update, server: Server) -> bool:
        self._membership_changed = True  # It may be a new process, at the same address.
        return await super().resend(update, server)

    async def close(self) -> None:
        await clean_up([self._destroy_group()])

    async def _send(self, update: Update, servers: list[Server]) -> list[ServerError]:
        paused = [server for server in servers if server.is_up]
        if self._is_possible and paused:
            try:
                await self._broadcast(update, paused)
                return []
            except RuntimeError as error:  # A server's refusal, a deadline, or torch's.
                log.warning("broadcast failed, so this update goes by disk: %s", describe(error))
                await self._destroy_group()
        return await super()._send(update, servers)

    async def _broadcast(self, update: Update, servers: list[Server]) -> None:
        group = self._group
        if not group or self._membership_changed or (group.weights, group.servers) != (update.weights, servers):
            await self._destroy_group()
            group = await self._form_group(update.weights, servers)
        try:
            await _together(*(_ask(server, "/begin_weight_update") for server in servers))
            await self._send_buckets(update, group)
        except BaseException:
            await clean_up(server.control("/end_weight_update") for server in servers)
            raise
        await _together(*(_ask(server, "/end_weight_update") for server in servers))

    async def _send_buckets(self, update: Update, group: _BroadcastGroup) -> None:
        buckets = self._buckets
        for bucket in buckets:
            body = {
                "names": list(bucket),
                "shapes": [spec.shape for spec in bucket.values()],
                "dtypes": [spec.dtype for spec in bucket.values()],
                "load_format": "flattened_bucket",
                "group_name": group.name,
                "weight_version": update.label,
                "flush_cache": bucket is buckets[-1],
            }
            receiving = [_ask(server, "/update_weights_from_distributed", **body) for server in group.servers]
            await _together(update.weights.broadcast(list(bucket), self._dtype), *receiving)

    async def _form_group(self, weights: Learner, servers: list[Server]) -> _BroadcastGroup:
        """The learner is rank 0, and each server's ranks follow."""
        name = f"harness-{uuid.uuid4().hex}"
        self._group = _BroadcastGroup(name, weights, servers)
        self._membership_changed = False
        ranks = [server.info["tp_size"] for server in servers]
        size = 1 + sum(ranks)
        host, port, backend = await weights.host_group(servers[0].url, servers[0].info["device"])
        body = {"master_address": host, "master_port": port, "world_size": size, "backend": backend}
        joining = [
            _ask(server, "/init_weights_update_group", **body, group_name=name, rank_offset=1 + sum(ranks[:i]))
            for i, server in enumerate(servers)
        ]
        await _together(weights.join_group(name, size), *joining)
        return self._group

    async def _destroy_group(self) -> None:
        """On every side, as a group holds GPU memory. One that has failed is of no further use."""
        group = self._group
        self._group = None
        if group:
            # The trainer's side first: that ends the wait of a server which could not answer otherwise.
            await asyncio.gather(group.weights.leave_group(), return_exceptions=True)
            await clean_up(
                each.control("/destroy_weights_update_group", group_name=group.name) for each in group.servers
            )


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, ServerError) and error.status == HTTPStatus.SERVICE_UNAVAILABLE


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_busy),
    wait=tenacity.wait_exponential(0.25),
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)
async def _ask(server: Server, route: str, **body: Any) -> None:
    """The others wait for `server` inside the group, so a busy one is asked again, and a silent one has a deadline."""
    try:
        await asyncio.wait_for(server.control(route, **body), BROADCAST_TIMEOUT_S)
    except TimeoutError:
        raise ServerError(f"{server.url}{route} did not answer in {BROADCAST_TIMEOUT_S:g} s") from None


async def _together(*work: Awaitable[object]) -> None:
    """The first error ends the wait for the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)
