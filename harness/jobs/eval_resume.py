"""Says what an eval measures, so that a resume adds only rollouts of the same thing."""

import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.config.changes import changes
from harness.config.functions import load_hook
from harness.config.schema import Config
from harness.engines.protocol import Engine
from harness.engines.sglang.output_flags import output_flags
from harness.errors import UsageError
from harness.jobs.compare.stored_eval import PLAYED_WITH
from harness.models.files import fingerprint, load_tokenizer
from harness.rollout.tasks import Draw
from harness.runtime.digests import folder_digest
from harness.store import layout
from harness.store.folder import as_stored, holds_a_run, with_defaults
from harness.store.json_text import to_json
from harness.workers.sameness.modules import users_modules

MEASURES = "measures"
"""A key of an eval's `run.json`."""

_FREE = ("base_url", "api_key_var", "timeout")
"""These may change in any table: a server comes back at another address, and rollouts that timed out need longer."""
_WHAT = {
    "model": "another model",
    "tasks": "other tasks",
    "tests": "other files in a task's tests/",
    "served": "other weights on the servers, or other flags that change their output (see engine.urls)",
    "dtype": "an engine that computed in another dtype",
}


def resumable_eval(args: Config, output_dir: Path) -> Path | None:
    """Finds the latest eval of this model and these settings under the folder's `evals/`, or else the folder's own."""
    if evals := list(filter(holds_a_run, layout.evals_under(output_dir))):
        model = _digest(_model(args))
        for run in reversed(evals):
            measures = layout.read_description(run).get(MEASURES, {})
            if measures.get("model") == model and not _changed_settings(args, run):
                return run
    if not layout.is_a_run(output_dir):
        return None
    if MEASURES in layout.read_description(output_dir):
        return output_dir
    if layout.journals(output_dir):
        raise UsageError(
            f"{output_dir}/run.json no longer says what the eval measures: start it anew, without --resume"
        )
    return None


def measures_of(args: Config, draws: list[Draw]) -> dict[str, str]:
    """Returns digests, which hold wherever the files have moved."""
    sources = _source_files(args, draws)  # Their names get a prefix, as a module may be called `model` or `tasks`.
    return {
        "model": _digest(_model(args)),
        "tasks": _digest([[draw.env, draw.key, draw.data] for draw in draws]),
        "tests": _digest(list(_harbor_tests(draws))),
        **{f"code in {name}": hashlib.sha256(path.read_bytes()).hexdigest() for name, path in sources},
    }


def _harbor_tests(draws: list[Draw]) -> Iterator[str]:
    """A Harbor task's grader is a folder, which its data only names. Its Dockerfile may be mended for a resume."""
    for draw in draws:
        if draw.env and (folder := getattr(draw.task.data, "task_dir", None)):
            with suppress(OSError):  # Its play will say what cannot be read.
                yield folder_digest(Path(folder, "tests"))


def _source_files(args: Config, draws: list[Draw]) -> Iterator[tuple[str, Path]]:
    """Yields the user's modules, and the whole packages of the tasks. The calling script may be edited to resume."""
    owners: set[Any] = {kind for each in {type(draw.task) for draw in draws} for kind in each.__mro__}
    if not args.has_default_rollouts:
        owners.add(load_hook(args, "rollout_function_path"))
    packages = {getattr(owner, "__module__", "__main__").partition(".")[0] for owner in owners}
    for name in packages - {"verifiers", "harness", "__main__", *sys.stdlib_module_names}:
        if file := getattr(sys.modules.get(name), "__file__", None):
            path = Path(file)
            files = path.parent.rglob("*.py") if path.name == "__init__.py" else [path]
            yield from ((f"{name}: {each.relative_to(path.parent)}", each) for each in files)
    yield from (
        (each.name, Path(each.path)) for each in users_modules() if each.name not in ("__main__", "__mp_main__")
    )


async def served_by(args: Config, engine: Engine) -> dict[str, str]:
    """Servers that the job did not start serve what they were given, whatever `model` says."""
    return {"served": _digest(await engine.served_weights() if args.engine.urls else []), "dtype": engine.dtype}


def _model(args: Config) -> object:
    if args.client.base_url or (args.engine.urls and not Path(args.model).is_dir()):  # Its weights are elsewhere.
        return args.model
    tokenizer = load_tokenizer(args.model)
    return [fingerprint(args.model), tokenizer.chat_template, len(tokenizer)]


def _digest(value: object) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()


def check_same_eval(args: Config, run: Path, measures: dict[str, str]) -> None:
    """Refuses a change that bears on the rollouts, if the folder has any."""
    if not holds_a_run(run):
        return
    for key, old, new in _changed_settings(args, run):
        raise _refusal(run, f"{key} = {json.dumps(old)}, which is now {json.dumps(new)}")
    stored = layout.read_description(run)[MEASURES]
    for name, digest in measures.items():
        if stored.get(name, digest) != digest:
            raise _refusal(run, _WHAT.get(name, f"other {name}"))


def _changed_settings(args: Config, run: Path) -> list[tuple[str, object, object]]:
    configs = (with_defaults(layout.read_config(run)), as_stored(args))
    before, now = (_without_free_keys(_settings(config)) for config in configs)
    return list(changes(before, now))


def _without_free_keys(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_free_keys, value))
    if not isinstance(value, dict):
        return value
    kept = ((key, _without_free_keys(item)) for key, item in value.items() if key not in _FREE)
    return {key: item for key, item in kept if item != {}}


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    held_out, engine = config["eval"], config["engine"]
    starts_servers = engine["type"] == "sglang" and not (engine["urls"] or config["client"].get("base_url"))
    flags = output_flags(engine["args"]) if starts_servers else {}
    return {key: config.get(key) for key in PLAYED_WITH} | {
        "eval.envs" if held_out["envs"] else "env": held_out["envs"] or config["env"],
        "eval.n_samples": held_out.get("n_samples") or config["n_samples_per_prompt"],
        "sampling": config["sampling"] | held_out["sampling"],
        "engine.context_length": engine.get("context_length"),
        **{f"engine.args.{name}": value for name, value in flags.items()},
    }


def _refusal(run: Path, what: str) -> UsageError:
    return UsageError(
        f"the eval in {run} was begun with {what}, and a score of both would be of neither: "
        "put it back as it was, or start a new eval, without --resume"
    )
