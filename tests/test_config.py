import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w

from harness import VerifiersRolloutFn, load_config
from harness.cli.init import write_package
from harness.config.load import BUNDLED, merge
from harness.config.reference import markdown
from harness.config.rules import check_training
from harness.errors import UsageError
from harness.store.folder import as_stored
from tests.helpers.support import config, probe

ROOT = Path(__file__).parent.parent
TWO = {"env": [{"taskset": {"id": "a"}}, {"name": "b-2", "taskset": {"id": "a"}}]}


def test_a_lone_modules_name_brings_only_its_own_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    write_package(str(tmp_path / "own-prices"), "localhost")
    monkeypatch.chdir(tmp_path / "own-prices")
    Path("neighbour.py").touch()
    assert load_config("own-prices") == load_config("train.toml") and load_config("train.toml").eval.envs
    assert not any(load_config(name, model="m").eval.envs for name in ("neighbour", "own_prices.py"))


def test_flags_reach_every_kind_of_key():
    words = "--steps 3 --engine.urls http://a http://b --no-shuffle --resume --trainer.lora.rank=4 --model 007"
    args = load_config(
        "key-lookup", [*words.split(), "--custom.depth", "2", "--env.taskset.num-tasks", "5", "--seed", "-1"]
    )
    assert (args.steps, args.shuffle, args.resume, args.trainer.lora.rank, args.model, args.seed) == (
        3,
        False,
        True,
        4,
        "007",
        -1,
    )
    assert (args.engine.type, args.engine.urls, args.custom) == (
        "sglang",
        ["http://a", "http://b"],
        {"depth": 2},
    )
    assert args.eval.envs[0].extras["taskset"] == {"id": "key-lookup", "num_tasks": 5, "split": "eval"}


def test_a_flag_names_one_of_several_environments():
    assert [env.weight for env in load_config(TWO, ["--env.b-2.weight", "3"]).env] == [1, 3]
    with pytest.raises(UsageError, match="a, b-2"):
        load_config(TWO, ["--env.weight", "3"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--stesp 3", "unknown key stesp; the nearest valid one is steps"),
        ("--lr 1", "nearest valid one is trainer.lr"),
        ("--engine.tpye sglang", "nearest valid one is engine.type"),
        ("--steps many", "steps: Input should be a valid integer"),
        ("--steps", "needs a value"),
        ("--trainer.lr nan", "trainer.lr"),
        ("--engine.urls localhost:1", "http://"),
        ("--cluster.servers 2", "sglang"),
    ],
)
def test_bad_keys_and_values_are_named(words, message):
    with pytest.raises(UsageError, match=message):
        load_config("key-lookup", words.split())


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "r.toml"
    path.write_bytes(b"\xef\xbb\xbfsteps = 7\r\n[env]\r\ntaskset.id = 'x'\r\n")
    assert load_config(path).steps == 7
    path.write_text("steps = 7", encoding="utf-16")
    with pytest.raises(UsageError, match=r"r\.toml as UTF-8"):
        load_config(path)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"presence_penalty": 1}, {"repetition_penalty": 1.1}])
def test_training_refuses_sampling_that_logprobs_would_not_describe(sampling):
    with pytest.raises(UsageError, match="training"):
        check_training(load_config("key-lookup", sampling=sampling))


def test_training_takes_top_p_only_with_a_top_k(caplog):
    check_training(load_config("key-lookup", sampling={"top_p": 0.9, "top_k": 1024}))
    assert not caplog.text
    with pytest.raises(UsageError, match="set one beside top_p"):
        check_training(load_config("key-lookup", sampling={"top_p": 0.9}))


def test_secrets_are_left_out_and_the_rest_loads_again():
    seat = {
        "client": {"headers": {"X-Auth": "s3cret"}, "base_url": "http://u:s3cret@h/v1"},
        "harness": {"env": {"A": "s3cret"}},
    }
    args = load_config(
        "key-lookup",
        env={"agent": seat},
        custom={"hf_token": "s3cret"},
        engine={"args": {"api-key": "s3cret"}},
        reward_key="asked",
    )
    text = tomli_w.dumps(as_stored(args))
    assert "s3cret" not in text
    again = load_config(tomllib.loads(text))
    assert (again.reward_key, again.sampling, again.trainer) == ("asked", args.sampling, args.trainer)


@pytest.mark.parametrize("recipe", [*BUNDLED, *sorted(ROOT.glob("recipes/*.toml"))], ids=lambda r: Path(r).name)
def test_every_shipped_recipe_loads_and_could_train(recipe):
    from harness.adapter.env_config import resolve

    args = load_config(recipe)
    check_training(args)
    assert [resolve(env, 0).config.taskset.id for env in args.env + args.eval.envs][0] in (*BUNDLED, "harbor")  # noqa: RUF015


def test_the_config_page_is_current():
    assert (ROOT / "docs/reference/config.md").read_text() == markdown(), "run `make docs`"


