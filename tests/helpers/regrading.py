"""Evals against a scripted server, whose replies depend only on the prompt and the seed, and their regrades."""

import itertools
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness import read_rollouts
from harness.cli import main
from harness.testing import ScriptedServer, stub_model
from tests.helpers.support import run_command, untimed


def any_number(prompt, seed):
    return str(seed % 1000)


def env(task=None, id="regraded-env", **table):
    return {
        "agent": {"harness": {"id": "chat"}},
        **table,
        "taskset": {"id": id, "task": task or {}, **table.get("taskset", {})},
    }


class Runs:
    """This makes run folders under `root`."""

    def __init__(self, root):
        self._paths = (root / str(number) for number in itertools.count())

    def evaluate(self, env, replies=any_number, *, model=None, code=0, **settings):
        folder, model = next(self._paths), model or stub_model()
        with ScriptedServer(model, replies) as server:
            usual = {"model": model, "rollout_workers": 0, "n_samples_per_prompt": 3, "engine": {}}
            settings = usual | {"env": env} | settings
            settings["engine"] = settings["engine"] | {"urls": [server.url]}
            assert run_command("eval", folder, settings) == code
        return folder / "run"

    def regrade(self, run, *words, code=0):
        new = next(self._paths)
        assert main(["regrade", str(run), *map(str, words), "--output-dir", str(new)]) == code
        assert new.exists() == (code in (0, 1))
        return new


def rewards(run):
    return [sample.reward for sample in read_rollouts(run)]


def contents(run, but=()):
    """Returns all that is stored of each rollout, less the notes that only a regrade needs or makes."""
    found = []
    for sample in sorted(read_rollouts(run), key=lambda each: (each.step, each.group_index, each.episode)):
        sample.metadata = {k: v for k, v in sample.metadata.items() if k not in ("grading", "before_regrade", *but)}
        found.append({name: value for name, value in vars(sample).items() if name not in but})
    return found


def assert_same(run, other, but=()):
    for ours, theirs in zip(contents(run, but) + figures(run), contents(other, but) + figures(other), strict=True):
        names = [name for name in ours | theirs if ours.get(name) != theirs.get(name) and name not in but]
        assert not names, {name: (ours.get(name), theirs.get(name)) for name in names}


def figures(run):
    measured = ("step", "eval/", "rollout/", "fate/")
    lines = (
        {k: v for k, v in line.items() if k.startswith(measured) and "staleness" not in k} for line in untimed(run)
    )
    return list(lines)


def files(run):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(run).rglob("*") if path.is_file()}


def as_format_2(run):
    """Takes out of a run what format 3 added."""
    for path in run.glob("rollouts/*.parquet"):
        table = pq.read_table(path)
        notes = [json.loads(text) for text in table["metadata"].to_pylist()]
        older = [json.dumps({key: each[key] for key in ("turns", "stop", "problem") if key in each}) for each in notes]
        pq.write_table(table.set_column(table.column_names.index("metadata"), "metadata", pa.array(older)), path)
    for path in run.glob("rollouts/tokens/*.parquet"):
        file = pq.ParquetFile(path)
        groups = [file.read_row_group(n).drop_columns("conversations") for n in range(file.num_row_groups)]
        with pq.ParquetWriter(path, groups[0].schema) as writer:
            for group in groups:
                writer.write_table(group)
    return run
