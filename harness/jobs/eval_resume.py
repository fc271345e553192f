"""Says what an eval measures, so that a resume adds only rollouts of the same thing."""

import hashlib
import inspect
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.config.changes import changes
from harness.config.functions import load_hook
from harness.config.load import merge
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.errors import UsageError
from harness.models.files import fingerprint, load_tokenizer
from harness.rollout.tasks import Draw
from harness.runtime.redaction import redact
from harness.store import layout
from harness.store.folder import as_stored, holds_a_run
from harness.store.json_text import to_json

MEASURES = "measures"
"""A key of an eval's `run.json`."""

_FIXED = (
    *("seed", "dtype", "float32_logits", "reward_key", "rollout_function_path", "custom"),
    *("renderer", "vision", "rope_scaling"),
)
_CONNECTION = ("base_url", "api_key_var")
_WHAT = {
    "model": "another model",
    "tasks": "other tasks",
    "code": "other code in its tasks' or its rollout function's files",
    "served": "other weights on the servers of engine.urls",
}


def resumable_eval(output_dir: Path) -> Path | None:
    """Finds the latest eval with rollouts left to play, in the folder or under its `evals/`, or the folder's own."""
    folders = [each for each in (output_dir, *sorted(output_dir.glob("evals/*"))) if layout.is_a_run(each)]
    evals = [each for each in folders if MEASURES in layout.read_description(each)]
    return next((each for each in evals[::-1] if layout.journals(each) or each == output_dir), None)


def measures_of(args: Config, draws: list[Draw]) -> dict[str, str]:
    """Returns digests, which hold wherever the files have moved."""
    sources: set[Any] = {kind for each in {type(draw.task) for draw in draws} for kind in each.__mro__}
    if not args.has_default_rollouts:
        sources.add(load_hook(args, "rollout_function_path"))
    return {
        "model": _digest(_model(args)),
        "tasks": _digest([[draw.env, draw.key, draw.data] for draw in draws]),
        "code": _digest(sorted(set(map(_source_file, sources)))),
    }


async def served_by(args: Config, engine: Engine) -> dict[str, str]:
    """Servers that the job did not start serve what they were given, whatever `model` says."""
    return {"served": _digest(await engine.served_weights())} if args.engine.urls else {}


def _model(args: Config) -> object:
    if args.client.base_url or (args.engine.urls and not Path(args.model).is_dir()):  # Its weights are elsewhere.
        return args.model
    tokenizer = load_tokenizer(args.model)
    return [fingerprint(args.model), tokenizer.chat_template, len(tokenizer)]


def _source_file(code: Any) -> str:
    """The calling script is left out, as it may be edited to resume."""
    module = getattr(code, "__module__", "__main__")
    with suppress(TypeError, OSError, KeyError):  # It is built in, or has no file.
        if module.partition(".")[0] not in ("verifiers", "__main__", *sys.stdlib_module_names):
            return hashlib.sha256(Path(inspect.getfile(sys.modules[module])).read_bytes()).hexdigest()
    return ""


def _digest(value: object) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()


def check_same_eval(args: Config, run: Path, measures: dict[str, str]) -> None:
    """Refuses a change that bears on the rollouts, if the folder has any."""
    if not holds_a_run(run):
        return
    before = _settings(merge(as_stored(Config()), redact(layout.read_config(run))))
    for key, old, new in changes(before, _settings(as_stored(args))):
        if not key.endswith(_CONNECTION):  # A server may have come back at another address.
            raise _refusal(run, f"{key} = {json.dumps(old)}, which is now {json.dumps(new)}")
    stored = layout.read_description(run)[MEASURES]
    for name, digest in measures.items():
        if stored.get(name, digest) != digest:
            raise _refusal(run, _WHAT[name])


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    held_out = config["eval"]
    return {key: config.get(key) for key in _FIXED} | {
        "eval.envs" if held_out["envs"] else "env": held_out["envs"] or config["env"],
        "eval.n_samples": held_out.get("n_samples") or config["n_samples_per_prompt"],
        "sampling": config["sampling"] | held_out["sampling"],
        "engine.context_length": config["engine"].get("context_length"),
    }


def _refusal(run: Path, what: str) -> UsageError:
    return UsageError(
        f"the eval in {run} was begun with {what}, and a score of both would be of neither: "
        "put it back as it was, or start a new eval, without --resume"
    )
