"""Makes the supervisor the root of its box's users, and mounts the box's files for bubblewrap to take."""

import errno
import os
import stat

from loops.box.supervisor.spec import ROOT, SHOWN, STORE, BoxSpec
from loops.linux import kernel, user_namespace


def make_store(spec: BoxSpec) -> str:
    """Returns why the host's /usr could not be made writable, or nothing."""
    if spec.owner_namespace:
        kernel.join(os.open(spec.owner_namespace, os.O_RDONLY))
    users = user_namespace.make(*spec.id_maps)
    paths = spec.shown if spec.layers else [*spec.shown, "/usr"]
    # Only the host's root can have its own files appear as those of the box's root.
    trees = [None if path in spec.shown_layers else kernel.clone_for_users(path, users) for path in paths]
    kernel.join(users)
    kernel.unshare(kernel.NEW_MOUNTS)
    # These are opened now, as the box's root may not pass through the folders above them.
    shown = [_open(path) if tree is None else tree for path, tree in zip(paths, trees, strict=True)]
    layers = list(map(_open, spec.layers))
    scratch = _open(spec.scratch) if spec.scratch else None
    user_namespace.become(0, 0, [] if spec.has_several_ids else None)

    if scratch is None:
        kernel.mount_memory(STORE, spec.disk_bytes)
    else:
        kernel.bind(scratch, STORE)
        os.close(scratch)
    make_files({f"{STORE}/{path}": content for path, content in spec.seed.items()})
    for number, (fd, tree) in enumerate(zip(shown, trees, strict=True)):
        target = f"{SHOWN}/{number}"
        make_files({target: 0o755 if stat.S_ISDIR(os.fstat(fd).st_mode) else b""})
        (kernel.bind if tree is None else kernel.attach)(fd, target)
    problem = ""
    if layers:
        kernel.mount_overlay(layers, f"{STORE}/upper", f"{STORE}/work", ROOT)
    elif not spec.overlays_usr:
        problem = "something is mounted inside /usr"
    else:
        try:
            layers = [_open(target)]
            kernel.mount_overlay(layers, f"{STORE}/upper", f"{STORE}/work", f"{ROOT}/usr")
        except OSError as error:
            problem = f"{error.strerror}, and overlays need Linux 5.11"
    for fd in (users, *shown, *layers):  # In a child in the box, /proc/self/fd would lead out by them.
        os.close(fd)
    return problem


def _open(path: str) -> int:
    try:
        return os.open(path, kernel.O_PATH)
    except OSError as error:
        raise OSError(error.errno, f"{path}: {error.strerror}") from None


def make_files(entries: dict[str, int | bytes] | dict[str, int | str | bytes]) -> None:
    for path, content in entries.items():
        if isinstance(content, bytes):
            if os.path.lexists(path):
                os.unlink(path)
            user_namespace.write_file(path, content, os.O_CREAT | os.O_EXCL)
        elif isinstance(content, str):
            os.symlink(content, path)
        elif not os.path.exists(path):
            folder = os.path.realpath(path) if os.path.islink(path) else path
            os.makedirs(folder)
            os.chmod(folder, content)
        elif not os.path.isdir(path):
            raise OSError(errno.ENOTDIR, f"{path} is not a folder")
