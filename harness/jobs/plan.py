"""What a job will do, resolved once from what the user asked for. Making a plan starts nothing and writes nothing."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.adapter.rollout_fn import VerifiersRolloutFn
from harness.config import rules
from harness.config.functions import load_hook
from harness.config.inline import name_objects
from harness.config.schema import DEFAULT_ROLLOUT_FUNCTION, Config, SftConfig
from harness.errors import UsageError
from harness.jobs.eval_resume import resumable_eval
from harness.jobs.resume import with_sampling_replay_on_resume
from harness.rollout.replay import Replay
from harness.rollout.replay_settings import settings_of_replay
from harness.runtime.redaction import remember_secrets
from harness.state import Mode
from harness.store import layout
from harness.store.folder import as_stored, choose_folder, dated_folder, holds_a_run
from harness.store.trackers import chosen_trackers

log = logging.getLogger(__name__)

Purpose = Literal["train", "sft", "eval", "check", "rebuild"]


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """A plan says what a job will do, and in which folder."""

    args: Config
    """As hooks get it and the run folder records it: a copy that has the chosen `output_dir`.

    A replay's has its `steps`, and the settings that its rollouts were played with.

    It has `sft.data` only in `harness sft`, and there nothing that needs rollouts.
    """
    purpose: Purpose
    folder: Path
    """For a check, where a run would be."""
    replay: Replay | None
    evaluates: bool

    @property
    def trains(self) -> bool:
        return self.purpose in ("train", "sft")

    @property
    def steps(self) -> int:
        return self.args.steps if self.trains else 0

    @property
    def modes(self) -> tuple[Mode, ...]:
        """A job that plays rollouts in no mode needs no engine."""
        played: dict[Mode, bool] = {
            "train": self.purpose in ("train", "check") and not self.replay,
            "eval": self.evaluates,
        }
        return tuple(mode for mode in played if played[mode])


def make_plan(asked: Config, purpose: Purpose) -> JobPlan:
    """Refuses a config that this job could not honour."""
    # A program may have set a hook on the config after loading it.
    asked = asked.model_copy(update=name_objects({key: value for key, value in asked if key.endswith("_path")}))
    remember_secrets(asked.model_dump())
    try:
        as_stored(asked)
    except ValueError as error:
        raise UsageError(f"the config must fit in config.toml, but for its hooks and tasksets: {error}") from None
    with suppress(UsageError):  # A job that needs the function says what is wrong with it.
        if load_hook(asked, "rollout_function_path") is VerifiersRolloutFn:
            asked = asked.model_copy(update={"rollout_function_path": DEFAULT_ROLLOUT_FUNCTION})
    if purpose == "train" and asked.sft.data:
        log.warning("sft.data has no effect outside `harness sft`")
    if asked.client.extras:
        from harness.config.verifiers_tables import check_client

        check_client(asked.client)
    asked = rules.without_reinforcement(asked) if purpose == "sft" else asked.model_copy(update={"sft": SftConfig()})
    replayed = asked.load_debug_rollout_data if purpose == "train" else None
    if replayed:
        asked = settings_of_replay(asked, replayed)
    if purpose == "eval":
        rules.check_has_tasks(asked, asked.eval.envs or asked.env)
    elif purpose == "sft":
        rules.check_supervised(asked)
    else:
        asked = with_sampling_replay_on_resume(asked)
        rules.check_training(asked)
    chosen_trackers(asked)
    folder = _folder(asked, purpose)
    replay = Replay(asked, replayed) if replayed else None
    rules.warn_of_idle_settings(asked)
    resolved = {"output_dir": folder, "steps": replay.steps if replay else asked.steps}
    return JobPlan(
        args=asked if purpose == "check" else asked.model_copy(update=resolved),
        purpose=purpose,
        folder=folder,
        replay=replay,
        evaluates=_evaluates(asked, purpose) and not replay,
    )


def _folder(args: Config, purpose: Purpose) -> Path:
    if purpose == "check":
        return args.output_dir or dated_folder(Path("runs"))
    folder = args.output_dir
    if purpose == "eval":
        if args.resume and not folder:
            raise UsageError("--resume needs --output-dir, the folder of the eval")
        if folder and args.resume and (begun := resumable_eval(args, folder)):
            return begun
        if folder and holds_a_run(folder):  # It may be the recipe's training run, which must stay as it is.
            return dated_folder(folder / "evals")
    elif folder and args.resume_from:
        parent = layout.run_and_step(args.resume_from)[0]
        if folder.resolve() == parent.resolve():  # As it is in the run's own recipe.
            if args.resume:
                raise UsageError(f"resume_from goes on in a new folder, and {folder} is the old one: choose another")
            return dated_folder(folder.resolve().parent)
    return choose_folder(args)


def _evaluates(args: Config, purpose: Purpose) -> bool:
    if purpose == "eval":
        return True
    return rules.has_held_out_tasks(args) if purpose == "check" else rules.evaluates_while_training(args)
