"""Has bubblewrap build a box, and takes a forked child into it."""

import os
import resource
import signal

from loops.box.supervisor import accounts
from loops.box.supervisor.spec import ROOT, BoxSpec
from loops.box.supervisor.store import make_files, make_store
from loops.linux import kernel, user_namespace
from loops.linux.user_namespace import write_file

OWN_PROCESSES = 2
"""Process 1, and the child that it waits for."""
THREADS_PER_PROCESS = 8

# Only `wait` makes every shell reap orphans, and it needs a child to wait for.
_PROCESS_1 = "trap '' HUP INT QUIT TERM; exec 3<&0; echo; exec >&- 2>&-; while :; do read _ <&3 & wait; done"
# Before 5.14, the limit on threads counts all of the user's and not the box's.
_LIMITS_THREADS = [int(part) for part in os.uname().release.split("-")[0].split(".")[:2]] >= [5, 14]


class Namespaces:
    """These are the namespaces of one box."""

    def __init__(self, spec: BoxSpec) -> None:
        self._spec = spec
        self.first_process = 0

    def build(self) -> str:
        """Afterwards, this process's children are in the box's process namespace. Raises with bubblewrap's words.

        It returns why the host's system is read-only in the box, or nothing.
        """
        spec = self._spec
        # These are opened while this process is still the host's user.
        self._cgroups = [os.open(f"{cgroup}/cgroup.procs", os.O_WRONLY) for cgroup in spec.cgroups]
        try:
            program = os.open(spec.bubblewrap, os.O_RDONLY)
        except OSError as error:
            raise OSError(error.errno, f"cannot run {spec.bubblewrap}: {error.strerror}") from None
        why_read_only = make_store(spec)
        kernel.signal_when_parent_ends(signal.SIGKILL)  # A change of user cancels it.
        self._plain_user = user_namespace.make(*(f"{id_} 0 1" for id_ in spec.plain_user)) if spec.plain_user else None
        write_file("/proc/sys/user/max_user_namespaces", b"0")
        self._run_bubblewrap(program, ["--bind", ROOT, "/", *["--ro-bind", "/usr", "/usr"] * bool(why_read_only)])
        kinds = ("pid", "net", "ipc", "uts", "mnt")
        self.fds = {kind: os.open(f"/proc/{self.first_process}/ns/{kind}", os.O_RDONLY) for kind in kinds}
        for kind in ("pid", "ipc", "uts"):
            kernel.join(self.fds[kind])
        if not spec.shares_network:
            self.leave_the_hosts_network()
        self._furnish()
        self._limit(self.first_process)  # It is the image's own `sh`.
        kernel.bound_capabilities(spec.capabilities)
        kernel.forbid_tracing()
        return why_read_only

    def _run_bubblewrap(self, program: int, root: list[str]) -> None:
        idle, _never_written = os.pipe()
        (from_info, info), (from_output, output) = os.pipe(), os.pipe()
        seccomp = kernel.memory_file("seccomp")
        os.pwrite(seccomp, self._spec.seccomp, 0)
        streams = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate((idle, output, output))]
        words = [self._spec.bubblewrap, "--info-fd", str(info), *["--seccomp", str(seccomp)] * bool(self._spec.seccomp)]
        words += [*root, *self._spec.arguments, "sh", "-c", _PROCESS_1]
        for fd in (info, seccomp):
            os.set_inheritable(fd, True)
        if os.pread(program, 2, 0) == b"#!":  # Its interpreter must open it.
            os.set_inheritable(program, True)
        try:
            self.bubblewrap = os.posix_spawn(f"/proc/self/fd/{program}", words, {}, file_actions=streams)
        except OSError as error:
            raise OSError(error.errno, f"cannot run {words[0]}: {error.strerror}") from None
        for fd in (idle, info, output, seccomp, program):
            os.close(fd)
        said = b""
        while said != b"\n" and len(said) < 2000 and (more := os.read(from_output, 2000)):
            said += more
        if said != b"\n":
            raise OSError(0, " ".join(said.decode(errors="replace").split()) or f"{words[0]} ended")
        self.first_process = int(os.read(from_info, 2000).partition(b":")[2].partition(b",")[0].strip(b" \n}"))

    def leave_the_hosts_network(self) -> None:
        """Any user may serve any port and ping, as in Docker."""
        kernel.join(self.fds["net"])
        # slirp4netns would hand the host a packet for 127.0.0.1 that a program sends by its device.
        kernel.reject_route(bytes([127, 0, 0, 0]), bytes([255, 0, 0, 0]))
        last_group = int(self._spec.id_maps[1].split()[-1]) if self._spec.has_several_ids else 0
        for name, value in (("ip_unprivileged_port_start", b"0"), ("ping_group_range", b"0 %d" % last_group)):
            write_file(f"/proc/sys/net/ipv4/{name}", value)

    def _furnish(self) -> None:
        if not self._spec.furnishing:
            return
        outside = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        kernel.join(self.fds["mnt"])
        make_files(self._spec.furnishing)
        if self._spec.layers:
            kernel.allow_setuid("/")
        kernel.join(outside)

    def enter(self, account: bytes) -> bytes:
        """In a child, which then has no more rights than that user's commands. It must import nothing from here on.

        It returns the user's home.
        """
        spec = self._spec
        for cgroup in self._cgroups:
            os.write(cgroup, b"0")
            os.close(cgroup)
        kernel.join(self.fds["mnt"])
        if self._plain_user is not None:
            if account not in (b"0", b"root"):
                raise OSError(0, "a box without an image has only your own user")
            kernel.join(self._plain_user)
        if not spec.allows_setuid:
            kernel.forbid_new_privileges()
        if spec.seccomp:
            kernel.filter_system_calls(spec.seccomp)
        user, group, groups, home = accounts.look_up(account) if spec.capabilities else (0, 0, [], b"/")
        if spec.capabilities:
            user_namespace.become(user, group, groups if spec.has_several_ids else None)
        kernel.keep_only(0 if user else spec.capabilities)
        return home

    def confine(self) -> None:
        """A command's child calls this after `enter`."""
        os.setsid()
        os.nice(19)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(number, signal.SIG_DFL)
        self._limit(0)

    def _limit(self, pid: int) -> None:
        spec = self._spec
        limits = {resource.RLIMIT_CORE: 0}
        if spec.scratch:
            limits[resource.RLIMIT_FSIZE] = spec.disk_bytes
        if _LIMITS_THREADS:
            limits[resource.RLIMIT_NPROC] = THREADS_PER_PROCESS * spec.max_processes
        if spec.limits_data:
            limits[resource.RLIMIT_DATA] = spec.memory_bytes
        for kind, value in limits.items():
            hard = resource.getrlimit(kind)[1]
            kernel.set_limit(pid, kind, value if hard < 0 else min(value, hard))
