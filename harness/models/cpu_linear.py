"""Linear layers that are up to twice as fast as torch's own, for CPUs with AVX-512."""

import torch
from torch import Tensor

SMALLEST_WEIGHT = 2**16
FEWEST_ROWS = 2
FEWEST_ROWS_WITH_GRADIENT = 128
"""Below these, oneDNN's copies cost more than it saves."""
TRANSPOSED_ROWS = range(8, 49)


def _is_plain_float32(input: Tensor) -> bool:
    is_plain = input.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    return is_plain and input.dtype == torch.float32


class OneDnnLinear(torch.nn.Linear):
    """This goes through oneDNN, as MKL leaves an AMD's AVX-512 unused."""

    def forward(self, input: Tensor) -> Tensor:
        fewest = FEWEST_ROWS_WITH_GRADIENT if torch.is_grad_enabled() else FEWEST_ROWS
        if not _is_plain_float32(input) or input.numel() < fewest * self.in_features:
            return super().forward(input)
        rows = input.reshape(-1, self.in_features).to_mkldnn()
        return super().forward(rows).to_dense().view(*input.shape[:-1], -1)


class TransposedLinear(torch.nn.Linear):
    """This puts the weight first in the product, which an Intel CPU does faster for the few rows of a decoding step."""

    def forward(self, input: Tensor) -> Tensor:
        is_decoding = _is_plain_float32(input) and torch.is_inference_mode_enabled()
        if not is_decoding or input.numel() // self.in_features not in TRANSPOSED_ROWS:
            return super().forward(input)
        product = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous().view(*input.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


def faster_linear() -> type[torch.nn.Linear] | None:
    if torch.cuda.is_available() or not torch.backends.mkldnn.is_available():
        return None
    cpu = torch.cpu.get_capabilities()
    if not cpu.get("avx512_f", False):
        return None
    return OneDnnLinear if "AMD" in cpu["cpu_name"] else TransposedLinear


def replace_linear(model: torch.nn.Module, kind: type[torch.nn.Linear]) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.numel() >= SMALLEST_WEIGHT:
            module.__class__ = kind
