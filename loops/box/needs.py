"""Checks that this machine can start boxes, and that a task or an agent can run in one."""

import asyncio
import os
import sys
from contextlib import suppress

import verifiers.v1 as vf

from harness.adapter.harbor import needs as harbor
from harness.errors import TaskRefused, UsageError
from harness.runtime.error_text import describe
from harness.runtime.logs import warn_once
from loops.box import cgroups, layout, scratch, uplink
from loops.box.opening import NEEDS_ATTRIBUTES, keeps_attributes
from loops.box.runtime import BubblewrapConfig, BubblewrapRuntime
from loops.box.sources import source_of
from loops.images.cache import ImageCache
from loops.images.image import ImageError, Source, needs_ids
from loops.images.tools import ImageFailed, require
from loops.linux.ids import HOW_TO_GET_IDS

SETUP_TIMEOUT_S = 300


def check_task(config: BubblewrapConfig, data: vf.TaskData) -> None:
    """`config` is the box as the task has changed it."""
    task = f"the task {data.name or data.idx}"
    if config.gpu:
        raise TaskRefused(f"{task} needs a GPU, which a box lacks")
    if config.network_restricted and config.allow:
        raise TaskRefused(f"{task} filters the network by host, and a box has all of it or none")
    source = source_of(config)
    if why := harbor.why_no_box(data, has_image=source is not None):
        raise TaskRefused(f"{task} {why}")
    if sys.platform != "linux":  # `try_box` refuses it.
        return
    for user in harbor.users_of(data):
        if not source and os.geteuid():
            raise TaskRefused(f"{task} runs as {user}, and a box without an image has only your own user")
        if needs_ids(user):
            raise TaskRefused(f"{task} runs as {user}, and {HOW_TO_GET_IDS}")
    if source:
        if not keeps_attributes(config.options.scratch):
            raise UsageError(f"{task} has the image {source.name}, and {NEEDS_ATTRIBUTES}")
        with suppress(ImageFailed, OSError):  # A Dockerfile that cannot be read fails its task alone.
            _check_source(task, source, ImageCache(config.options.image_cache, 0))


def _check_source(task: str, source: Source, cache: ImageCache) -> None:
    if not (image := cache.peek(source)):
        source.check_programs()
        for base in source.bases():
            _check_source(task, base, cache)
    elif why := image.why_unusable:
        raise TaskRefused(f"{task} has the image {source.name}: {why}")


def check_cpu_limit(config: BubblewrapConfig) -> None:
    if config.cpus and not any("cpu" in parent.controllers for parent in cgroups.parents(config.options.cgroups)):
        if config.options.cpus:
            raise UsageError("env.sandbox.cpus needs a cgroup with the cpu controller; see docs/reference/sandbox.md")
        warn_once("the CPU limits of tasks are not kept, as no cgroup is delegated; see docs/reference/sandbox.md")


async def try_box(config: BubblewrapConfig) -> None:
    """Start one box, so that a missing or blocked bubblewrap is one clear error before any rollout."""
    if sys.platform != "linux":
        raise UsageError(
            "the sandbox needs Linux. On macOS, run the harness in a Linux VM or container, "
            "or set env.agent.runtime.type = 'docker'"
        )
    check_cpu_limit(config)
    if config.options.network not in (False, "host"):
        require(uplink.PROGRAM, "env.sandbox.network")
    if folder := config.options.scratch:
        try:
            scratch.sweep(folder.expanduser())
        except OSError as error:
            raise UsageError(f"env.sandbox.scratch cannot be used: {error}") from None
    for source in layout.mounts_of(config).values():
        if not os.path.exists(source):
            raise UsageError(f"env.sandbox.mounts: {source} does not exist on this machine")
    box = BubblewrapRuntime(config)
    try:
        await box.start()
        if (result := await box.run(["sh", "-c", "true"], {})).exit_code:
            raise vf.SandboxError(result.stderr.strip())
        for target, source in layout.mounts_of(config).items():
            if (await box.with_user("root").run(["sh", "-c", 'test -r "$0"', target], {})).exit_code:
                raise UsageError(f"env.sandbox.mounts: a box's users are not the host's, so let all read {source}")
    except ImageError as error:
        raise UsageError(str(error)) from None
    except vf.SandboxError as error:
        raise UsageError(
            f"the sandbox does not start: {error}\n"
            "It needs bubblewrap 0.8 or newer (apt install bubblewrap), user namespaces, and a shell in the box. "
            "Images need Linux 5.11. In Docker, add --security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined. On macOS, use a Linux VM or "
            "env.agent.runtime.type = 'docker'."
        ) from None
    finally:
        await box.stop()


async def try_agent_setup(agent: vf.Harness, config: BubblewrapConfig) -> None:
    for source in layout.mounts_of(config).values():
        if not os.path.exists(source):
            raise UsageError(f"env.sandbox.mounts: {source} does not exist on this machine")
    box = BubblewrapRuntime(config)
    try:
        await box.start()
        await asyncio.wait_for(agent.setup(box), SETUP_TIMEOUT_S)
    except Exception as error:
        raise UsageError(
            f"Verifiers' agent {agent.config.id!r} cannot set itself up in a box without a network: mount what it "
            "installs (see docs/reference/agent-recipes.md), set env.sandbox.network = 'setup', "
            "or use harness.id = 'shell'. If the tasks' images bring it, name one of them in env.sandbox.image. "
            f"It said: {describe(error)[-400:]}"
        ) from None
    finally:
        await box.stop()
