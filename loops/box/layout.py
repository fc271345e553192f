"""Lays out a box's files and namespaces for its supervisor and bubblewrap: what it sees, and what it does not."""

import functools
import os
import posixpath
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from loops.box.config import BoxConfig
from loops.box.supervisor.spec import SHOWN
from loops.box.uplink import NAME_SERVER
from loops.images.image import Image
from loops.linux.ids import host_ids

HOME = "/home/agent"
WORKDIR = "/workspace"
HOSTNAME = "sandbox"
HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n".encode()
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_FOLDER = 0o755
_SHARED_MEMORY_BYTES = 2**26
_BESIDE_USR = ("bin", "sbin", "lib", "lib32", "lib64")
_ETC_COPIED = ("passwd", "group")
_ETC_BOUND = ("alternatives", "ld.so.cache")
_ETC_FOR_NETWORK = ("nsswitch.conf", "ssl/certs", "pki/tls/certs", "pki/ca-trust")
_PREFIX = ("bin", "sbin", "lib", "share", "src", "include")
_USR_FOR_ANYONE = (*_PREFIX, "local", *(f"local/{name}" for name in _PREFIX))
"""An ordinary user may write in these too. Their other folders are root's, even through an overlay."""
_LOGS = ("/logs/agent", "/logs/artifacts", "/logs/verifier")
"""Harbor has these before the entrypoint runs."""
APT_SETTINGS = "/etc/apt/apt.conf.d/00harness"
APT_AS_ROOT = 'APT::Sandbox::User "root";\n'
"""With one id, apt cannot become its own user to download."""
# The host's system lacks Python in some images, such as those built on conda.
_BORROWED_PYTHON = None if shutil.which("python3", path=PATH) else sys.base_prefix

_ENVIRONMENT = {
    "PATH": f"{PATH}:{_BORROWED_PYTHON}/bin" if _BORROWED_PYTHON else PATH,
    "HOME": HOME,
    "LANG": "C.UTF-8",
    "TERM": "dumb",
}


def environment(image: Image | None) -> dict[str, str]:
    """Unless an image sets HOME, each command gets its user's."""
    return {"PATH": PATH, "HOSTNAME": HOSTNAME, "TERM": "dumb", **image.settings.variables} if image else _ENVIRONMENT


def mounts_of(config: BoxConfig) -> dict[str, Path]:
    """Returns the host's path for each path in the box."""
    pairs = (mount.partition(":")[::2] for mount in config.options.mounts)
    return {target or str(shown): shown for source, target in pairs if (shown := Path(source).expanduser().absolute())}


