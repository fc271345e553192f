"""SGLang's end of a broadcast, on a simulated card: `receiver.py SGLANG_FOLDER CARD`.

SGLang cannot be imported beside this torch, so the functions that join a group and receive from it are taken from
its source files and run unchanged. Calls come pickled on standard input, and results go to standard output.
"""

import ast
import logging
import os
import pickle
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")  # As SGLang does, before torch reads it.

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

SOURCES = {
    "srt/utils/process_group.py": {"init_custom_process_group"},
    "srt/model_executor/model_runner_components/weight_updater.py": {
        "init_weights_update_group",
        "receive_weights_from_distributed",
        "_receive_bucketed_weights_from_distributed",
        "destroy_weights_update_group",
    },
}


def sglangs_functions(folder):
    names = {
        "torch": torch,
        "dist": dist,
        "torch_release": tuple(map(int, torch.__version__.split(".")[:2])),
        "logger": logging.getLogger("receiver"),
        "NetworkAddress": lambda host, port: SimpleNamespace(to_tcp=lambda: f"tcp://{host}:{port}"),
    }
    names |= runpy.run_path(Path(folder, "srt/weight_sync/tensor_bucket.py"))
    for path, wanted in SOURCES.items():
        module = ast.parse(Path(folder, path).read_text())
        future = [node for node in module.body if getattr(node, "module", "") == "__future__"]
        functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name in wanted]
        exec(compile(ast.Module(future + functions, []), path, "exec"), names)
    return names


def main(folder, card):
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    functions = sglangs_functions(folder)
    torch.cuda.set_device(int(card))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    updater = SimpleNamespace(tp_rank=0, device="cuda", _model_update_group={})
    receive_bucket = "_receive_bucketed_weights_from_distributed"
    setattr(updater, receive_bucket, partial(functions[receive_bucket], updater))
    while sys.stdin.buffer.peek():
        method, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            result = tree_map_only(torch.Tensor, torch.Tensor.cpu, functions[method](updater, *args, **kwargs))
        except Exception as error:
            result = RuntimeError(str(error))
        pickle.dump(result, results)
        results.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
