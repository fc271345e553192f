"""Connects `torch.compile` to the simulated cards, in the way that `kernels()` names. Importing this module does so."""

import types

import torch
from torch._inductor import compile_fx, config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_map_only
from triton.backends.nvidia import driver

from e2e.simulated import kernels
from e2e.simulated.operators import on_host

H200 = {
    "max_shared_mem": 232_448,
    "max_num_regs": 65_536,
    "multiprocessor_count": 132,
    "warpSize": 32,
    "sm_clock_rate": 1_980_000,
    "mem_clock_rate": 3_201_000,
    "mem_bus_width": 6144,
}
_run = CachingAutotuner.run


def _run_as_operators(graph, inputs, **options):
    """Dynamo's guards and autograd's tracing stay real."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def _interpret(kernel, *args, **kwargs):
    with torch._C._DisableAutocast():
        return _run(kernel, *tree_map_only(torch.Tensor, lambda tensor: on_host(tensor.detach()), args), **kwargs)


def _assemble_templates(kernel, *args, **kwargs):
    """Templates, such as attention, are the kernels that may not fit a card. Loading one there checks the same."""
    if "_tem_" not in kernel.fn.__name__ or kernel.compile_results:
        return
    kernel._precompile_worker()
    for result in kernel.compile_results:
        if (shared := result.kernel.metadata.shared) > H200["max_shared_mem"]:
            raise RuntimeError(f"{kernel.fn.__name__} needs {shared:,} bytes of shared memory, more than an H200 has")


driver.CudaUtils = lambda: types.SimpleNamespace(get_device_properties=lambda device: H200)
config.use_static_cuda_launcher = False
config.shape_padding = False  # It decides by timing kernels.
config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
if kernels() == "plain":
    compile_fx.compile_fx = _run_as_operators
elif kernels() == "interpreted":
    CachingAutotuner.precompile = lambda *_, **__: None
    CachingAutotuner.run = _interpret
else:
    CachingAutotuner.precompile = _assemble_templates
    CachingAutotuner.run = lambda *_, **__: None
