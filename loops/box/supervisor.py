"""Process 1 of a box: starts commands for the harness, and keeps them within the memory and process limits.

Nothing in the box can signal or trace it, and the box ends with it when the harness's socket closes.
It runs on the box's own Python, 3.8 or newer, and imports little because every rollout waits for it.

A request is NUL-separated fields, `id, verb, ...`, with descriptors. A reply is `id number text`.
"""

import _ctypes
import _signal as signal  # type: ignore[import-not-found,unused-ignore]
import _socket as socket
import posix as os
import resource
import select
import sys

PR_SET_DUMPABLE = 4
WATCH_INTERVAL_S = 0.1
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

commands: "dict[int, bytes]" = {}  # pid -> request id
notes: "dict[bytes, bytes]" = {}  # request id -> why it was killed


def reply(request: bytes, number: int, text: bytes = b"", fd: int = -1) -> None:
    passed = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder))] if fd >= 0 else []
    control.sendmsg([b"%s %d %s" % (request, number, text)], passed)


def spawn(request: bytes, fields: "list[bytes]", fds: "list[int]") -> None:
    cwd = fields[0]
    count = int(fields[1])
    argv = fields[2 : 2 + count]
    env = dict(pair.split(b"=", 1) for pair in fields[2 + count :])
    os.chdir(cwd if os.access(cwd, os.X_OK) else b"/")
    folders = [b""] if b"/" in argv[0] else [part + b"/" for part in env[b"PATH"].split(b":")]
    program = next((folder + argv[0] for folder in folders if os.access(folder + argv[0], os.X_OK)), b"")
    try:
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]
        pid = os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=_IGNORED_BY_PYTHON)
    except OSError as error:
        os.write(fds[2], b"%s: %s\n" % (argv[0][:200], str(error.strerror).encode()))
        return reply(request, 127)
    commands[pid] = request
    os.setpriority(os.PRIO_PROCESS, pid, 19)


def open_file(mode: bytes, path: bytes) -> int:
    """Opened in here, so that a symlink leads nowhere outside the box."""
    if mode == b"r":
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    for end in range(1, len(path)):
        if path[end : end + 1] == b"/" and not os.access(path[:end], os.F_OK):
            os.mkdir(path[:end])
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o644)


def listen(port: int) -> int:
    server = socket.socket()
    server.bind(("127.0.0.1", port))
    server.listen(128)
    return server.detach()


def processes() -> "dict[int, tuple[int, int, int]]":
    """pid -> (parent, session, resident bytes)"""
    found = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and name != "1":
            try:
                with open("/proc/%s/stat" % name, "rb") as file:
                    stat = file.read().rpartition(b")")[2].split()
                found[int(name)] = int(stat[1]), int(stat[3]), int(stat[21]) * resource.getpagesize()
            except (OSError, IndexError):
                pass
    return found


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, number)
    except OSError:
        pass


def kill_command(request: bytes, number: int) -> None:
    """Its session, and its descendants that have left the session."""
    doomed = {pid for pid in commands if commands[pid] == request}
    table = processes()
    size = 0
    while size < len(doomed):
        size = len(doomed)
        doomed |= {pid for pid, (parent, session, _) in table.items() if parent in doomed or session in doomed}
    for pid in doomed:
        kill(-pid, number)
        kill(pid, number)


def enforce_limits() -> None:
    if sum(name.isdigit() for name in os.listdir("/proc")) > process_limit:
        kill(-1)
        notes.update(dict.fromkeys(commands.values(), b"processes"))
        return
    table = processes()
    if sum(size for _, _, size in table.values()) > memory_limit:
        kill(max(table, key=lambda pid: table[pid][2]))
        notes.update(dict.fromkeys(commands.values(), b"memory"))


def reap() -> bool:
    """Report the commands that ended. Returns whether any process is left."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if not pid:
            return True
        if pid in commands:
            request = commands.pop(pid)
            code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
            reply(request, code, notes.pop(request, b""))


def serve() -> None:
    message, passed, _, _ = control.recvmsg(2**18, 256, socket.MSG_CMSG_CLOEXEC)
    if not message:
        os._exit(0)
    fds = [fd for _, _, data in passed for fd in memoryview(data).cast("i")]
    request, verb, *fields = message.split(b"\0")
    try:
        if verb == b"spawn":
            spawn(request, fields, fds)
        elif verb == b"kill":
            kill_command(request, int(fields[0]))
        else:
            fds.append(open_file(*fields) if verb == b"open" else listen(int(fields[0])))
            reply(request, 0, fd=fds[-1])
    except OSError as error:
        reply(request, -1, str(error.strerror).encode())
    for fd in fds:
        os.close(fd)


def main() -> None:
    _ctypes.call_function(_ctypes.dlsym(_ctypes.dlopen(""), "prctl"), (PR_SET_DUMPABLE, 0, 0, 0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Only from Linux 5.14 does this count the box's threads and not all of the user's. It never binds root.
    if [int(part) for part in os.uname().release.split("-")[0].split(".")[:2]] >= [5, 14]:
        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        threads = 8 * process_limit if hard < 0 else min(8 * process_limit, hard)
        resource.setrlimit(resource.RLIMIT_NPROC, (threads, threads))
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    reply(b"0", 0)
    checked = 0.0
    while True:
        ready, _, _ = select.select([control.fileno(), woken], [], [], WATCH_INTERVAL_S if reap() else None)
        if woken in ready:
            os.read(woken, 65536)
        if control.fileno() in ready:
            serve()
        if os.times().elapsed - checked >= WATCH_INTERVAL_S:
            checked = os.times().elapsed
            enforce_limits()


if __name__ == "__main__":
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, 0)  # It is standard input.
    memory_limit = int(sys.argv[1]) * 2**20
    process_limit = int(sys.argv[2])
    main()
