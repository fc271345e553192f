"""`python -m e2e.bench NAME [--tiny]` prints one JSON object as its last line.

Each side runs in a process of its own. `--tiny` runs ours at a size that measures nothing.
"""

import argparse
import importlib
import json
import os

BENCHMARKS = {
    "learn": "learn:compare",
    "start": "start:compare",
    "calls": "calls:compare",
    "own-agent": "own_agent:compare",
    "rollout": "agents:rollout",
    "tools": "agents:tools",
    "sandbox": "agents:sandbox",
    "image": "image:compare",
    "layers": "layers:compare",
    "overlap": "overlap:compare",
    "prefill": "prefill:compare",
    "balance": "ranks:balance",
    "rows": "ranks:rows",
    "context": "context:compare",
    "stalls": "stalls:compare",
    "tree": "tree:compare",
    "tree-agent": "tree_agent:compare",
    "step": "step:compare",
    "gpu": "gpu:compare",
    "scale": "scale:compare",
    "workers": "workers:compare",
    "curriculum": "curriculum:compare",
    "sft": "sft:compare",
    "store": "store:report",
    "long-run": "long_run:compare",
    "view": "view:compare",
    "throughput": "throughput:compare",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m e2e.bench")
    names = parser.add_subparsers(dest="name", required=True)
    for name in BENCHMARKS:
        names.add_parser(name).add_argument("--tiny", action="store_true")
    learn = names.choices["learn"]
    learn.add_argument("--seeds", type=int, choices=range(1, 11), default=1, metavar="N", help="runs of each side")
    learn.add_argument("--search", action="store_true", help="only find each side's learning rate")
    learn.add_argument("--chart", default="runs/learn.png", help="where the curves are drawn")
    options = vars(parser.parse_args())
    name = options.pop("name")
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Our command sets it, so both sides get it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process of a side would be timed compiling its code.
    module, function = BENCHMARKS[name].split(":")
    result = getattr(importlib.import_module(f"e2e.bench.{module}"), function)(**options)
    print(json.dumps({"name": name, **result}))
