"""Each file in `recipes/` trains, saves and resumes with no network. Only its sizes and its model are scaled down."""

import asyncio
import json
import os
import tomllib
from pathlib import Path

import pytest

from e2e.simulated.sglang import engine_python
from harness import load_config, read_rollouts
from harness.adapter.tasksets import TaskReader
from harness.jobs.health import BFLOAT16_GAP
from tests.helpers.gpu import make_gpu_family
from tests.helpers.harbor import write_task
from tests.helpers.images import needs_images, system_layer, write_image
from tests.helpers.lessons import TASKS, teach
from tests.helpers.offline import needs_namespace, run_offline
from tests.helpers.shapes import RECIPES
from tests.helpers.slurm import needs_slurm, two_nodes
from tests.helpers.support import HARNESS, metrics, write_recipe

pytestmark = [pytest.mark.gpus(1), pytest.mark.needs("bwrap"), pytest.mark.spread]

FAMILY_OF = {
    "Qwen/Qwen3-0.6B": ("Qwen3", {}),
    "Qwen/Qwen3-8B": ("Qwen3", {"tie_word_embeddings": False}),
    "Qwen/Qwen3-32B": ("Qwen3", {"tie_word_embeddings": False}),
    "Qwen/Qwen3-30B-A3B": ("Qwen3-MoE", {}),
    "Qwen/Qwen3-VL-8B-Instruct": ("Qwen3-VL", {}),
}
THINKING_SWITCH = "{%- if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
"""Qwen3's template has one, and recipes use it."""
AT_MOST = {
    "rollout_batch_size": 2,
    "n_samples_per_prompt": 8,
    "max_in_flight": 16,
    "sampling.max_tokens": 256,
    "vision.image_tokens": 64,
    "env.agent.max_turns": 2,
    "env.select.skip": 1,
    "trainer.updates_per_batch": 2,
    "trainer.warmup_steps": 2,
    "trainer.length_penalty.start": 8,
    "eval.n_tasks": 1,
    "eval.n_samples": 2,
    "cluster.rollout_workers": 2,
    "cluster.servers": 2,
    "cluster.gpus_per_server": 1,
    "trainer.context_parallel": 2,
    "trainer.expert_parallel": 2,
}


def tiny(name, folder):
    family, options = FAMILY_OF[name]
    model = make_gpu_family(folder, family, num_attention_heads=2, num_key_value_heads=1, **options)
    path = folder / "tokenizer_config.json"
    tokenizer = json.loads(path.read_text())
    path.write_text(json.dumps(tokenizer | {"chat_template": tokenizer["chat_template"] + THINKING_SWITCH}))
    return model


def scaled_down(recipe, folder):
    settings = tomllib.loads(recipe.read_text())
    for key, most in AT_MOST.items():
        *tables, name = key.split(".")
        table = settings
        for each in tables:
            table = table.get(each, {})
        if name in table:
            table[name] = min(table[name], most)
    if cluster := settings.get("cluster"):  # Six become three, which divide no tensor evenly either.
        cluster["trainer_ranks"] = {1: 1, 6: 3}.get(cluster["trainer_ranks"], 2)
    settings["model"] = tiny(settings["model"], folder / "model")
    if teacher := settings.get("teacher"):
        teacher["model"] = tiny(teacher["model"], folder / "teacher")
    env = settings["env"]
    if env["taskset"]["id"] == "harbor":
        use_local_harbor_tasks(settings, folder)
    else:
        env["taskset"]["num_tasks"] = TASKS
    if env["taskset"]["id"] == "repo-repair":  # Each of its rollouts runs a real test suite.
        settings |= {"n_samples_per_prompt": 4, "max_in_flight": 8}
    return settings


