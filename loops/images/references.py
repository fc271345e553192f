"""Where an image comes from."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from harness.config.schema import IMAGE_TRANSPORT
from harness.errors import UsageError

_REGISTRY = "docker://"
_TAG_BESIDE_A_DIGEST = re.compile(r":[\w.-]+(?=@sha256:)")
_ON_LOOPBACK = re.compile(r"docker://(localhost|127\.[\d.]+|\[::1\])(:\d+)?/")


class Reference(NamedTuple):
    name: str
    """As tasks call it."""
    source: str
    """As skopeo does."""

    @property
    def is_on_loopback(self) -> bool:
        return bool(_ON_LOOPBACK.match(self.source))

    @property
    def stamp(self) -> str:
        """Changes when a local source does. Empty for a registry, and where the file is gone."""
        if self.source.startswith(_REGISTRY):
            return ""
        path = Path(self.source.split(":")[1])
        file = path / "index.json" if path.is_dir() else path
        return f"{file.stat().st_size} {file.stat().st_mtime_ns}" if file.is_file() else ""


def parse_reference(name: str, mapped: str | Path | None) -> Reference | Path:
    """`mapped` is the name's entry in `sandbox.images`. A folder that is no OCI layout is a root file system."""
    if not isinstance(mapped, Path):
        return Reference(name, _source(mapped or name))
    path = mapped.expanduser()
    if path.is_file():
        return Reference(name, f"docker-archive:{path.absolute()}")
    if (path / "oci-layout").is_file():
        return Reference(name, f"oci:{path.absolute()}")
    if not path.is_dir():
        raise UsageError(
            f"env.sandbox.images maps {name!r} to {path}, which is not a folder or an archive; "
            f"a registry's image begins with {_REGISTRY}"
        )
    return path


@functools.cache
def _source(text: str) -> str:
    if re.match(IMAGE_TRANSPORT, text) and not text.startswith(_REGISTRY):
        transport, _, path = text.partition(":")
        return f"{transport}:{Path(path).expanduser().absolute()}"
    return _REGISTRY + _TAG_BESIDE_A_DIGEST.sub("", text.removeprefix(_REGISTRY))  # skopeo refuses both at once.
