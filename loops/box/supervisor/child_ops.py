"""A supervisor's child runs one of these operations once it is inside the box."""

import _socket
import errno
import os
import signal
import stat


def execute(fields: list[bytes], streams: list[int], home: bytes) -> int:
    """Returns only if the program cannot be run, with the exit code for that."""
    folder, count, *rest = fields
    argv = rest[: int(count)]
    variables = {b"HOME": home} | dict(pair.split(b"=", 1) for pair in rest[int(count) :])
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
    os.closerange(len(streams), 256)  # Before any path is looked up, as /proc/self/fd would lead to them.
    if os.access(folder, os.X_OK):
        os.chdir(folder)
    places = [b""] if b"/" in argv[0] else [part + b"/" for part in variables[b"PATH"].split(b":")]
    program = next((place + argv[0] for place in places if os.access(place + argv[0], os.X_OK)), argv[0])
    try:
        if b"/" not in program:
            raise OSError(errno.ENOENT, "command not found")
        os.execve(program, argv, variables)
    except OSError as error:
        os.write(2, b"%s: %s\n" % (argv[0][:200], str(error.strerror).encode()))
    return 127


def open_file(mode: bytes, path: bytes) -> int:
    """Opened in here, so that a symlink leads nowhere outside the box."""
    if mode == b"r":
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    for end in range(1, len(path)):
        if path[end : end + 1] == b"/" and not os.access(path[:end], os.F_OK):
            try:  # noqa: SIM105 (contextlib would make every fork larger)
                os.mkdir(path[:end])
            except FileExistsError:  # Another write has just made it.
                pass
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o644)


def write_file(path: bytes, source: int) -> int:
    """The file is closed before the reply, since it cannot be run while any process, or a fork of one, has it open."""
    target = open_file(b"w", path)
    if not stat.S_ISREG(os.fstat(target).st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    written = 0
    while count := os.sendfile(target, source, written, 2**30):
        written += count
    os.close(target)
    return -1


def listen(port: int) -> int:
    server = _socket.socket()
    server.bind((b"127.0.0.1", port))
    server.listen(128)
    return server.detach()


def send_signal(pids: set[int], number: int = signal.SIGKILL) -> None:
    """-1 stands for every process."""
    if os.getppid():  # A parent outside the box has no id in it.
        raise OSError(errno.EPERM, "not in a box")
    for pid in pids:
        try:  # noqa: SIM105
            os.kill(pid, number)
        except OSError:
            pass
