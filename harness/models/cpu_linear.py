"""Linear layers through oneDNN, on CPUs where that is about twice as fast: MKL leaves an AMD's AVX-512 unused."""

import torch
from torch import Tensor

SMALLEST_WEIGHT = 2**16
FEWEST_ROWS = 2
FEWEST_ROWS_WITH_GRADIENT = 128
"""Below these, oneDNN's copies cost more than it saves."""


class OneDnnLinear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not self._suits(input):
            return super().forward(input)
        rows = input.reshape(-1, self.in_features).to_mkldnn()
        return super().forward(rows).to_dense().view(*input.shape[:-1], -1)

    def _suits(self, input: Tensor) -> bool:
        if not input.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
            return False
        fewest = FEWEST_ROWS_WITH_GRADIENT if torch.is_grad_enabled() else FEWEST_ROWS
        return input.dtype == torch.float32 and input.numel() >= fewest * self.in_features


def onednn_is_faster() -> bool:
    if torch.cuda.is_available() or not torch.backends.mkldnn.is_available():
        return False
    cpu = torch.cpu.get_capabilities()
    return cpu.get("avx512_f", False) and "AMD" in cpu["cpu_name"]


def use_onednn(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.numel() >= SMALLEST_WEIGHT:
            module.__class__ = OneDnnLinear
