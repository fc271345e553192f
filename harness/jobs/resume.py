"""Says which settings may differ between a run and its resume, or its fork."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from harness.config.changes import changes
from harness.config.schema import Config
from harness.errors import UsageError
from harness.models.files import fingerprint, has_vocabulary_of, load_tokenizer
from harness.runtime.redaction import redact
from harness.store import layout
from harness.store.folder import HAS_SAVED, as_stored, holds_a_run, with_defaults
from harness.store.lineage import lineage_of

log = logging.getLogger(__name__)

_WAY_OUT = "To start a new run from what it has learned, give its checkpoint as `model`, with another output_dir"


def with_sampling_replay_on_resume(args: Config) -> Config:
    """A run that was stored while it was off by default goes on with it, even with its `config.toml` as the recipe."""
    run = args.output_dir
    if args.trainer.sampling_replay or not (args.resume_from or (args.resume and run and holds_a_run(run))):
        return args
    return args.model_copy(update={"trainer": args.trainer.model_copy(update={"sampling_replay": True})})


def check_has_checkpoints(run: Path) -> None:
    """Refuses to begin a run again whose checkpoints were taken away, as they would be mixed in if they came back."""
    if not holds_a_run(run):
        return
    description = layout.read_description(run)
    if (command := description.get("command")) in ("eval", "regrade"):
        raise UsageError(f"{run} was made by `harness {command}`, and holds no training: choose another output_dir")
    last = max((line["step"] for line in layout.read_metrics(run)), default=0)
    if HAS_SAVED in description:
        has_saved = description[HAS_SAVED]
    else:  # Formats 1 and 2 do not record it.
        config = layout.read_config(run)
        has_saved = 0 < config["checkpoint_interval"] < last or last >= config["steps"]
    if has_saved and not layout.checkpoints(run):
        raise UsageError(
            f"{run} is at step {last}, and its checkpoints are gone. Put the last back into {run / 'checkpoints'}; "
            f"or go on in another output_dir, with --resume-from and that checkpoint, or {run}:{last} to rebuild it"
        )


def check_lone_checkpoint(args: Config, checkpoint: layout.Checkpoint) -> None:
    """Checks what can be known without its run. Loading it checks the rest."""
    position = checkpoint.position()
    kind = "sft" if "drawn" in position else "train" if "tasks" in position else "replay"
    if kind != ("sft" if args.sft.data else "replay" if args.load_debug_rollout_data else "train"):
        made_by = "a replay" if kind == "replay" else f"`harness {kind}`"
        raise UsageError(f"{checkpoint.path} is of {made_by}, and goes on only so. {_WAY_OUT}")
    if load_tokenizer(str(checkpoint.path)).get_vocab() != load_tokenizer(args.model).get_vocab():
        raise UsageError(
            f"model {args.model!r} has another tokenizer than {checkpoint.path}: give the one it started from"
        )


def check_resume(args: Config, run: Path, random_tasksets: set[str], *, fork_step: int | None = None) -> str | None:
    """Refuse what would give the checkpoint another meaning, and log every other change.

    Returns the fingerprint of the model that the run started from, if that can be known.
    """
    before = redact(layout.read_config(run, fork_step))
    description = layout.read_description(run)
    was_supervised = "data" in before.get("sft", {})
    if was_supervised != bool(args.sft.data):
        raise UsageError(f"{run} is a run of `harness {'sft' if was_supervised else 'train'}`. {_WAY_OUT}")
    if ("load_debug_rollout_data" in before) != bool(args.load_debug_rollout_data):
        kind = "a" if "load_debug_rollout_data" in before else "no"
        raise UsageError(f"{run} is {kind} replay: resume it with load_debug_rollout_data as it was. {_WAY_OUT}")
    _check_lora(args, before["trainer"]["lora"], run)
    if args.vision.train != (trained := before.get("vision", {}).get("train", False)):
        raise UsageError(f"{run} was trained with vision.train = {str(trained).lower()}: resume it so. {_WAY_OUT}")
    started_from = _check_model(args, before["model"], description.get("model_fingerprint"), run)
    if fork_step is None:
        _check_goes_on_in_place(args, before, run)
    # The first release seeded the generators once for all environments, and not for each.
    if "model_fingerprint" not in description and len(random_tasksets) > 1:
        log.warning("of %s, all but the first now draw other tasks than before", ", ".join(sorted(random_tasksets)))
    for key, old, new in changes(with_defaults(before), as_stored(args)):
        if key != "output_dir":
            level = logging.INFO if key in ("steps", "trainer.sampling_replay") else logging.WARNING
            log.log(level, "resuming with another %s: %s, which was %s", key, new, old)
    return started_from


def _check_goes_on_in_place(args: Config, before: dict[str, Any], run: Path) -> None:
    """Refuses what is meant as a fork, or is another run's recipe."""
    *earlier, last = layout.checkpoints(run)
    fork = "give --resume-from {}, with another output_dir and without --resume"
    if args.model != before["model"] and (ours := fingerprint(args.model)) != fingerprint(str(last.path)):
        for checkpoint in earlier:
            if ours == fingerprint(str(checkpoint.path)):
                raise UsageError(
                    f"--resume would go on from step {last.step}, and not from the model's step {checkpoint.step}. "
                    f"To go back, see resume_from: {fork.format(checkpoint.path)}"
                )
    names, ours_names = ([env["name"] for env in config["env"]] for config in (before, as_stored(args)))
    if set(names) != set(ours_names) and not args.sft.data:
        raise UsageError(
            f"the checkpoint's environments are {names}, not {ours_names}. To go on with others, {fork.format(run)}"
        )


def _check_lora(args: Config, before: dict[str, Any], run: Path) -> None:
    lora = args.trainer.lora
    if lora.rank != before["rank"] or (lora.rank and lora.alpha != before["alpha"]):
        raise UsageError(
            f"{run} was trained with other trainer.lora settings: resume it with rank {before['rank']} "
            f"and alpha {before['alpha']:g}. {_WAY_OUT}"
        )


def _check_model(args: Config, before: str, started_from: str | None, run: Path) -> str | None:
    """A model is its files, so it may have moved. Where the starting weights play no part, a checkpoint will do."""
    if started_from is None:  # The first release did not record it.
        with contextlib.suppress(UsageError):
            started_from = fingerprint(before)
    ours = fingerprint(args.model)
    try:
        has_vocabulary = has_vocabulary_of(args.model, run / "tokenizer.json")
    except UsageError:
        raise
    except Exception as error:  # The library raises nothing more exact.
        raise layout.damaged(run / "tokenizer.json", error, "copy in that of its last checkpoint") from None
    if not has_vocabulary:
        fits = False
    elif ours == started_from:
        fits = True
    elif any(ours == fingerprint(str(checkpoint.path)) for checkpoint in lineage_of(run).checkpoints()):
        fits = not (args.trainer.lora.rank or args.trainer.kl_coef)
    else:
        # With the first model gone, nothing could show that the KL penalty is to it. An adapter knows its base.
        fits = started_from is None and not (args.trainer.kl_coef and not args.trainer.lora.rank)
        started_from = ours
    if not fits:
        raise UsageError(
            f"model {args.model!r} is not the one that {run} started from: resume it with {before!r} as it was. "
            + _WAY_OUT
        )
    return started_from
