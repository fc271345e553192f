"""Which of a run's rollouts `harness sft` takes, from its folder and from `harness export`."""

import json
import shutil

import pytest

from harness import Status
from harness.cli import main
from harness.errors import UsageError
from harness.jobs.regrade.output import finish_folder
from harness.sft.examples import read_examples
from harness.store import layout
from tests.helpers.stored_runs import MadeRun, failed, rollout
from tests.helpers.support import config, decode


def taken(data, **settings):
    examples = read_examples(config(**settings), data)
    turns = [(example.branches[turn.branch], turn) for example in examples for turn in example.turns]
    return [decode(branch.tokens[turn.start : turn.end]).removesuffix("<|im_end|>") for branch, turn in turns]


@pytest.fixture
def export(tmp_path, capsys):
    def write(run, words="", without=()):
        capsys.readouterr()
        assert main(["export", str(run), *words.split()]) == 0
        lines = map(json.loads, capsys.readouterr().out.splitlines())
        kept = (json.dumps({key: line[key] for key in line if key not in without}) + "\n" for line in lines)
        (tmp_path / "data.jsonl").write_text("".join(kept))
        return tmp_path / "data.jsonl"

    return write


@pytest.fixture
def run(tmp_path):
    group = [
        rollout(1.0, "right"),
        rollout(0.5, "half"),
        rollout(0.0, "wrong"),
        rollout(1.0, "flagged", fate="masked", remove_sample=True),
        rollout(1.0, "stopped", fate="cancelled", status=Status.ABORTED),
        failed("grader"),
    ]
    MadeRun(tmp_path / "run").step(1, [group], [[rollout(1.0, "held out"), rollout(0.0, "held out, wrong")]])
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("words", "replies"),
    [
        ("", ["right"]),
        ("--min-reward 1", ["right"]),
        ("--min-reward 0.5", ["right", "half"]),
        ("--max-reward 0", ["wrong"]),
        ("--fate trained failed cancelled", ["right"]),
        ("--fate evaluated", ["held out"]),
        ("--fate trained masked --min-reward 1", ["right", "flagged"]),
    ],
)
def test_an_export_gives_passing_training_rollouts_and_what_its_flags_ask_for(run, export, words, replies):
    assert taken(export(run, words)) == replies


def test_an_export_of_the_last_release_gives_what_its_folder_does(run, export):
    released = export(run, without=("trainable", "selected_by_reward"))
    assert taken(released) == taken(run) == ["right"]
    assert taken(released, pass_threshold=0.5) == taken(run, pass_threshold=0.5) == ["right", "half"]


def test_groups_that_the_sample_filter_never_saw_are_left_out_of_an_export_too(tmp_path, export):
    made = MadeRun(tmp_path / "run", rollout_sample_filter_path="some.filter")
    made.step(1, [[rollout(1.0, fate, fate=fate) for fate in ("trained", "tied", "filtered", "stale")]])
    assert taken(export(made.path)) == taken(made.path) == ["trained", "tied"]


def test_only_the_folder_of_an_eval_gives_its_evaluated_rollouts(tmp_path, export):
    for command in ("train", "eval"):
        MadeRun(tmp_path / command, command).step(0, evaluated=[[rollout(1.0, "held out")]])
    assert taken(tmp_path / "eval") == ["held out"]
    with pytest.raises(UsageError, match="no training rollout"):
        taken(tmp_path / "train")
    with pytest.raises(UsageError, match="harness export --fate evaluated"):
        taken(export(tmp_path / "eval", "--min-reward 1"))


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_regrade_is_an_eval_if_its_run_is(tmp_path, command):
    made = MadeRun(tmp_path / "run", command)
    made.step(0, evaluated=[[rollout(1.0, "held out")]])
    regraded = shutil.copytree(made.path, tmp_path / "regraded")
    finish_folder(regraded, made.path, made.args, {}, [])
    if command == "eval":
        assert taken(regraded) == ["held out"]
    else:
        with pytest.raises(UsageError, match="no training rollout"):
            taken(regraded)


def test_pruned_steps_are_passed_over(tmp_path, export):
    made = MadeRun(tmp_path / "run")
    for step in (1, 2):
        made.step(step, [[rollout(1.0, f"step {step}")]])
    layout.Part(made.path, 1, "train").tokens.unlink()
    assert taken(export(made.path)) == taken(made.path) == ["step 2"]
    layout.Part(made.path, 2, "train").tokens.unlink()
    for data in (made.path, export(made.path)):
        with pytest.raises(UsageError, match="keep_token_steps"):
            taken(data)


@pytest.mark.parametrize("turns", [1, 5])
def test_the_examples_in_a_prompt_are_not_trained_even_if_the_agent_dropped_turns(tmp_path, export, turns):
    sample = rollout(1.0, "own", metadata={"turns": turns})
    sample.messages[:0] = rollout(reply="example").messages
    sample.task_data = {"prompt": sample.messages[:3]}
    MadeRun(tmp_path / "run").step(1, [[sample, rollout(1.0, "cut sh", status=Status.TRUNCATED)]])
    assert taken(export(tmp_path / "run")) == ["own"]


def test_a_reward_that_misses_by_rounding_passes(tmp_path, export):
    MadeRun(tmp_path / "run").step(1, [[rollout(0.2 + 0.7 + 0.1, "right")]])
    run = tmp_path / "run"
    assert taken(run) == taken(export(run)) == taken(export(run, "--min-reward 1")) == ["right"]
