import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import Branch, RolloutState, Status, read_rollouts
from harness.cli import main
from harness.state import set_stream
from harness.store import layout
from harness.store.folder import RunFolder
from tests.run.stored_branches import stored_samples
from tests.support import config, metrics

FORMAT_1 = Path(__file__).with_name("format-1")

branches = st.lists(
    st.tuples(st.sampled_from([0, 1, 300]), st.integers(0, 1), st.floats(-9, 0, width=32), st.integers(0, 3)),
    max_size=6,
).map(lambda rows: Branch(*zip(*rows, strict=True)) if rows else Branch([], [], []))


@st.composite
def with_streams(draw):
    branch = draw(branches)
    for name in draw(st.sets(st.text(max_size=2), max_size=2)):
        shape = (len(branch.tokens), *draw(st.lists(st.integers(1, 3), max_size=2)))
        set_stream(branch, name, np.arange(np.prod(shape)).reshape(shape).astype(draw(st.sampled_from("?hif"))))
    return branch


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


def write(path, groups, step=1):
    flat = []
    for number, group in enumerate(groups):
        for sample in group:
            sample.step, sample.group_index, sample.index = step, number, len(flat)
            flat.append(sample)
    folder = RunFolder(config(), Path(path))
    folder.begin(0)
    asyncio.run(folder.write_rollouts(step, "train", flat))
    folder.close()
    return flat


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
    (tmp_path / "run.json").write_text('{"format_version": 3}')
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
