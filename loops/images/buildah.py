"""Sets buildah up in a box: its command, and a store that holds the cache's own layers, so that no base is copied.

The store has the format of containers/storage, which every later release reads.
"""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from loops.images.dockerfile import local_name
from loops.images.image import Image
from loops.images.pull import blob_path

RESULT = "/build/result"
"""This becomes an OCI folder whose bases' layers are empty files. `config.json` in it is Docker's config."""
_STORE = "/build/store"

# It takes the program as $0, further options of the build as arguments, and the context as a tar file on its input.
SCRIPT = f"""
cd /build
mkdir -p context /sys /run /var/tmp {_STORE}/overlay/l
tar -xpf - -C context
exec </dev/null
while read -r link layer; do
    (cd {_STORE}/overlay; ln -s "../$layer/diff" "l/$link"; mkdir "$layer/empty" "$layer/work" "$layer/merged")
done <links
buildah() {{ "$0" --default-mounts-file /dev/null "$@"; }}
buildah build --isolation chroot --network host --uts host --format docker --pull-never \\
    --signature-policy policy.json --security-opt seccomp=seccomp.json --cap-add AUDIT_WRITE,NET_RAW,SYS_CHROOT \\
    --tag localhost/result --file Dockerfile "$@" context
buildah push --quiet --disable-compression --signature-policy policy.json localhost/result oci:{RESULT}
buildah inspect --type image --format '{{{{printf "%s" .Config}}}}' localhost/result >{RESULT}/config.json
"""
VARIABLES = {
    "CONTAINERS_STORAGE_CONF": "/build/storage.conf",
    "CONTAINERS_CONF": "/build/containers.conf",
    "CONTAINERS_REGISTRIES_CONF": "/build/registries.conf",
    "_CONTAINERS_USERNS_CONFIGURED": "done",
}
_SETTINGS = {
    # A mount over the store would cover the layers that are mounted in it.
    "storage.conf": f'[storage]\ndriver = "overlay"\ngraphroot = "{_STORE}"\nrunroot = "/build/run"\n'
    '[storage.options.overlay]\nskip_mount_home = "true"\n',
    "containers.conf": "[containers]\ndefault_ulimits = []\n",
    "registries.conf": "",
    "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
}
_DOCKER = "application/vnd.docker"


def prepare(program: Path, given: dict[str, str], bases: Sequence[Image]) -> tuple[dict[str, bytes], dict[str, Path]]:
    """Returns the files to write in the box and the folders to mount in it, each by its path there.

    `given` has further files for /build: at least `Dockerfile` and `seccomp.json`.
    """
    is_condas = (program.parents[1] / "conda-meta").is_dir()
    mounts = {str(path): path for path in (program, *[program.parents[1] / "lib"] * is_condas)}
    files = {f"/build/{name}": text for name, text in (_SETTINGS | given).items()}
    layers: dict[str, dict[str, object]] = {}
    images: dict[str, dict[str, object]] = {}
    for base in bases:
        below: list[str] = []
        name = ""
        for layer in base.layers:
            parent, name = name, _layer_id(name, layer.diff_id)
            layers[name] = {"id": name, "parent": parent, "diff-digest": layer.diff_id, "diff-size": 1}
            below = below if layer.is_diff else []
            mounts[f"{_STORE}/overlay/{name}/diff"] = layer.folder / "files"
            files[f"{_STORE}/overlay/{name}/link"] = _link(name)
            files |= {f"{_STORE}/overlay/{name}/lower": ":".join(below)} if below else {}
            files[f"{RESULT}/{blob_path(layer.diff_id)}"] = ""  # So that it is not written out.
            below.insert(0, f"l/{_link(name)}")
        record, data = _describe(base, name)
        names = [local_name(each) for each, other in enumerate(bases) if other == base]
        images[str(record["id"])] = record | {"names": names}
        files |= {f"{_STORE}/overlay-images/{record['id']}/{name}": text for name, text in data.items()}
    files[f"{_STORE}/overlay-layers/layers.json"] = json.dumps(list(layers.values()))
    files[f"{_STORE}/overlay-images/images.json"] = json.dumps(list(images.values()))
    files["/build/links"] = "".join(f"{_link(name)} {name}\n" for name in layers)
    return {path: text.encode(errors="surrogateescape") for path, text in files.items()}, mounts


def _layer_id(parent: str, diff_id: str) -> str:
    """Under any other id than this one of its own, buildah would copy the layer."""
    own = diff_id.removeprefix("sha256:")
    return hashlib.sha256(f"{parent}+{own}".encode()).hexdigest() if parent else own


def _link(layer: str) -> str:
    return layer[:26].upper()


def _digest(text: str) -> str:
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _describe(image: Image, top_layer: str) -> tuple[dict[str, object], dict[str, str]]:
    """Returns the image's record, and the files of its manifest and config."""
    # Some releases fail on a history that does not account for every layer, and no box reads it.
    described = json.dumps(json.loads(image.config) | {"history": [{} for _ in image.layers]})
    config = _digest(described)
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_DOCKER}.distribution.manifest.v2+json",
        "config": {"mediaType": f"{_DOCKER}.container.image.v1+json", "digest": config, "size": len(described)},
        "layers": [
            {"mediaType": f"{_DOCKER}.image.rootfs.diff.tar", "digest": layer.diff_id, "size": 1}
            for layer in image.layers
        ],
    }
    data = {"manifest": json.dumps(manifest), config: described}
    record: dict[str, object] = {
        "id": config.removeprefix("sha256:"),
        "layer": top_layer,
        "big-data-names": list(data),
        "big-data-sizes": {name: len(text) for name, text in data.items()},
        "big-data-digests": {name: _digest(text) for name, text in data.items()},
    }
    return record, {"manifest": data["manifest"], f"={base64.b64encode(config.encode()).decode()}": described}