def test_the_keys_of_a_free_table_stay_as_typed():
    words = """--client.headers.X-Api-Version 2 --client.headers.X-Date 2024-02-01 --client.headers.X-Quoted "7"
        --env.sandbox.images.my-image a --env.sandbox.images.python:3.11-slim 007 --env.taskset.weights.my-source 2
        --env.agent.harness.id command --env.agent.harness.env.my-var 1.10 --env.agent.harness.tool-timeout 5"""
    args = load_config("drawn-env", words.split(), eval={"envs": [{}]})
    assert args.client.headers == {"X-Api-Version": "2", "X-Date": "2024-02-01", "X-Quoted": "7"}
    for env in (*args.env, *args.eval.envs):
        assert env.sandbox.images == {"my-image": Path("a"), "python:3.11-slim": Path("007")}
        assert env.taskset["weights"] == {"my-source": 2}
        assert env.agent["harness"] == {"id": "command", "env": {"my-var": "1.10"}, "tool_timeout": 5}


def test_the_sandboxs_flags():
    words = "--env.sandbox.cgroups /a /b --env.sandbox.images.a:1 docker://b:2 --env.sandbox.network setup+grading"
    sandbox = load_config("file-hunt", [*words.split(), "--env.sandbox.env.PIP-X", "1"]).env[0].sandbox
    assert (sandbox.cgroups, sandbox.images) == ((Path("/a"), Path("/b")), {"a:1": "docker://b:2"})
    assert (sandbox.network, sandbox.env) == ("setup+grading", {"PIP-X": "1"})


def test_a_dash_in_a_setting_is_an_underscore_unless_the_recipe_has_it():
    words = "--custom.max-len 5 --custom.as-written 2 --env.taskset.options.min-terms 3 --engine.args.tp-size 2"
    args = load_config({"custom": {"as-written": 1}, "env": {"taskset": {"id": "reasoning-tasks"}}}, words.split())
    assert args.custom == {"max_len": 5, "as-written": 2} and args.engine.args == {"tp_size": 2}
    assert args.env[0].taskset["options"] == {"min_terms": 3}


ENDPOINT = {"type": "eval", "base_url": "http://127.0.0.1:1", "api_key_var": "UNSET"}


@pytest.mark.parametrize(
    ("table", "wrong", "right"),
    [
        ({"taskset": {"task": {"rewrd": "a"}}}, "taskset.task.rewrd", "reward"),
        ({"taskset": {"task": {"tools": {"colocatd": True}}}}, "taskset.task.tools.colocatd", "colocated"),
        ({"taskset": {"task": {"rewards": {"main": {"wieght": 1}}}}}, "taskset.task.rewards.main.wieght", "weight"),
        (
            {"taskset": {"task": {"judges": [{"id": "reference", "answer_feld": "a"}]}}},
            "taskset.task.judges.answer_feld",
            "answer_field",
        ),
        ({"folowups": []}, "folowups", "followups"),
        ({"agent": {"max_trns": 1}}, "agent.max_trns", "max_turns"),
        ({"agent": {"timeout": {"scorng": 1}}}, "agent.timeout.scorng", "scoring"),
        ({"agent": {"runtime": {"type": "docker", "imag": "a"}}}, "agent.runtime.imag", "image"),
        ({"agent": {"harness": {"id": "codex", "versoin": "1"}}}, "agent.harness.versoin", "version"),
        ({"agent": {"harness": {"id": "shell", "formt": "tool"}}}, "agent.harness.formt", "format"),
        ({"agent": {"harness": {"id": "command", "comand": "a"}}}, "agent.harness.comand", "command"),
        ({"agent": {"client": ENDPOINT | {"timeout": {"conect": 1}}}}, "agent.client.timeout.conect", "connect"),
        ({"agent": {"sampling": {"top_kk": 1}}}, "agent.sampling.top_kk", "top_k"),
        ({"agent": {"client": ENDPOINT, "sampling": {"temprature": 1}}}, "agent.sampling.temprature", "temperature"),
        ({"select": {"include": {"idxx": [1]}}}, "select.include.idxx", "idx"),
        ({"sandbox": {"memory": 99}}, "sandbox.memory", "memory_mb"),
    ],
)
def test_a_misspelt_key_at_any_depth_is_refused_with_the_nearest(table, wrong, right):
    with pytest.raises(UsageError) as refusal:
        VerifiersRolloutFn(config(env=merge(probe(), table)))
    nearest = ".".join(["env", *wrong.split(".")[:-1], right])
    assert str(refusal.value) == f"unknown key env.{wrong}; the nearest valid one is {nearest}"


def test_a_providers_own_sampling_keys_pass():
    user = {"model": "big", "client": ENDPOINT, "sampling": {"min_p": 0.1, "min_tokens": 2, "top_k": 5}}
    assert VerifiersRolloutFn(config(env=probe(id="user-sim", user=user)))
