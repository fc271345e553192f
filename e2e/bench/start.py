"""The time from `harness eval` to its first model call, against a bare import of Verifiers."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.testing import ScriptedServer
from tests.helpers.support import SMOL, chat_endpoint

ROUNDS = 7
SIZES = ["--eval.n-tasks", "8", "--eval.n-samples", "2"]


def bare_import():
    started = time.time()
    said = subprocess.check_output([sys.executable, "-c", "import time, verifiers.v1; print(time.time())"])
    return float(said) - started


def first_call(calls, *flags):
    """The server adds the time of each call to `calls`."""
    calls.clear()
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("harness"), "eval", "key-lookup", *SIZES, *flags]
        started = time.time()
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    return calls[0] - started


def compare(tiny):
    calls = []

    def reply(*_):
        calls.append(time.time())
        return "I do not know."

    with chat_endpoint(reply) as (url, _), ScriptedServer(SMOL, reply) as server:
        sides = {
            "baseline": bare_import,
            "chat_endpoint": lambda: first_call(calls, "--client.base-url", url),
            "sglang": lambda: first_call(calls, "--engine.type", "sglang", "--engine.urls", f'["{server.url}"]'),
        }
        # They take turns, as the machine's speed drifts. The first round fills the caches.
        rounds = [{name: side() for name, side in sides.items()} for _ in range(1 if tiny else 1 + ROUNDS)][-ROUNDS:]
    ours = {name: statistics.median(each[name] for each in rounds) for name in sides}
    baseline = ours.pop("baseline")
    ratios = {name: seconds / baseline for name, seconds in ours.items()}
    return {"ratio": max(ratios.values()), "ratios": ratios, "ours": ours, "baseline": {"seconds": baseline}}
