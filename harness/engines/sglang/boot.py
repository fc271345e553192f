"""Starts the unmodified SGLang server. Runs in SGLang's environment, so it imports nothing of ours.

The CPU fixes are at module level because SGLang spawns its workers, and a spawned child imports this
file again before anything else.
"""

import gc
import importlib.machinery
import os
import runpy
import shutil
import signal
import sys
import threading
import types
from collections.abc import Callable

# Qwen3.5's module looks these up on import, and Qwen3-VL's processor imports it. Declared, they let a server run
# Qwen3-VL, and load Qwen3.5.
QWEN_KERNELS = (
    "fused_sigmoid_mul",
    "fused_gdn_gating",
    "fused_sigmoid_gating_delta_rule_update",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
)


def missing_kernel(name: str) -> Callable[..., None]:
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def kernel(*args: object, **kwargs: object) -> None:
        raise NotImplementedError(f"sgl_kernel.{name} is not available in this CPU set-up")

    return kernel


def fill_cpu_gaps() -> None:
    import numpy as np
    import torch

    # PyPI's torchvision is linked against CUDA torch. Beside a CPU-only torch its extension does not
    # load, and the import then trips over two undeclared ops.
    if torch.version.cuda is None:
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor a, Tensor b, float c) -> Tensor")

    # The CPU build of sgl_kernel is not on PyPI. Let its imports succeed, and fail loudly on a call.
    stub = types.ModuleType("sgl_kernel")
    stub.__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", None)
    vars(stub)["__getattr__"] = missing_kernel
    sys.modules["sgl_kernel"] = sys.modules["sgl_kernel.mamba"] = stub
    for kernel in QWEN_KERNELS:
        torch.library.define(f"sgl_kernel::{kernel}_cpu", "(Tensor a) -> Tensor")

    # Seeded requests need this op. It is repeatable but is not SGLang's hash, so a seed picks other
    # tokens than on a GPU.
    @torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
    def seeded_bits(seed: torch.Tensor, positions: torch.Tensor, cols: torch.Tensor) -> torch.Tensor:
        rows = [
            np.random.default_rng([s % 2**64, p]).integers(2**32, size=len(cols), dtype=np.uint32)
            for s, p in zip(seed.tolist(), positions.tolist(), strict=True)
        ]
        return torch.from_numpy(np.stack(rows))


def pin_nothing() -> None:
    """Adapters and routed experts ask for pinned memory, which needs CUDA."""
    import torch

    def unpinned(make: Callable[..., object]) -> Callable[..., object]:
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    for factory in ("empty", "tensor", "zeros"):
        setattr(torch, factory, unpinned(getattr(torch, factory)))
    setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # noqa: B010
    runtime = types.SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0)
    vars(torch.cuda)["cudart"] = lambda: runtime


def die_with_harness(scratch: str) -> None:
    """Standard input closes when the harness ends, even by SIGKILL."""
    while os.read(0, 1):
        pass
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    threading.Thread(target=die_with_harness, args=(os.environ["HARNESS_SCRATCH"],), daemon=True).start()
    # Keys come by variable, because any user can read a command line.
    for flag in ("admin-api-key", "api-key"):
        if key := os.environ.pop("HARNESS_" + flag.upper().replace("-", "_"), ""):
            sys.argv.append(f"--{flag}={key}")
    runpy.run_module("sglang.launch_server", run_name="__main__")


if os.environ.get("SGLANG_USE_CPU_ENGINE"):
    gc.set_threshold(100_000)  # Each of its three processes then imports SGLang sooner.
    fill_cpu_gaps()
    pin_nothing()

if __name__ == "__main__":
    main()
