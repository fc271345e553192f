"""Holds a replay's settings to the run that it replays, so that each is honoured or refused."""

from pathlib import Path
from typing import Any

from harness.config.changes import changes
from harness.config.load import merge
from harness.config.rules import seat_samplings
from harness.config.schema import DEFAULT_ROLLOUT_FUNCTION, Config, TrainerConfig
from harness.errors import UsageError
from harness.models.files import has_vocabulary_of
from harness.runtime.redaction import redact
from harness.store import layout
from harness.store.folder import as_stored

_PLAYED_WITH = (
    *("env", "sampling", "renderer", "rollout_function_path", "shuffle", "pass_threshold"),
    *("rollout_batch_size", "n_samples_per_prompt", "over_sampling_groups", "max_replacement_groups", "max_staleness"),
)
"""These made the rollouts and their figures. Where a replay leaves one unset, it is the run's."""
EDITING_HOOKS = ("custom_reward_post_process_path", "custom_convert_samples_to_train_data_path")
"""With one of these, the stored advantages are not the estimator's."""
_HOOKS = (
    *("dynamic_sampling_filter_path", "rollout_sample_filter_path", "rollout_all_samples_process_path"),
    *("task_sampler_path", *EDITING_HOOKS),
)
_CREDIT = ("advantage", "length_penalty", "mask_truncated")


def keeps_advantages(args: Config) -> bool:
    return any(getattr(args, key) for key in EDITING_HOOKS)


def stored_settings(run: Path, step: int | None = None) -> dict[str, Any]:
    """Keys that came after the release which wrote the folder had their defaults then, but for sampling replay."""
    return merge(as_stored(Config(trainer=TrainerConfig(sampling_replay=False))), layout.read_config(run, step))


def settings_of_replay(asked: Config, run: Path) -> Config:
    """Returns `asked` with the settings that the run's rollouts were played with. Refuses what a replay cannot do."""
    if layout.read_description(run).get("command") == "regrade":
        raise UsageError(f"{run} is a regrade: its tokens were sampled by weights that the old rewards trained")
    if not any(part.mode == "train" for part in layout.parts(run)):
        raise UsageError(f"{run} holds no training rollouts")
    stored = stored_settings(run)
    if stored["sft"].get("data"):
        raise UsageError(f"{run} is a run of `harness sft`, whose tokens were not sampled")
    if not has_vocabulary_of(asked.model, run / "tokenizer.json"):
        raise UsageError(f"the model {asked.model!r} has another tokenizer than the one that {run} was sampled with")
    for key, old, new in _fixed_changes(asked, stored):
        raise UsageError(
            f"a replay cannot honour {key} = {new!r}, as the rollouts of {run} were made with {old!r}: "
            f"set it as in {run / 'config.toml'}, or train without load_debug_rollout_data"
        )
    played = Config.model_validate({key: stored[key] for key in _PLAYED_WITH})
    args = asked.model_copy(update={key: getattr(played, key) for key in _PLAYED_WITH})
    tables = [stored["sampling"], *(table for env in args.env for table in seat_samplings(env).values())]
    if any(table.get("top_p", 1) < 1 or table.get("top_k", 0) > 0 for table in tables):
        if not stored["trainer"]["sampling_replay"]:
            raise UsageError(f"{run} lacks the ids that its top_p or top_k kept, so it has no true gradient to replay")
        if not args.trainer.sampling_replay:
            raise UsageError(f"{run} was sampled with top_p or top_k: remove trainer.sampling_replay = false")
    return args


def check_same_credit(args: Config, stored: dict[str, Any], run: Path, step: int) -> None:
    """`stored` are one step's settings. Whether a hook gave its advantages must hold for every step alike."""
    if keeps_advantages(args) != any(map(stored.get, EDITING_HOOKS)):
        raise UsageError(
            f"step {step} of {run} had another advantage hook or converter than its last step, and a replay cannot "
            "honour both. To train it again as it was, see resume_from"
        )


def _fixed_changes(asked: Config, stored: dict[str, Any]) -> list[tuple[str, object, object]]:
    """Lists the differences in the settings whose effect is in the stored rollouts for good."""
    given = redact(asked.model_dump(mode="json", include=set(_PLAYED_WITH), exclude_unset=True))
    if asked.has_default_rollouts:  # A plan sets every path, so only another one shows that it was given.
        given.pop("rollout_function_path", None)
    found = [change for change in changes(stored, given) if change[2] is not None]
    trainer = stored["trainer"]
    fixed = ["reward_key", *_HOOKS]
    if any(map(stored.get, _HOOKS)) or stored["rollout_function_path"] != DEFAULT_ROLLOUT_FUNCTION:
        fixed += [f"custom.{key}" for key in stored["custom"]]  # Any of them may have been read.
    if keeps_advantages(asked):
        fixed += [f"trainer.{key}" for key in _CREDIT]
    if trainer["advantage"] == "none":  # Its rollouts needed neither a reward nor a group.
        fixed.append("trainer.advantage")
    if trainer["mask_truncated"]:
        fixed.append("trainer.mask_truncated")
    if not trainer["routing_replay"]:
        fixed.append("trainer.routing_replay")
    if asked.teacher.urls:
        fixed.append("teacher.urls")
    prefixes = tuple(f"{key}." for key in fixed)
    return found + [change for change in changes(stored, as_stored(asked)) if f"{change[0]}.".startswith(prefixes)]
