"""Starts SGLang's CPU build with a receiver for its end of NCCL. It runs in SGLang's environment."""

import functools
import json
import multiprocessing
import os
import pickle
import runpy
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
_harness_boot = runpy.run_path(str(HERE.parents[2] / "harness/engines/sglang/boot.py"))


def _simulated():
    return json.loads(os.environ["SIMULATED_SERVER"])


@functools.cache
def _receiver():
    import sglang

    simulated = _simulated()
    card = str(simulated["flags"]["base_gpu_id"])
    command = [simulated["python"], "-P", HERE / "receiver.py", *sglang.__path__, card]
    return subprocess.Popen(command, env=simulated["variables"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _on_the_receiver(method, *args, **kwargs):
    receiver = _receiver()
    pickle.dump((method, args, kwargs), receiver.stdin)
    receiver.stdin.flush()
    result = pickle.load(receiver.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def main():
    from sglang.srt.entrypoints import http_server
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

    for method in ("init_weights_update_group", "receive_weights_from_distributed", "destroy_weights_update_group"):
        setattr(WeightUpdater, method, staticmethod(functools.partial(_on_the_receiver, method)))
    build_info = http_server.build_server_info
    http_server.build_server_info = lambda *args: build_info(*args) | _simulated()["flags"]
    # Forked, its processes keep those changes, and import nothing again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    _harness_boot["main"]()


if __name__ == "__main__":
    main()
