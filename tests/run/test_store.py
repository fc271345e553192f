import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import Branch, RolloutState, Status, read_rollouts
from harness.cli import main
from harness.store import layout
from harness.store.files import PARTIAL
from tests.helpers.store import with_streams, write
from tests.helpers.stored_branches import stored_samples
from tests.helpers.support import metrics

FORMAT_1 = Path(__file__).with_name("format-1")


samples = st.builds(
    RolloutState,
    episode=st.none() | st.integers(0, 3) | st.text(max_size=3),
    status=st.sampled_from(Status),
    reward=st.none() | st.floats(allow_nan=False),
    error=st.none() | st.text(max_size=5),
    branches=st.lists(with_streams(), max_size=3),
    messages=st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": st.text()}), max_size=2),
    metadata=st.dictionaries(st.text(max_size=3), st.integers(), max_size=2),
)


@given(st.lists(st.lists(samples, min_size=1, max_size=3), max_size=3))
def test_what_is_written_is_read_back(groups):
    with tempfile.TemporaryDirectory() as path:
        assert write(path, groups) == list(read_rollouts(path))


def test_a_shared_prefix_is_stored_once_in_plain_parquet(tmp_path):
    write(
        tmp_path,
        [[RolloutState(branches=[Branch([*range(500), i], [0] * 501, [0] * 501)]) for i in range(8)]],
    )
    rows = pq.read_table(layout.Part(tmp_path, 1, "train").tokens).to_pylist()
    assert sum(len(branch["tokens"]) for row in rows for branch in row["branches"]) == 500 + 8


def test_a_half_written_line_of_metrics_is_not_read(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "a"')
    assert layout.read_metrics(tmp_path) == [{"step": 1}]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(f'{{"format_version": {layout.FORMAT_VERSION + 1}}}')
    with pytest.raises(ValueError, match="upgrade"):
        read_rollouts(tmp_path)


def test_format_1_opens_whole_without_torch_or_verifiers():
    code = f"""
import sys, harness
samples = list(harness.read_rollouts({str(FORMAT_1)!r}))
print(len(samples), sorted({{s.fate for s in samples}}), sum(sum(b.tokens) for s in samples for b in s.branches))
print(samples[-1].messages[0], {{"torch", "verifiers"}} & sys.modules.keys())
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert said == "24 ['evaluated', 'trained'] 181430\n{'role': 'user', 'content': 'Task 0'} set()\n"


@pytest.mark.parametrize("version", [1, 2])
def test_rewritten_histories_open_in_each_format(version):
    assert list(read_rollouts(Path(__file__).with_name(f"format-{version}-branches"))) == stored_samples(version)


def test_format_1_resumes(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    words = ["--model", "run/checkpoints/step-2", "--output-dir", "run", "--steps", "3", "--resume"]
    assert main(["train", "run/config.toml", *words]) == 0
    lines = metrics("run")
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert lines[2].keys() <= lines[3].keys()  # Metric names are public too.
    assert {v for s in read_rollouts("run") if s.step == 3 and s.fate == "trained" for v in s.branches[0].versions} == {
        2
    }


@pytest.mark.parametrize(("version", "held"), [(2, [[2]]), (3, [[0, 1], [2]])])
def test_a_run_that_compacted_opens_and_resumes_in_each_format(tmp_path, monkeypatch, version, held):
    """`format-2` was written by b513e96, which kept only the last conversation."""
    shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "run")
    shutil.copytree(Path(__file__).with_name("format-1-resume") / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    before = list(read_rollouts("run"))
    assert main(["train", "run/config.toml", "--output-dir", "run", "--steps", "2", "--resume"]) == 0
    samples = list(read_rollouts("run"))
    assert samples[:4] == before and [sample.step for sample in samples[3:5]] == [1, 2]
    for sample in samples:
        turns = [[each["turn"] for each in conversation if each["sampled"]] for conversation in sample.conversations]
        assert turns == (held if sample.step == 1 else [[0, 1], [2]])
        assert sample.messages[0]["content"].startswith("So far") and len(sample.turns) == 3


def test_a_start_clears_its_own_half_written_files_and_no_other_runs(tmp_path):
    ours = ["", "checkpoints", "configs", "rollouts", "rollouts/tokens", "replaced/2026-01-01"]
    others = ["evals/2026-01-01/rollouts", "a-fork", "a-fork/checkpoints"]
    for folder in (*ours, *others):
        (tmp_path / folder / f"{PARTIAL}written").mkdir(parents=True)
    write(tmp_path, [])
    assert {path.parent for path in tmp_path.rglob(f"{PARTIAL}*")} == {tmp_path / folder for folder in others}