def use_local_harbor_tasks(settings, folder):
    """The published set and its images are on hosts that no test may reach."""
    for name in "abc":
        write_task(folder / "tasks" / name, grader=f"test -e {name}", solution=f"touch {name}")
        (folder / "tasks" / name / "instruction.md").write_text(f"Make a file called {name}.")
    image = write_image(folder / "image", system_layer("bash"))
    settings["env"]["taskset"] = {"id": "harbor-folder-env", "folder": folder / "tasks", "image": f"oci:{image}"}
    settings["env"]["sandbox"] |= {"scratch": folder / "boxes", "image_cache": folder / "images"}
    settings["eval"]["envs"][0]["select"]["limit"] = 1


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Returns a recipe's settings, with a taught model. Meanwhile its tasks are fetched, as on a login node."""
    taught = {}

    def prepare(recipe, folder):
        settings = scaled_down(recipe, folder)
        settings["engine"] |= {"python": python} if python else {}
        args = load_config(write_recipe(folder, settings))
        for env in args.eval.envs:
            TaskReader(args.seed).read(env, args.eval.n_tasks)
        lesson = (load_config(recipe).model, args.env[0].name, bool(args.rope_scaling))
        if lesson not in taught:
            asyncio.run(teach(args, model := tmp_path_factory.mktemp("taught")))
            taught[lesson] = model
        return settings | {"model": taught[lesson]}

    with engine_python() as python:
        yield prepare


def check_run(folder, log):
    """Of two steps, and a third after a resume."""
    assert "resuming after step 2" in log and "memory: a rank peaks at" in log, log
    assert [line for line in log.splitlines() if "warning" in line.lower()] == []
    steps = [line for line in metrics(folder) if "train/skipped" in line]
    assert [(line["step"], line["train/skipped"]) for line in steps] == [(1, 0), (2, 0), (3, 0)]
    assert all(line["train/grad_norm"] > 0 and line["rollout/failed_rate"] == 0 for line in steps)
    gaps = [line["train/logprob_gap"] for line in steps if "train/logprob_gap" in line]
    assert len(gaps) >= 2 and max(gaps) < BFLOAT16_GAP
    trained = [sample for sample in read_rollouts(folder) if sample.fate == "trained"]
    assert {sample.reward == 1 for sample in trained} == {True, False}
    assert max(max(branch.versions) for sample in trained for branch in sample.branches) == 2
    assert Path(folder, "checkpoints/step-3/model.safetensors").is_file()


def on_one_node():
    for recipe in RECIPES:
        cluster = load_config(recipe).cluster
        if not (cluster and cluster.address):
            gpus = min(cluster.servers + cluster.trainer_ranks, 5) if cluster else 1
            gpus = 2 if cluster and cluster.colocate else gpus
            marks = [*needs_namespace, pytest.mark.gpus(gpus)]
            if "harbor" in recipe.name:
                marks += [*needs_images, pytest.mark.needs("slirp4netns")]
            yield pytest.param(recipe, marks=marks, id=recipe.stem)


@pytest.mark.parametrize("recipe", list(on_one_node()))
def test_a_recipe_trains_saves_and_resumes_offline(prepared, recipe, tmp_path):
    settings = prepared(recipe, tmp_path)
    command = [*HARNESS, "train", write_recipe(tmp_path, settings), "--output-dir", tmp_path / "run"]
    log = ""
    for flags in (["--steps", 2], ["--steps", 3, "--resume"]):
        done = run_offline(*command, *flags, timeout=1800)
        assert done.code == 0, done.output
        assert done.reached <= {"127.0.0.1", "::1"}
        log += done.output
    check_run(tmp_path / "run", log)


@pytest.mark.simulation("its two nodes would share this machine's cards")
@pytest.mark.parametrize("name", [pytest.param(f"multi-node{end}.toml", marks=needs_slurm) for end in ("", "-131k")])
def test_the_recipe_for_two_nodes_runs_under_slurm(prepared, name, tmp_path):
    """With two cards on each, the ranks are on one node and the servers on the other."""
    settings = prepared(RECIPES[0].with_name(name), tmp_path)
    (tmp_path / "slurm").mkdir()
    with two_nodes(tmp_path / "slurm") as cluster:
        for steps in (2, 3):
            recipe = write_recipe(tmp_path, settings | {"steps": steps})
            job = cluster.submit(tmp_path, RECIPE=os.fspath(recipe), SIMULATED_CARDS="2")
            assert job.outcome(1800) == ("COMPLETED", 0, "0:0"), job.log
    check_run(tmp_path / "run", job.log)
