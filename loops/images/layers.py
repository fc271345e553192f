"""Refuses an image whose layers try to reach out of its root. umoci would confine them, but without a word."""

import posixpath
import tarfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath


def check_layers(layers: Iterable[Path]) -> None:
    """Raises ValueError. A symlink may point anywhere, as the box resolves it: the harm is in writing through it."""
    climbing: set[PurePosixPath] = set()
    for layer in layers:
        own_links: set[PurePosixPath] = set()
        with tarfile.open(layer, "r|*") as tar:
            for member in tar:
                path = _inside(member.name)
                for each in (path, _inside(member.linkname)) if member.islnk() else (path,):
                    if link := next((up for up in each.parents if up in own_links or up in climbing), None):
                        raise ValueError(f"a layer reaches {each} through the link {link}")
                own_links.discard(path)
                climbing.discard(path)
                if member.issym():
                    own_links.add(path)
                    if posixpath.normpath(path.parent / member.linkname).split("/")[0] == "..":
                        climbing.add(path)


def _inside(name: str) -> PurePosixPath:
    path = PurePosixPath(name.lstrip("/"))
    if ".." in path.parts:
        raise ValueError(f"a layer names {name!r}, which may lie outside the root")
    return path
