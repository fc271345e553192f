"""This program applies one layer, a tar file on its input, on top of others. It prints what `Layer` records.

It runs as the root of a box's users, and inside the image's root, so that no path or link leads to the host.
"""

import json
import os
import posixpath
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import PurePosixPath

from loops.linux import kernel, user_namespace

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_ATTRIBUTE = "SCHILY.xattr."
_FIRST_ORDINARY_ID = 1000
_SKELETON = (".bash_logout", ".bashrc", ".profile")


def main() -> None:
    try:
        is_diff = _enter(**json.loads(sys.argv[1]))
        sys.meta_path.clear()  # An import would run the image's files.
        applier = _Applier()
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|", encoding="utf-8") as tar:
            applier.apply(tar)
    except (OSError, ValueError, OverflowError, tarfile.TarError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    print(json.dumps({"is_diff": is_diff, "lost_owner": applier.lost_owner}))


def _enter(folder: str, below: list[str], id_maps: list[str], has_several_ids: bool) -> bool:
    """Returns whether `folder/files` takes only the changes. Otherwise it takes hard links to all that is below too."""
    kernel.join(user_namespace.make(*id_maps))
    kernel.unshare(kernel.NEW_MOUNTS)
    own, *lower = (os.open(path, kernel.O_PATH) for path in (folder, *below))
    user_namespace.become(0, 0, [] if has_several_ids else None)
    os.umask(0o022)
    os.fchdir(own)
    for name in ("files", "work", "merged", "empty"):
        os.mkdir(name)
    try:
        os.setxattr("work", "user.probe", b"1")
        lower_or_empty = lower or [os.open("empty", kernel.O_PATH)]
        kernel.mount_overlay(lower_or_empty, *(f"{own}/{name}" for name in ("files", "work", "merged")))
        is_diff = True
    except OSError:  # NFS and overlays cannot hold an overlay's changes.
        if len(lower) > 1:
            raise
        is_diff = False
    os.fchdir(own)
    if lower and not is_diff:
        subprocess.run(["cp", "-al", f"/proc/self/fd/{lower[0]}/.", "files"], pass_fds=lower, check=True)
    os.chroot("merged" if is_diff else "files")
    os.chdir("/")
    return is_diff


class _Applier:
    def __init__(self) -> None:
        self.lost_owner: str | None = None
        self._own: set[str] = set()
        self._own_links: set[str] = set()
        self._sound_folders: set[str] = set()

    def apply(self, tar: tarfile.TarFile) -> None:
        folders = []
        for member in tar:
            path = self._inside(member.name)
            folder, name = posixpath.split(path)
            if name == _OPAQUE:
                self._remove_older(folder)
            elif name.startswith(_WHITEOUT):
                self._remove(posixpath.join(folder, name.removeprefix(_WHITEOUT)))
            elif name and not (member.ischr() or member.isblk()):  # A box has devices of its own.
                self._make(path, member, tar)
                folders += [(path, member.mtime)] * member.isdir()
        for path, time in folders:
            with suppress(OSError):  # A later entry has replaced it.
                os.utime(path, (time, time), follow_symlinks=False)

    def _inside(self, name: str) -> str:
        """Returns the path, with the folders above it made."""
        if ".." in name.split("/"):
            raise ValueError(f"a layer names {name!r}, which may lie outside the root")
        path = posixpath.normpath("/" + name.lstrip("/"))
        if (folder := posixpath.dirname(path)) not in self._sound_folders:
            above = list(map(str, PurePosixPath(path).parents))
            for link in filter(os.path.islink, above):
                target = posixpath.normpath(posixpath.join(posixpath.dirname(link[1:]), os.readlink(link)))
                if link in self._own_links or target.split("/")[0] == "..":
                    raise ValueError(f"a layer reaches {path} through the link {link}")
            os.makedirs(os.path.realpath(folder), exist_ok=True)
            self._sound_folders.add(folder)
            self._own.update(above)
        return path

    def _remove(self, path: str) -> None:
        if not os.path.lexists(path):
            return
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
        self._sound_folders.clear()
        self._own_links.discard(path)

    def _remove_older(self, folder: str) -> None:
        for entry in list(os.scandir(folder)):
            if entry.path not in self._own:
                self._remove(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                self._remove_older(entry.path)

    def _make(self, path: str, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        self._own.add(path)
        if os.path.islink(path) or not (member.isdir() and os.path.isdir(path)):
            self._remove(path)
        if member.islnk():
            return os.link(self._inside(member.linkname), path, follow_symlinks=False)
        if member.isdir():
            os.makedirs(path, exist_ok=True)
        elif member.issym():
            os.symlink(member.linkname, path)
            self._own_links.add(path)
        elif member.isfifo():
            os.mkfifo(path)
        elif content := tar.extractfile(member):
            with open(path, "xb") as file:
                shutil.copyfileobj(content, file)
        self._describe(path, member)

    def _describe(self, path: str, member: tarfile.TarInfo) -> None:
        """A change of owner clears setuid bits and capabilities, so it comes first."""
        try:
            os.lchown(path, member.uid, member.gid)
        except OSError:
            if not self.lost_owner and _owner_matters(PurePosixPath(path), member):
                self.lost_owner = f"its file {path} belongs to {member.uid}:{member.gid}"
        if not member.issym():
            os.chmod(path, member.mode)
        for header, value in member.pax_headers.items():
            if header.startswith(_ATTRIBUTE) and ".overlay." not in header:
                with suppress(OSError):  # Docker too leaves out those that the file system refuses.
                    name = header.removeprefix(_ATTRIBUTE)
                    os.setxattr(path, name, value.encode(errors="surrogateescape"), follow_symlinks=False)
        os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _owner_matters(path: PurePosixPath, member: tarfile.TarInfo) -> bool:
    """Stock base images have system groups, apt's folders and an unused home, which no task depends on."""
    is_unused_home = path.parts[1] == "home" and path.parts[3:] in [(), *zip(_SKELETON)]
    is_stock = is_unused_home or any(map(path.is_relative_to, ("/var/cache", "/var/lib/apt")))
    return not is_stock and (member.uid != 0 or member.gid >= _FIRST_ORDINARY_ID)
