"""One box's supervisor: starts commands for the harness, and keeps them within the memory and process limits.

The box ends with it, when the harness's socket closes.
A request is NUL-separated fields, `id, verb, ...`, with descriptors. A reply is `id number text`.
"""

import _socket
import marshal
import os
import select
import signal
import sys
import time
from collections.abc import Callable

from loops.box.supervisor import child_ops
from loops.box.supervisor.namespaces import OWN_PROCESSES, Namespaces
from loops.box.supervisor.procfs import Procfs, pid_in_box
from loops.box.supervisor.spec import LIMIT_MET, STORE, BoxSpec
from loops.linux import kernel

WATCH_INTERVAL_S = 0.1
MAX_REQUEST_BYTES = 2**18
_EVERY_PROCESS = {-1}


def receive(source: _socket.socket, most: int) -> tuple[bytes, list[int]]:
    message, passed, _, _ = source.recvmsg(most, 256, _socket.MSG_CMSG_CLOEXEC)
    return message, [fd for _, _, data in passed for fd in memoryview(data).cast("i")]


def _why(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)


class BoxSupervisor:
    """The supervisor builds one box, and serves the harness's requests from outside it."""

    def __init__(self, control: _socket.socket) -> None:
        self._control = control
        self._spec = BoxSpec()
        vars(self._spec).update(marshal.loads(control.recv(MAX_REQUEST_BYTES)))
        self._namespaces = Namespaces(self._spec)
        self._allowance = 1
        """Of memory and processes, in multiples of the spec's."""
        self._commands: dict[int, int] = {}
        """The ids of requests, by the pids of their processes."""
        self._child_ops: dict[int, int] = {}
        """The same, for children that reply by themselves."""

    def run(self) -> None:
        try:
            why_read_only = self._namespaces.build()
        except OSError as error:
            return self._reply(0, -1, _why(error))
        self._procfs = Procfs(f"/proc/{self._namespaces.first_process}/root/proc")
        try:
            self._reply(0, 0, why_read_only)
            self._serve()
        finally:
            self._end_box()

    def _serve(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        watched_at = time.monotonic()
        while True:
            ready, _, _ = select.select([self._control.fileno(), woken], [], [], WATCH_INTERVAL_S)
            if woken in ready:
                os.read(woken, 4096)
                if not self._reap():
                    return
            if self._control.fileno() in ready:
                message, fds = receive(self._control, MAX_REQUEST_BYTES)
                if not message:
                    return
                self._answer(message, fds)
            if time.monotonic() - watched_at >= WATCH_INTERVAL_S:
                self._enforce_limits()
                watched_at = time.monotonic()

    def _answer(self, message: bytes, fds: list[int]) -> None:
        number, verb, *fields = message.split(b"\0")
        request = int(number)
        try:
            match verb:
                case b"spawn":
                    child = self._in_box(request, fields[0], lambda home: self._execute(fields[1:], fds, home))
                    self._commands[child] = request
                case b"open":
                    self._fetch(request, fields[0], lambda: child_ops.open_file(*fields[1:]))
                case b"write":
                    self._fetch(request, fields[0], lambda: child_ops.write_file(fields[1], fds[0]))
                case b"listen":
                    self._fetch(request, b"0", lambda: child_ops.listen(int(fields[0])))
                case b"activity":
                    sleeps = b" ".join(self._procfs.sleeps()).decode(errors="replace")
                    self._reply(request, int(self._procfs.is_working()), sleeps[:500])
                case b"network":
                    self._reply(request, 0, fd=self._namespaces.fds["net"])
                case b"kill":
                    self._signal_command(request, int(fields[0]))
                case b"interrupt":
                    self._interrupt_shell(request, *map(int, fields))
                case b"isolate":
                    self._namespaces.leave_the_hosts_network()
                    self._kill(_EVERY_PROCESS)
                case b"kill_all":
                    self._kill(_EVERY_PROCESS)
                case b"make_room":
                    self._make_room()
        except OSError as error:
            self._reply(request, -1, str(error.strerror))
        for fd in fds:
            os.close(fd)

    def _reply(self, request: int, number: int, text: str = "", fd: int = -1) -> None:
        passed = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder))] if fd >= 0 else []
        self._control.sendmsg([f"{request} {number} {text[:2000]}".encode()], passed)

    def _in_box(self, request: int, account: bytes, work: Callable[[bytes], int | None]) -> int:
        """Returns the pid of a child that does `work`, given that user's home, and exits with what that returns."""
        if pid := os.fork():
            return pid
        code = 126
        try:
            code = work(self._namespaces.enter(account)) or 0
        except OSError as error:
            self._reply(request, -1, str(error.strerror))
        finally:
            os._exit(code)

    def _execute(self, fields: list[bytes], streams: list[int], home: bytes) -> int:
        self._namespaces.confine()
        return child_ops.execute(fields, streams, home)

    def _fetch(self, request: int, account: bytes, descriptor: Callable[[], int]) -> None:
        """Replies with the descriptor, or with none if that is -1."""
        self._child_ops[self._in_box(request, account, lambda _: self._reply(request, 0, fd=descriptor()))] = request

    def _heads(self, request: int) -> list[int]:
        """The request's process, if it still runs."""
        return [pid_in_box(pid) for pid in self._commands if self._commands[pid] == request]

    def _signal_command(self, request: int, number: int) -> None:
        for head in self._heads(request):
            family = self._procfs.session_of(head)
            self._kill(family | {-pid for pid in family}, number)

    def _interrupt_shell(self, request: int, number: int, since_tick: int, since_pid: int) -> None:
        """It gets the signal, and what it has started since then is killed."""
        for shell in self._heads(request):
            started = self._procfs.started_by(shell, since_tick, since_pid)
            self._kill({shell}, number)
            self._kill(started)

    def _kill(self, pids: set[int], number: int = signal.SIGKILL) -> None:
        """A child does it, to which the box's ids mean something. It stays out of the cgroups, which may be full."""
        if child := os.fork():
            os.waitpid(child, os.WUNTRACED)
            return
        try:
            child_ops.send_signal(pids, number)
        finally:
            os._exit(0)

    def _make_room(self) -> None:
        """Doubles the limits, and ends whatever has filled the disk."""
        self._allowance = 2
        if not self._spec.scratch:
            disk = os.statvfs(STORE)
            if min(disk.f_bfree / disk.f_blocks, disk.f_ffree / disk.f_files) < 0.01:
                self._kill(_EVERY_PROCESS)
            kernel.mount_memory(STORE, 2 * self._spec.disk_bytes, again=True)

    def _enforce_limits(self) -> None:
        spec = self._spec
        count = len(self._procfs.pids()) - OWN_PROCESSES
        memory_bytes = self._allowance * spec.memory_bytes
        if count > self._allowance * spec.max_processes:
            self._reply(LIMIT_MET, 0, "processes")
            self._kill(_EVERY_PROCESS)
        elif count > 1 or (count and not spec.limits_data):  # Otherwise the limit on each process is enough.
            resident = self._procfs.resident_bytes()
            if sum(resident.values()) > memory_bytes:
                own = {pid: self._procfs.own_bytes(pid) for pid in resident}
                if sum(own.values()) > memory_bytes:
                    self._reply(LIMIT_MET, 0, "memory")
                    self._kill({max(own, key=own.__getitem__)})

    def _reap(self) -> bool:
        """Report what has ended. Returns whether the box still stands."""
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            code = os.waitstatus_to_exitcode(status)
            if pid in self._commands:
                self._reply(self._commands.pop(pid), code if code >= 0 else 128 - code)
            elif pid in self._child_ops:
                request = self._child_ops.pop(pid)
                if code < 0:
                    self._reply(request, -1, "it was killed")
            elif pid == self._namespaces.bubblewrap:
                self._namespaces.first_process = 0
                return False
        return True

    def _end_box(self) -> None:
        """The kernel ends all the others with process 1."""
        signal.set_wakeup_fd(-1)
        if self._namespaces.first_process:
            os.kill(self._namespaces.first_process, signal.SIGKILL)
        try:
            while True:
                os.wait()
        except ChildProcessError:
            pass
