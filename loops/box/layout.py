"""A box's bubblewrap command line: what it sees, and what it does not."""

import shutil
import site
import sys
from pathlib import Path

from harness.config.schema import SandboxConfig

HOME = "/home/agent"
SEED = "/.harness/seed"
"""Where a root folder's own working directory appears, to be copied from."""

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
    seed = root and (root / workdir.lstrip("/")).resolve()
    return bool(root and seed and seed.is_dir() and root.resolve() in seed.parents)


def command_line(
    options: SandboxConfig, root: Path | None, workdir: str, *, network: bool, run_folder: Path | None
) -> list[str]:
    size = ["--size", str(options.disk_mb * 2**20)]
    words = [options.bwrap, "--unshare-all", "--unshare-user", "--disable-userns", *["--share-net"] * network]
    words += [
        "--cap-drop",
        "ALL",
        "--die-with-parent",
        "--new-session",
        "--as-pid-1",
        "--hostname",
        "sandbox",
    ]
    words += [*size, "--tmpfs", "/"]
    bound: list[tuple[Path, Path]] = []
    # These hold answers and secrets, and may lie inside what is bound, as /usr/src/app does.
    private = [Path.cwd(), Path.home(), *map(Path, site.getsitepackages()), *filter(None, [run_folder])]
    private = [path.resolve() for path in private if path.is_dir()]

    def bind(source: Path, target: str | Path) -> None:
        words.extend(["--ro-bind", str(source), str(target)])
        bound.append((source, Path(target)))

    for entry in sorted(root.iterdir()) if root else (Path("/", name) for name in _SYSTEM):
        if entry.is_symlink():
            words += ["--symlink", str(entry.readlink()), f"/{entry.name}"]
        elif entry.exists() and entry.name not in _NOT_FROM_A_ROOT and not (root and entry.resolve() in private):
            bind(entry.absolute(), f"/{entry.name}")
    if root is None:
        words += ["--tmpfs", "/etc"]
        for name in (*_ETC, *(_ETC_FOR_NETWORK if network else ())):
            words += ["--ro-bind-try", f"/etc/{name}", f"/etc/{name}"]
        words += ["--remount-ro", "/etc"]
        if _BORROWED_PYTHON:
            bind(Path(_BORROWED_PYTHON), _BORROWED_PYTHON)
    elif network and (resolver := root / "etc/resolv.conf").is_file() and not resolver.is_symlink():
        words += ["--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
    if root and has_seed(root, workdir):
        words += [*size, "--tmpfs", workdir, "--ro-bind", str(root.absolute() / workdir.lstrip("/")), SEED]
    words += [
        "--proc",
        "/proc",
        "--dev",
        "/dev",
        "--size",
        str(2**26),
        "--tmpfs",
        "/dev/shm",
        "--remount-ro",
        "/dev",
    ]
    words += ["--dir", "/tmp", "--dir", HOME, "--dir", workdir]
    for mount in options.mounts:
        source, _, target = mount.partition(":")
        shown = Path(source).expanduser().absolute()
        bind(shown, target or shown)
    for source_path, target_path in bound:
        inside = {path for path in private if source_path.resolve() in path.parents}
        for path in inside - {path for path in inside if inside & set(path.parents)}:
            hidden = str(target_path / path.relative_to(source_path.resolve()))
            words += ["--tmpfs", hidden, "--remount-ro", hidden]
    supervisor = "/.harness/supervisor.py"
    words += ["--ro-bind", str(Path(__file__).with_name("supervisor.py")), supervisor]
    words += ["--clearenv", "--setenv", "PATH", ENVIRONMENT["PATH"], "--chdir", "/"]
    return [
        *words,
        "python3",
        "-I",
        "-S",
        "-B",
        supervisor,
        str(options.memory_mb),
        str(options.max_processes),
    ]
