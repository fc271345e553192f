"""Says where the image of a box comes from."""

import functools
import re
from pathlib import Path

from harness.config.schema import DOCKERFILE, IMAGE_TRANSPORT
from harness.errors import UsageError
from loops.box.build import Build
from loops.box.config import BoxConfig
from loops.images.image import Source
from loops.images.pull import REGISTRY, Pull
from loops.images.root_folder import RootFolder
from loops.images.tools import ImageFailed

_TAG_BESIDE_A_DIGEST = re.compile(r":[\w.-]+(?=@sha256:)")
_DEFAULT_PARTS = re.compile(r"^(docker\.io/)?(library/)?|:latest$")


def source_of(config: BoxConfig) -> Source | None:
    """Returns None for a box over the host's system."""
    options = config.options
    if name := config.image or options.image:
        return _named(name, config)
    if options.rootfs and not options.rootfs.is_dir():
        raise UsageError(f"env.sandbox: the root file system {options.rootfs} is not a folder")
    return _root_folder(str(options.rootfs), options.rootfs, config) if options.rootfs else None


def _mapped(name: str, config: BoxConfig) -> str | Path | None:
    """`ubuntu` and `docker.io/library/ubuntu:latest` are one name."""
    images = config.options.images
    short = _DEFAULT_PARTS.sub("", name)
    return images.get(name) or next((images[each] for each in images if _DEFAULT_PARTS.sub("", each) == short), None)


def _named(name: str, config: BoxConfig, within: tuple[str, ...] = ()) -> Source:
    """`within` holds the Dockerfiles that lead to this name."""
    mapped = _mapped(name, config) or name
    if isinstance(mapped, Path):
        return _at_path(name, mapped.expanduser().absolute(), config)
    if not mapped.startswith(DOCKERFILE):
        return Pull(name, _for_skopeo(mapped))
    if mapped in within:
        raise ImageFailed(f"the Dockerfile of {name} takes from itself")
    context = Path(mapped.removeprefix(DOCKERFILE)).expanduser().absolute()
    return Build(name, context, config, lambda base: _base(base, config, (*within, mapped)))


def _base(name: str, config: BoxConfig, within: tuple[str, ...]) -> Source:
    """A Dockerfile may not name a file of the host, unless the recipe maps a name to it."""
    return _named(name, config, within) if _mapped(name, config) else Pull(name, _in_a_registry(name))


def _at_path(name: str, path: Path, config: BoxConfig) -> Source:
    if path.is_file():
        return Pull(name, f"docker-archive:{path}")
    if (path / "oci-layout").is_file():
        return Pull(name, f"oci:{path}")
    if not path.is_dir():
        raise UsageError(
            f"env.sandbox.images maps {name!r} to {path}, which is not a folder or an archive; "
            f"a registry's image begins with {REGISTRY}"
        )
    return _root_folder(name, path, config)


def _root_folder(name: str, path: Path, config: BoxConfig) -> RootFolder:
    return RootFolder(name, path.absolute(), config.private_below(path))


@functools.cache
def _for_skopeo(text: str) -> str:
    if re.match(IMAGE_TRANSPORT, text) and not text.startswith(REGISTRY):
        transport, _, path = text.partition(":")
        return f"{transport}:{Path(path).expanduser().absolute()}"
    return _in_a_registry(text)


def _in_a_registry(name: str) -> str:
    return REGISTRY + _TAG_BESIDE_A_DIGEST.sub("", name.removeprefix(REGISTRY))  # skopeo refuses both at once.
