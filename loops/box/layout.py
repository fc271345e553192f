"""A box's bubblewrap command line: what it sees, and what it does not."""

import shutil
import site
import sys
from pathlib import Path

from harness.config.schema import SandboxConfig

HOME = "/home/agent"
SEED = "/.harness/seed"
"""Where a root folder's own working directory appears, to be copied from."""

_SUPERVISOR = "/.harness/supervisor.py"
_SHARED_MEMORY_BYTES = 2**26
_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
_NOT_FROM_A_ROOT = ("proc", "dev", "sys", "tmp", "run", "home", ".harness")
_ETC = ("alternatives", "ld.so.cache", "passwd", "group", "hosts")
_ETC_FOR_NETWORK = ("resolv.conf", "nsswitch.conf", "ssl/certs", "pki/tls/certs", "pki/ca-trust")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The host's system lacks Python in some images, such as those built on conda.
_BORROWED_PYTHON = None if shutil.which("python3", path=_PATH) else sys.base_prefix

ENVIRONMENT = {
    "PATH": f"{_PATH}:{_BORROWED_PYTHON}/bin" if _BORROWED_PYTHON else _PATH,
    "HOME": HOME,
    "LANG": "C.UTF-8",
    "TERM": "dumb",
}


def has_seed(root: Path | None, workdir: str) -> bool:
    """Whether `root` brings a working directory of its own, and not by a link that leads out of it."""
    if root is None:
        return False
    seed = (root / workdir.lstrip("/")).resolve()
    return seed.is_dir() and root.resolve() in seed.parents


class _Mounts:
    """bubblewrap mounts in the order of its arguments, so a later mount covers an earlier one."""

    def __init__(self, run_folder: Path | None) -> None:
        self.words: list[str] = []
        self._bound: list[tuple[Path, Path]] = []
        # These hold answers and secrets, and may lie inside what is bound, as /usr/src/app does.
        private = [Path.cwd(), Path.home(), *map(Path, site.getsitepackages()), run_folder]
        self._private = [path.resolve() for path in private if path and path.is_dir()]

    def add(self, *words: str | Path | int) -> None:
        self.words += map(str, words)

    def bind(self, source: Path, target: str | Path) -> None:
        self.add("--ro-bind", source, target)
        self._bound.append((source, Path(target)))

    def system(self, root: Path | None) -> None:
        """The top-level folders of `root`, or the host's programs and libraries."""
        for entry in sorted(root.iterdir()) if root else (Path("/", name) for name in _SYSTEM):
            is_private = root is not None and entry.resolve() in self._private
            if entry.is_symlink():
                self.add("--symlink", entry.readlink(), f"/{entry.name}")
            elif entry.exists() and entry.name not in _NOT_FROM_A_ROOT and not is_private:
                self.bind(entry.absolute(), f"/{entry.name}")

    def etc_of_host(self, *, network: bool) -> None:
        self.add("--tmpfs", "/etc")
        for name in (*_ETC, *_ETC_FOR_NETWORK) if network else _ETC:
            self.add("--ro-bind-try", f"/etc/{name}", f"/etc/{name}")
        self.add("--remount-ro", "/etc")

    def hide_private(self) -> None:
        for source, target in self._bound:
            inside = {path for path in self._private if source.resolve() in path.parents}
            outermost = {path for path in inside if not inside & set(path.parents)}
            for path in outermost:
                hidden = target / path.relative_to(source.resolve())
                self.add("--tmpfs", hidden, "--remount-ro", hidden)


def command_line(
    options: SandboxConfig, root: Path | None, workdir: str, *, network: bool, run_folder: Path | None
) -> list[str]:
    disk_bytes = options.disk_mb * 2**20
    mounts = _Mounts(run_folder)
    mounts.add("--size", disk_bytes, "--tmpfs", "/")
    mounts.system(root)
    if root is None:
        mounts.etc_of_host(network=network)
        if _BORROWED_PYTHON:
            mounts.bind(Path(_BORROWED_PYTHON), _BORROWED_PYTHON)
    elif network and (resolver := root / "etc/resolv.conf").is_file() and not resolver.is_symlink():
        mounts.add("--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf")
    if root and has_seed(root, workdir):
        mounts.add("--size", disk_bytes, "--tmpfs", workdir)
        mounts.add("--ro-bind", root.absolute() / workdir.lstrip("/"), SEED)
    mounts.add("--proc", "/proc", "--dev", "/dev")
    mounts.add("--size", _SHARED_MEMORY_BYTES, "--tmpfs", "/dev/shm", "--remount-ro", "/dev")
    mounts.add("--dir", "/tmp", "--dir", HOME, "--dir", workdir)
    for mount in options.mounts:
        source, _, target = mount.partition(":")
        shown = Path(source).expanduser().absolute()
        mounts.bind(shown, target or shown)
    mounts.hide_private()
    mounts.add("--ro-bind", Path(__file__).with_name("supervisor.py"), _SUPERVISOR)

    walls = ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"]
    if network:
        walls.append("--share-net")
    process = ["--die-with-parent", "--new-session", "--as-pid-1", "--chdir", "/"]
    variables = ["--clearenv", "--setenv", "PATH", ENVIRONMENT["PATH"]]
    supervisor = ["python3", "-I", "-S", "-B", _SUPERVISOR, str(options.memory_mb), str(options.max_processes)]
    return [options.bwrap, *walls, *process, *mounts.words, *variables, *supervisor]
