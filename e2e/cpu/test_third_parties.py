import json
import os
import socket
import subprocess
import sys
import urllib.request

import pytest

from e2e.venvs import venv_with
from harness import read_rollouts
from harness.testing import ScriptedServer, tool_call, trained_text
from tests.support import metrics, probe, run_command, wait_until


@pytest.mark.long
@pytest.mark.needs("bwrap")
def test_mini_swe_agent_trains_unchanged_and_token_exact(tmp_path, admin_key):
    from tests.support import make_tiny_model

    venv, model = (
        venv_with("mini-swe-agent==2.4.6"),
        make_tiny_model(tmp_path / "model", max_position_embeddings=16384),
    )
    prompts, turns = [], iter(range(100))
    work = [tool_call("bash", command=f"echo {n} > answer") for n in (42, 7)]
    submit = "Done. " + tool_call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")

    def reply(prompt, seed):
        return submit if "<tool_response>" in prompt else work[next(turns)]

    agent = {
        "id": "command",
        "command": f'{venv}/bin/mini --yolo --exit-immediately --model "openai/$OPENAI_MODEL" --task "$TASK_PROMPT"',
        "env": {
            "MSWEA_CONFIGURED": "1",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
    }
    env = probe(
        {"reward": "grep -q 42 answer"},
        loop="sandbox",
        agent={"harness": agent},
        sandbox={"mounts": [venv, sys.base_prefix]},
    )
    with ScriptedServer(
        model, reply, admin_key=admin_key, fault=lambda request: prompts.append(request["input_ids"])
    ) as server:
        settings = {
            "model": model,
            "env": env,
            "engine": {"urls": [server.url]},
            "steps": 1,
            "rollout_batch_size": 1,
            "n_samples_per_prompt": 2,
        }
        assert run_command("train", tmp_path, settings | {"max_replacement_groups": 0}) == 0
    samples = sorted(read_rollouts(tmp_path / "run"), key=lambda sample: -(sample.reward or 0))
    assert [(sample.reward, sample.fate) for sample in samples] == [(1, "trained"), (0, "trained")], samples[-1].error
    for sample, first in zip(samples, work, strict=True):
        [branch] = sample.branches
        assert trained_text(sample, model) == [f"{first}<|im_end|>", f"{submit}<|im_end|>"]
        starts = [i for i in range(1, len(branch.tokens)) if branch.loss_mask[i] > branch.loss_mask[i - 1]]
        assert all(list(branch.tokens[:start]) in prompts for start in starts)
    assert metrics(tmp_path / "run")[0]["train/grad_norm"] > 0


def test_training_finds_the_workers_of_a_real_router(tiny_model, sglang_url, admin_key, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, metrics_port = one.getsockname()[1], other.getsockname()[1]
    listen = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}".split()
    command = [venv_with("smg==1.13.0") / "bin/smg", "launch", "--worker-urls", sglang_url, *listen]

    def has_worker():
        try:
            return json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/workers"))["workers"]
        except OSError:
            return False

    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as router:
        try:
            wait_until(has_worker)
            settings = {
                "model": tiny_model,
                "device": "cpu",
                "env": probe({"reward": "parity"}),
                "steps": 2,
                "sampling": {"max_tokens": 8},
            }
            assert (
                run_command(
                    "train",
                    tmp_path,
                    settings | {"trainer": {"lr": 1e-2}, "engine": {"urls": [f"http://127.0.0.1:{port}"]}},
                )
                == 0
            )
        finally:
            router.kill()
    assert metrics(tmp_path / "run")[-1]["train/logprob_gap"] < 1e-3
