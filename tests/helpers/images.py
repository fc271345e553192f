"""Images built here from this machine's programs, and a real registry to serve them."""

import contextlib
import functools
import gzip
import hashlib
import io
import json
import re
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from loops.images.pull import ARCHITECTURE
from loops.linux.ids import host_ids
from tests.helpers.support import wait_until

needs_images = [pytest.mark.needs(program) for program in ("bwrap", "skopeo", "busybox")]
needs_builds = [*needs_images, pytest.mark.needs("buildah")]
needs_ids = pytest.mark.skipif(not host_ids().has_several, reason="this user has no subordinate ids")
LOGIN = "puller:right-password"
_HTPASSWD = "puller:$2b$04$9ppDQLjs6l1lJ9iU1yDV1eM0ZUzaWZ.fdtINCqgla.7bIB2qfgpdy"


def symlink(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


def hard_link(target):
    return {"type": tarfile.LNKTYPE, "linkname": target}


def folder(mode=0o755):
    return {"type": tarfile.DIRTYPE, "mode": mode}


def owned(user, group, mode=0o644):
    return {"uid": user, "gid": group, "mode": mode}


def layer(entries):
    """A tar file. An entry is a file's content, or the fields of its header."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, entry in entries.items():
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            content = b"" if isinstance(entry, dict) else entry.encode() if isinstance(entry, str) else entry
            for field, value in entry.items() if isinstance(entry, dict) else ():
                setattr(member, field, value)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _with_libraries(path):
    libraries = re.findall(r"/\S+", subprocess.run(["ldd", path], capture_output=True, text=True).stdout)
    return {library.lstrip("/"): Path(library).read_bytes() for library in libraries}


@functools.cache
def system_layer(*programs):
    """BusyBox and those of this machine's programs. It has no Python."""
    busybox = shutil.which("busybox")
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    entries = {name: folder() for name in ("bin", "etc", "root", "home", "usr", "usr/bin")} | {"tmp": folder(0o1777)}
    entries |= {f"bin/{applet}": symlink("busybox") for applet in applets}
    for name in ("busybox", *programs):
        entries |= {f"bin/{name}": Path(shutil.which(name)).read_bytes()} | _with_libraries(shutil.which(name))
    passwd = "root:x:0:0::/root:/bin/sh\nbob:x:1000:1001::/home/bob:/bin/sh\n"
    return layer(entries | {"etc/passwd": passwd, "etc/group": "root:x:0:\nbob:x:1001:\nwheel:x:10:ann,bob\n"})


def write_image(path, *layers, architecture=None, diff_ids=None, **config):
    """As an OCI folder. `config` has Docker's keys, such as `Env`."""
    blobs = Path(path, "blobs/sha256")
    blobs.mkdir(parents=True, exist_ok=True)

    def add(kind, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(content).hexdigest()
        (blobs / digest).write_bytes(content)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    diff_ids = diff_ids or [hashlib.sha256(each).hexdigest() for each in layers]
    described = {
        "architecture": architecture or ARCHITECTURE,
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{each}" for each in diff_ids]},
    }
    manifest = {
        "schemaVersion": 2,
        "config": add("config.v1+json", described),
        "layers": [add("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in layers],
    }
    index = {"schemaVersion": 2, "manifests": [add("manifest.v1+json", manifest)]}
    Path(path, "index.json").write_text(json.dumps(index))
    Path(path, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return Path(path)


def copy_image(source, target, *options):
    subprocess.run(["skopeo", "copy", "-q", "--dest-tls-verify=false", *options, f"oci:{source}", target], check=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Registry:
    def __init__(self, address, log):
        self.address = address
        self._log = log

    def push(self, image, name, *options):
        copy_image(image, f"docker://{self.address}/{name}", f"--dest-creds={LOGIN}", *options)
        return f"{self.address}/{name}"

    def manifests(self, repository):
        """How often one has been fetched."""
        return len(re.findall(rf'"GET /v2/{repository}/manifests/', self._log.read_text()))

    def downloads(self, repository):
        """The digest of each blob that has been fetched."""
        return re.findall(rf'"GET /v2/{repository}/blobs/sha256:(\w+) HTTP/1.1" 200', self._log.read_text())


@contextlib.contextmanager
def registry(folder, *, private=False):
    """The Distribution project's, on loopback."""
    address = f"127.0.0.1:{free_port()}"
    settings = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": {"addr": address}}
    if private:
        (folder / "htpasswd").write_text(_HTPASSWD)
        settings["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    (folder / "settings.yml").write_text(json.dumps(settings))
    log = folder / "log"
    command = ["docker-registry", "serve", folder / "settings.yml"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: "listening on" in log.read_text(), 30)
            yield Registry(address, log)
        finally:
            process.terminate()
