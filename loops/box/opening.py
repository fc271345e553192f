"""Puts a box together: its image, the place of its files, its users, its cgroups and its namespaces."""

import asyncio
import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path

import verifiers.v1 as vf

from harness.runtime.logs import warn_once
from loops.box import cgroups, layout, seccomp
from loops.box.box import Box, Reply
from loops.box.config import BoxConfig
from loops.box.output import Pipe
from loops.box.scratch import Scratch
from loops.box.supervisor.namespaces import THREADS_PER_PROCESS
from loops.box.supervisor.spec import BoxSpec
from loops.images.image import Image
from loops.images.layers import overlay_of
from loops.linux.ids import host_ids, own_id, owner_namespace
from loops.linux.kernel import memory_file

NEEDS_ATTRIBUTES = (
    "an overlay needs extended attributes, which memory has only from Linux 6.6: "
    "set env.sandbox.scratch to a folder on a local disk"
)
_ROOT_CAPABILITIES = 0xA80425FB
"""These are Docker's. They reach only the box's own users, files, processes and network."""
_BUILDER_CAPABILITIES = _ROOT_CAPABILITIES | 1 << 21 | 1 << 24
"""SYS_ADMIN and SYS_RESOURCE are for buildah, which keeps them from a `RUN` line."""


@dataclass(frozen=True, kw_only=True)
class OpenBox:
    """This is a running box, with what its commands start from."""

    box: Box
    account: str
    """This is the user of commands that name none, as `USER[:GROUP]`."""
    workdir: str
    variables: dict[str, str]
    scratch: Scratch | None

    def spawn_fields(
        self, argv: list[str], env: Mapping[str, str], account: str | None = None, workdir: str | None = None
    ) -> list[str]:
        pairs = [f"{name}={value}" for name, value in {**self.variables, **env}.items()]
        return ["spawn", account or self.account, workdir or self.workdir, str(len(argv)), *argv, *pairs]

    async def start(
        self, fields: list[str], stdout: Pipe, stderr: Pipe, stdin: int | None = None
    ) -> tuple[int, asyncio.Future[Reply]]:
        """Starts a command, and returns its request's id and its end. The command takes the pipes' write ends."""
        with ExitStack() as theirs:
            streams = [memory_file("stdin") if stdin is None else os.dup(stdin), stdout.write_end, stderr.write_end]
            for fd in set(streams):
                theirs.callback(os.close, fd)
            return await self.box.request(*fields, fds=streams)

    async def make_room(self) -> None:
        """Gives the grader as much disk, memory and processes again, whatever the agent has left behind."""
        await self.box.make_room()
        if self.scratch:
            await self.scratch.make_room(self.box)


@functools.cache
def keeps_attributes(scratch: Path | None) -> bool:
    """Without them, a box could not remove a folder of its root and make it again."""
    try:
        if scratch:
            scratch.expanduser().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=scratch.expanduser()) if scratch else open(memory_file("probe")) as file:
            os.setxattr(file.fileno(), "user.probe", b"1")
    except OSError as error:
        return error.errno != errno.EOPNOTSUPP  # Any other fault is reported when a box starts.
    return True


async def open_box(
    config: BoxConfig,
    image: Image | None,
    resources: AsyncExitStack,
    *,
    to_build_with: Mapping[str, Path] | None = None,
) -> OpenBox:
    """Closing `resources` ends it. A box for buildah has the mounts `to_build_with` in place of the recipe's."""
    options = config.options
    if image and not keeps_attributes(options.scratch):
        raise vf.SandboxError(NEEDS_ATTRIBUTES)
    builds = to_build_with is not None
    has_root = bool(image) or builds or os.geteuid() == 0
    ids = host_ids() if has_root else own_id()
    workdir = config.workdir or (os.path.join("/", image.settings.working_dir) if image else layout.WORKDIR)
    spec = BoxSpec()
    files = layout.BoxLayout(config, image, workdir, to_build_with or layout.mounts_of(config))
    spec.arguments, spec.shown, spec.seed, spec.furnishing = files.arguments, files.shown, files.seed, files.furnishing
    spec.shown_layers = [path for path in files.shown if builds and os.stat(path).st_uid == ids.root[0]]
    spec.bubblewrap = _find_program(options.bwrap, os.environ.get("PATH"))
    spec.owner_namespace = owner_namespace() if has_root else None
    spec.id_maps, spec.has_several_ids, spec.plain_user = ids.maps, ids.has_several, None if has_root else ids.root
    spec.layers = overlay_of(image.layers) if image else []
    spec.overlays_usr = not layout.has_mounts_in_usr()
    spec.disk_bytes = config.disk_mb * 2**20
    spec.memory_bytes = config.memory_mb * 2**20
    spec.max_processes = options.max_processes
    spec.capabilities = _BUILDER_CAPABILITIES if builds else _ROOT_CAPABILITIES if has_root else 0
    spec.allows_setuid = bool(image) or builds
    spec.seccomp = seccomp.program(for_buildah=builds) if options.seccomp or builds else b""
    spec.shares_network = options.network == "host"

    scratch = None
    groups = cgroups.Cgroups()
    resources.callback(groups.remove)
    try:
        if options.scratch:
            scratch = Scratch(options.scratch.expanduser().absolute(), spec.disk_bytes, ids)
            resources.push_async_callback(scratch.remove)
        for parent in cgroups.parents(options.cgroups):
            memory_bytes = config.node_memory_mb * 2**20  # Files in memory count in a cgroup.
            threads = THREADS_PER_PROCESS * options.max_processes
            groups.add(parent, memory_bytes=memory_bytes, threads=threads, cpus=config.cpus)
    except OSError as error:
        raise vf.SandboxError(f"cannot make the box's folders: {error}") from None
    spec.cgroups = groups.folders
    # It would stop threads and JVMs that an image's task has room for under Docker.
    spec.limits_data = not (groups.has_memory or image or builds)
    spec.scratch = str(scratch.files) if scratch else None

    box = Box(groups)
    resources.push_async_callback(box.close)
    if (why_read_only := await box.start(spec)) and not builds:
        warn_once(f"the system's folders are read-only in boxes without an image: {why_read_only}")
    if scratch:
        scratch.watch(box)
    return OpenBox(
        box=box,
        account=(image.settings.user if image else "") or "0",
        workdir=workdir,
        variables=layout.environment(image) | options.env,
        scratch=scratch,
    )


@functools.cache
def _find_program(name: str, path: str | None) -> str:
    return os.path.abspath(found) if (found := shutil.which(name, path=path)) else name
