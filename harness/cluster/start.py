"""Starts Ray's nodes without the parts that contact other hosts, or that listen for clients which we never have."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

_LEFT_OUT = {
    # With no dashboard it holds only the usage module, which asks cloud metadata addresses even if reports are off.
    "ray._private.node.Node.start_api_server": None,
    "ray._private.node.Node.start_ray_client_server": None,
    # Ray asks Google's metadata address about any TPU that it finds.
    "ray._private.accelerators.tpu.TPUAcceleratorManager.get_current_node_num_accelerators": 0,
}
"""Ray has no setting for these, so each returns this and does nothing. A Ray that lacks one of them does not start."""


@contextmanager
def staying_local() -> Iterator[None]:
    with ExitStack() as patches:
        for name, result in _LEFT_OUT.items():
            patches.enter_context(mock.patch(name, return_value=result))
        yield


def start_node(flags: list[str]) -> None:
    """Run `ray start` with `flags`, and exit as it does."""
    from ray.scripts.scripts import start

    with staying_local():
        start(flags, prog_name="harness ray start")
