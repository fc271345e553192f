"""What `device = "auto"` and `dtype = "auto"` come to. It is decided here, and handed to whatever loads a model."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import Literal, Self

from harness.config.schema import Config
from harness.errors import UsageError

SHARE_BESIDE_TRAINER = 0.35
"""Of a GPU, for a server that keeps its memory while the trainer steps there."""

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Hardware:
    device: Device
    dtype: Literal["float32", "bfloat16"]

    @classmethod
    def on(cls, device: Device, args: Config) -> Self:
        if args.dtype != "auto":
            return cls(device, args.dtype)
        return cls(device, "bfloat16" if device == "cuda" else "float32")

    @classmethod
    def for_torch(cls, args: Config) -> Self:
        """Chooses for a trainer or an embedded engine in this process."""
        import torch

        has_gpu = args.device != "cpu" and torch.cuda.is_available()
        if args.device == "cuda" and not has_gpu:
            raise UsageError("device = 'cuda', but torch finds no GPU")
        return cls.on("cuda" if has_gpu else "cpu", args)

    @classmethod
    def for_trainer(cls, args: Config) -> Self:
        """What the job asks for, whether or not this machine has it."""
        if args.cluster:
            return cls.for_actor(args, args.cluster.gpus_per_rank)
        return cls.for_torch(args) if args.device == "auto" else cls.on(args.device, args)

    @classmethod
    def for_server(cls, args: Config) -> Self:
        """Chooses for an SGLang server on this machine."""
        return cls.on(detect_device() if args.device == "auto" else args.device, args)

    @classmethod
    def for_actor(cls, args: Config, gpus: int) -> Self:
        """Chooses for a process of a cluster, which is given its GPUs."""
        return cls.on("cuda" if gpus else "cpu", args)

    def forbid_tf32(self) -> None:
        """Makes float32 mean float32 in this process. cuDNN's and Triton's kernels would round it to 10 bits."""
        if self.device == "cuda" and self.dtype == "float32":
            import torch

            torch.backends.cudnn.allow_tf32 = False
            os.environ.setdefault("TRITON_F32_DEFAULT", "tf32x3")  # "ieee" takes many minutes to compile.


def detect_device() -> Device:
    """Imports no torch, which may be a CPU build beside a GPU that SGLang can use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not shutil.which("nvidia-smi"):
        return "cpu"
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60)
    return "cuda" if listed.returncode == 0 and b"GPU" in listed.stdout else "cpu"


def takes_turns(args: Config) -> bool:
    """Says whether servers are colocated with the trainer, and give up their memory during each step."""
    engine = args.engine
    if args.cluster:
        return args.cluster.colocate
    if engine.type != "sglang":
        return False
    if engine.release_memory is not None:
        return engine.release_memory
    return not engine.urls and args.max_staleness == 0 and Hardware.for_server(args).device == "cuda"