class BoxLayout:
    """Its attributes are those of a `BoxSpec`. A later mount in `arguments` covers an earlier one."""

    def __init__(self, config: BoxConfig, image: Image | None, workdir: str, mounts: Mapping[str, Path]) -> None:
        self.arguments: list[str] = []
        self.shown: list[str] = []
        self.seed: dict[str, int | str | bytes] = dict.fromkeys(("root", "upper", "work", "shown"), _FOLDER)
        self.furnishing: dict[str, int | bytes] = {}
        self._config = config
        self._isolate(environment(image)["PATH"])
        if image:
            self._over(image, workdir)
        else:
            self._host_system(workdir)
        self._add("--proc", "/proc", "--dev", "/dev")
        self._add("--perms", "1777", "--size", _SHARED_MEMORY_BYTES, "--tmpfs", "/dev/shm", "--remount-ro", "/dev")
        for target, source in mounts.items():
            self._show(source, target)
        # A mount is read-only, and comes instead.
        self.furnishing = {
            path: content
            for path, content in self.furnishing.items()
            if not any(f"{path}/".startswith(f"{target.rstrip('/')}/") for target in mounts)
        }

    def _add(self, *words: str | Path | int) -> None:
        self.arguments += map(str, words)

    def _show(self, source: Path, target: str) -> None:
        self._add("--ro-bind", f"{SHOWN}/{len(self.shown)}", target)
        self.shown.append(str(source))
        self._hide_private(source, target)

    def _hide_private(self, source: Path, target: str) -> None:
        for path in self._config.private_below(source):
            self._add("--tmpfs", Path(target, path), "--remount-ro", Path(target, path))

    def _isolate(self, path: str) -> None:
        """The supervisor has made the user namespace."""
        self._add(*(f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")), "--hostname", HOSTNAME)
        # Commands lack this one harmless capability, which is enough to keep them from tracing process 1.
        self._add("--cap-drop", "ALL", "--cap-add", "CAP_LEASE")
        self._add("--die-with-parent", "--new-session", "--as-pid-1", "--chdir", "/")
        self._add("--clearenv", "--setenv", "PATH", f"{path}:{PATH}")

    def _network_files(self) -> dict[str, bytes]:
        network = self._config.options.network
        if network == "host":
            return {
                name: Path(name).read_bytes() for name in ("/etc/hosts", "/etc/resolv.conf") if os.path.exists(name)
            }
        return {"/etc/hosts": HOSTS, "/etc/resolv.conf": f"nameserver {NAME_SERVER}\n".encode() if network else b""}

    def _over(self, image: Image, workdir: str) -> None:
        settings = image.settings
        self.seed |= dict.fromkeys(("upper/proc", "upper/dev"), _FOLDER)  # They cover links, which bubblewrap follows.
        folders = ("/etc", workdir, settings.working_dir, *settings.volumes)
        self.furnishing["/tmp"] = 0o1777
        self.furnishing |= {posixpath.join("/", path): _FOLDER for path in folders if path.strip("/") != "tmp"}
        self.furnishing |= dict.fromkeys(_LOGS, 0o777) | self._network_files()
        self.furnishing |= {"/etc/hostname": f"{HOSTNAME}\n".encode(), "/.dockerenv": b""}
        if self._config.options.network == "host":
            self.furnishing["/etc/hosts"] = HOSTS
        if not host_ids().has_several and any((each.folder / "files/etc/apt").is_dir() for each in image.layers):
            self.furnishing |= {posixpath.dirname(APT_SETTINGS): _FOLDER, APT_SETTINGS: APT_AS_ROOT.encode()}

    def _host_system(self, workdir: str) -> None:
        """It has the host's programs and libraries, and the little of /etc that they need."""
        self.seed |= _host_seed() | {f"root{path}": content for path, content in self._network_files().items()}
        self._hide_private(Path("/usr"), "/usr")
        for name in _BESIDE_USR:
            if f"root/{name}" not in self.seed and os.path.isdir(f"/{name}"):
                self._add("--ro-bind", f"/{name}", f"/{name}")
        for name in (*_ETC_BOUND, *_ETC_FOR_NETWORK) if self._config.options.network else _ETC_BOUND:
            self._add("--ro-bind-try", f"/etc/{name}", f"/etc/{name}")
        if _BORROWED_PYTHON:
            self._show(Path(_BORROWED_PYTHON), _BORROWED_PYTHON)
        self._add("--dir", HOME, "--dir", workdir)


@functools.cache
def has_mounts_in_usr() -> bool:
    """An overlay would hide them."""
    return any(line.split()[1].startswith("/usr/") for line in Path("/proc/self/mounts").read_text().splitlines())


@functools.cache
def _host_seed() -> dict[str, int | str | bytes]:
    usr = [f"upper/{name}" for name in _USR_FOR_ANYONE if Path("/usr", name).resolve() == Path("/usr", name)]
    links = {f"root/{name}": os.readlink(f"/{name}") for name in _BESIDE_USR if os.path.islink(f"/{name}")}
    etc = {f"root/etc/{name}": Path("/etc", name).read_bytes() for name in _ETC_COPIED if Path("/etc", name).exists()}
    return {**dict.fromkeys([*usr, "root/usr", "root/etc"], _FOLDER), "root/tmp": 0o1777, **links, **etc}
