"""Reads all that a model's folder has beside its weights: config, tokenizer, templates, code and licences."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from harness.models.files import model_folder, name_and_revision
from harness.runtime.error_text import describe

log = logging.getLogger(__name__)

MAX_BYTES = 2**27
"""A larger file or subfolder is data, or weights of an unknown format. The largest tokenizers have a quarter of it."""
MAX_FILES = 1000
"""A subfolder with more files is no part of a model."""

_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.pkl", "*.npz", "*.h5", "*.keras"),
    *("*.msgpack", "*.gguf", "*.ggml", "*.onnx", "*.onnx?data", "*.ot", "*.tflite", "*.mlmodel", "*.engine", "*.nemo"),
)
_OUTDATED = (
    *("*.index.json", "*.sig", "*.chk", "*.sha256", "sha256sums*", "md5sums*"),  # They describe the old weights.
    *("adapter", "adapter_config.json", "adapter_model.*", "consolidated*.safetensors"),
    *(
        "trainer",
        "run_state.json",
        "trainer_state.json",
        "optimizer.safetensors",
        "events.out.tfevents*",
        "__pycache__",
    ),
)
_PRIVATE = (".*", "*.env", "*.toml")
"""No reader of a model needs these, and they may hold keys."""


def side_files(model: str, weights: Collection[Path], run: Path | None = None) -> dict[str, bytes]:
    """Returns, by their paths in the folder, the files that stay true when the `weights` files get new values.

    The `run` folder is left out, in case that it lies within the model's.
    """
    folder = model_folder(model)
    sizes = dict(_listing(folder, run))
    is_on_the_hub = not Path(model).is_dir()
    if is_on_the_hub:
        sizes |= _hub_listing(model, folder.name)
    for path in weights:
        sizes.pop(path.name, None)
    files = {}
    for name in _chosen(sizes, model, sum(path.stat().st_size for path in weights)):
        try:
            if is_on_the_hub and not (folder / name).exists():
                _fetch(model, folder.name, name)
            if not name.endswith(".safetensors") or _is_a_further_part(folder / name, weights):
                files[name] = (folder / name).read_bytes()
        except Exception as error:  # The hub's client has many kinds.
            log.warning("checkpoints will lack %r of %r: %s", name, model, describe(error)[:160])
    return files


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(part.lower(), pattern) for part in PurePosixPath(name).parts for pattern in patterns)


def _listing(folder: Path, run: Path | None) -> Iterator[tuple[str, int]]:
    """Yields each file's name and size. Of a subfolder with too many files, it yields enough to show that."""
    for entry in sorted(folder.iterdir()):
        if not (run and run.resolve().is_relative_to(entry.resolve())):
            within = (Path(parent, name) for parent, _, names in os.walk(entry) for name in names)
            for path in (entry, *itertools.islice(within, MAX_FILES + 1)):
                if os.path.isfile(path):
                    yield path.relative_to(folder).as_posix(), path.stat().st_size


def _hub_listing(model: str, commit: str) -> dict[str, int]:
    from huggingface_hub import HfApi, constants
    from huggingface_hub.hf_api import RepoFile

    if constants.HF_HUB_OFFLINE:
        return {}
    try:
        tree = HfApi().list_repo_tree(name_and_revision(model)[0], revision=commit, recursive=True)
        return {each.path: each.size for each in tree if isinstance(each, RepoFile)}
    except Exception as error:
        log.warning("checkpoints will have only those files of %r that are cached: %s", model, describe(error)[:160])
        return {}


def _fetch(model: str, commit: str, name: str) -> None:
    from huggingface_hub import hf_hub_download

    hf_hub_download(name_and_revision(model)[0], name, revision=commit)


def _chosen(sizes: dict[str, int], model: str, weight_bytes: int) -> Iterator[str]:
    """A subfolder is judged as a whole, as one with weights, such as `onnx/`, is another model."""
    entries = defaultdict(list)
    for name in sizes:
        entries[name.partition("/")[0]].append(name)
    for entry, names in entries.items():
        kept = [name for name in names if name == ".gitattributes" or not _matches(name, (*_OUTDATED, *_PRIVATE))]
        size = sum(sizes[name] for name in kept)
        if entry.endswith(".safetensors"):
            yield from kept if size < weight_bytes / 2 else ()
        elif not kept or any(_matches(name, (*_WEIGHTS, "run.json")) for name in names):
            continue
        elif size > MAX_BYTES or len(names) > MAX_FILES:
            log.warning("checkpoints will lack %r of %r, which is too large to be one of its settings", entry, model)
        else:
            yield from kept


def _is_a_further_part(path: Path, weights: Collection[Path]) -> bool:
    """Tells a part that no index lists, such as `mtp.safetensors`, from a copy of the model's own tensors."""
    if any(each.suffix != ".safetensors" for each in weights):
        return False  # The names in a pickle cannot be read here.
    try:
        return all(_names_in(path).isdisjoint(_names_in(each)) for each in weights)
    except SafetensorError:  # Such as a pointer of Git LFS.
        return False


def _names_in(path: Path) -> set[str]:
    with safe_open(path, "numpy") as file:
        return set(file.offset_keys())
