import pytest

from harness import read_rollouts
from harness.cli import main
from tests.helpers.support import chat_endpoint, metrics, probe, run_command


def test_eval_needs_no_admin_key_and_reports_an_interval(scripted, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    assert run_command("eval", tmp_path, scripted) == 0
    [line] = metrics(tmp_path / "run")
    assert f"pass@1   {line['eval/probe-env/pass@1']:.3f}  (95% interval" in capsys.readouterr().out
    assert [s.fate for s in read_rollouts(tmp_path / "run")] == ["evaluated"] * 96


def test_a_toml_for_verifiers_eval_runs_against_an_endpoint(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MY_KEY", "s3cret")
    answers = {"Task 0": "1", "Task 1": "0", "Task 2": 401}
    with chat_endpoint(lambda body: answers[body["messages"][0]["content"]]) as (url, seen):
        (tmp_path / "eval.toml").write_text(f"""
model = "vendor/big"
num_rollouts = 2
max_concurrent = 4
push = false
select.limit = 3
sampling = {{ temperature = 0, reasoning_effort = "low" }}
client = {{ type = "eval", base_url = "{url}", api_key_var = "MY_KEY" }}
env.taskset.id = "probe-env"
""")
        assert main(["eval", str(tmp_path / "eval.toml"), "--output-dir", str(tmp_path / "run")]) == 0
    out, err = capsys.readouterr()
    assert "pass@1   0.333" in out and "failed 2 of 6\n    endpoint: 2" in out
    assert "ignoring these keys of Verifiers' eval command: push, sampling.reasoning_effort" in err
    assert {(body["model"], body["temperature"], body["key"], "max_tokens" in body) for body in seen} == {
        ("vendor/big", 0, "Bearer s3cret", False)
    }
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


def test_an_eval_in_which_everything_fails_exits_1(scripted, tmp_path):
    assert run_command("eval", tmp_path, scripted | {"env": probe({"reward": "nan"})}) == 1


@pytest.mark.parametrize("key", ["", "wrong"])
def test_an_endpoint_that_refuses_all_names_a_key_that_is_not_set(tmp_path, capsys, monkeypatch, key):
    monkeypatch.setenv("MY_KEY", key)
    with chat_endpoint(lambda body: 401) as (url, _):
        settings = {"model": "m", "client": {"base_url": url, "api_key_var": "MY_KEY"}, "env": probe()}
        assert run_command("eval", tmp_path, settings | {"n_samples_per_prompt": 1, "rollout_workers": 0}) == 1
    assert ("$MY_KEY is not set" in capsys.readouterr().err) == (not key)


def test_an_eval_leaves_a_training_run_as_it_is(scripted, tmp_path):
    assert run_command("train", tmp_path, scripted) == 0
    before = metrics(tmp_path / "run")
    assert run_command("eval", tmp_path, scripted | {"resume": True}) == 0
    assert metrics(tmp_path / "run") == before and len(metrics(next(tmp_path.glob("run/evals/*")))) == 1
