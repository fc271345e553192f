"""What many tests share."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import tomli_w

from harness import Branch, RolloutState, load_config
from harness.cli import main
from harness.models.files import load_tokenizer
from harness.testing import ScriptedPolicy, stub_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADMIN_KEY = "test-admin-key"
ANY_GAP = {"max_logprob_gap": 1000}
"""Settings for a trainer whose samples have made-up logprobs."""
HARNESS = [sys.executable, "-m", "harness"]
TINY_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 265,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 258,
    "initializer_range": 0.1,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def make_tiny_model(folder, kind="qwen3", seed=0, **options):
    """Two random layers, on the stub tokenizer."""
    import torch
    import transformers

    shutil.copytree(stub_model(), folder, dirs_exist_ok=True)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **TINY_SHAPE | options)
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def config(**overrides):
    return load_config({"model": stub_model()}, **overrides)


def probe(task=None, **env):
    """An env table for `tests/envs/probe_env.py`."""
    return {**env, "taskset": {"id": "probe-env", "task": task or {}, **env.get("taskset", {})}}


def decode(ids):
    return load_tokenizer(stub_model()).decode(list(ids))


def encode(text):
    return load_tokenizer(stub_model()).encode(text)


def sample(reward, seed=0, **fields):
    """A sample with 4 prompt tokens and 3 trained ones."""
    tokens = [1, 2, 3, 4, *random.Random(seed).choices(range(200), k=3)]
    return RolloutState(reward=reward, branches=[Branch(tokens, [0] * 4 + [1] * 3, [0] * 4 + [-5.5] * 3)], **fields)


async def run_group(replies, env=None, n=1, mode="eval", **overrides):
    """One group of the probe environment's first task. Returns it with the policy, which kept the prompts."""
    from harness.adapter.loop import find_loop

    args = config(env=env or probe(), **overrides)
    policy = ScriptedPolicy(args, replies)
    async with find_loop(args.env[0].loop)(args, engine=policy) as loop:
        return await loop.run(loop.tasks(1)[0], n, mode), policy


def task_source(args):
    from harness.jobs.tasks import JobTasks
    from harness.rollout.hooks import Hooks
    from harness.rollout.tasks import TaskSource

    return TaskSource(args, JobTasks(args).training(), Hooks(args).task_sampler)


@contextlib.asynccontextmanager
async def open_learner(model, version=0, **settings):
    """On one rank, which is its `.rank`. It pretends to have made `version` updates."""
    from harness.jobs.services import LocalServices

    async with contextlib.AsyncExitStack() as stack:
        args = config(
            **{"model": model, "device": "cpu"} | settings | {"trainer": ANY_GAP | settings.get("trainer", {})}
        )
        learner = await LocalServices(args, stack).learner(args)
        learner.rank, learner._version = learner._ranks._rank, version
        yield learner


def metrics(run):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def untimed(run):
    """Its metrics, without those that depend on the clock."""
    timed = re.compile("time/|tokens_per_s|idle_share|cache_hit_rate|/mfu|memory")
    return [{name: value for name, value in line.items() if not timed.search(name)} for line in metrics(run)]


def weights(folder):
    from safetensors.torch import load_file

    return load_file(Path(folder, "model.safetensors"))


def wait_until(condition, seconds=120, interval=0.005):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval)
    return result


@contextlib.contextmanager
def chat_endpoint(answer):
    """An OpenAI server. `answer(body)` gives text, an HTTP status, or both. Yields its URL and requests."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(body | {"key": self.headers["Authorization"]})
            reply = answer(body)
            if isinstance(reply, tuple):
                reply, content = reply
            else:
                content = reply if isinstance(reply, str) else f"refused {self.headers['Authorization']}"
            choice = {
                "index": 0,
                "finish_reason": "stop",
                "message": {"role": "assistant", "content": content},
            }
            head = {"id": "1", "object": "chat.completion", "created": 0, "model": "m"}
            usage = {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13}
            data = json.dumps(head | {"choices": [choice], "usage": usage})
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(data.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", seen
        server.shutdown()


@contextlib.contextmanager
def real_server(model, folder):
    """Started as a user starts one."""
    command = [*HARNESS, "sglang", "serve", model, "--device", "cpu", "--output-dir", str(folder)]
    env = os.environ | {"SGLANG_ADMIN_API_KEY": ADMIN_KEY, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def call_server(url, body=None):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, body and json.dumps(body).encode(), headers)) as answer:
        return json.load(answer)


def write_recipe(folder, settings):
    path = Path(folder, "recipe.toml")
    path.write_text(tomli_w.dumps(json.loads(json.dumps(settings, default=str))))
    return path


def run_command(command, folder, settings, *words):
    """`harness COMMAND` in this process, with its run folder at `folder/run`. Returns the exit code."""
    Path(folder).mkdir(exist_ok=True)
    return main([command, str(write_recipe(folder, settings)), "--output-dir", str(Path(folder, "run")), *words])
