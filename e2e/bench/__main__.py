"""`python -m e2e.bench NAME [--tiny]` prints one JSON object as its last line.

Each side runs in a process of its own. `--tiny` runs ours at a size that measures nothing.
"""

import argparse
import importlib
import json
import os

BENCHMARKS = {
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
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Our command sets it, so both sides get it.
    module, function = BENCHMARKS[options.name].split(":")
    result = getattr(importlib.import_module(f"e2e.bench.{module}"), function)(options.tiny)
    print(json.dumps({"name": options.name, **result}))
