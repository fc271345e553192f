"""One SGLang server process that the harness owns."""

import asyncio
import contextlib
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Protocol

from harness.config.schema import Config
from harness.engines.sglang.http import Keys
from harness.engines.sglang.install import cuda_report_of, find_python
from harness.engines.sglang.rope import rope_flags
from harness.hardware.cuda_report import CudaReport
from harness.hardware.devices import Hardware
from harness.models.files import name_and_revision
from harness.models.vision.families import family_of
from harness.runtime.aio import in_thread

CPU_FLAGS = {
    "attention_backend": "torch_native",
    "mm_attention_backend": "sdpa",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "lora_backend": "torch_native",
    "max_total_tokens": 16384,
    "sleep_on_idle": True,  # Otherwise it spins a core.
}
CPU_VARIABLES = {"SGLANG_USE_CPU_ENGINE": "1", "TORCH_COMPILE_DISABLE": "1"}
_VISION_FLAGS = {"mm_preprocess_cache_size_mb": 4096}
"""Otherwise an image is processed anew for each request that holds it."""


class Process(Protocol):
    """A server process, here or on a cluster node."""

    async def start(self) -> str:
        """Start it, or start it anew. Returns its URL, which answers later."""

    async def failure(self) -> str | None:
        """Why it ended, or None while it runs."""

    async def cuda_report(self) -> CudaReport: ...

    async def stop(self) -> None: ...


class LocalProcess:
    def __init__(
        self,
        args: Config,
        hardware: Hardware,
        log: Path,
        keys: Keys,
        *,
        host: str = "127.0.0.1",
        flags: dict[str, Any] | None = None,
    ) -> None:
        self._args = args
        self._hardware = hardware
        self._log = log
        self._keys = {"HARNESS_ADMIN_API_KEY": keys.admin, "HARNESS_API_KEY": keys.api}
        self._host = host
        self._flags = flags or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._scratch = ""

    async def start(self) -> str:
        await self.stop()
        args = self._args
        device = self._hardware.device
        python = await in_thread(find_python, args.engine.python, device)
        model, revision = name_and_revision(args.model)
        flags: dict[str, Any] = {
            "model_path": model,
            "revision": revision or False,
            "host": self._host,
            "device": device,
            "dtype": self._hardware.dtype,
            "enable_metrics": True,  # Only then does a reply say how long it was queued.
            "enable_fp32_lm_head": args.float32_logits,
            "weight_version": "0",
            "log_level_http": "warning",
            **(CPU_FLAGS if device == "cpu" else {}),
            **(_VISION_FLAGS if family_of(args.model, args.vision) else {}),
            **self._flags,
            **args.engine.args,
            **rope_flags(args),
        }
        with socket.create_server((flags["host"], 0)) as probe:
            flags.setdefault("port", probe.getsockname()[1])
        self._scratch = tempfile.mkdtemp(prefix="harness-sglang-")
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [str(python), "-P", str(Path(__file__).with_name("boot.py")), *command_line(flags)],
                env=self._environment(python, device, flags["host"]),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return f"http://{flags['host']}:{flags['port']}"

    def _environment(self, python: Path, device: str, host: str) -> dict[str, str]:
        # Without bytecode files, each start compiles all of SGLang.
        env = {k: v for k, v in os.environ.items() if k not in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH")}
        env |= self._keys | {
            "PATH": f"{python.parent}{os.pathsep}{env.get('PATH', '')}",
            "HARNESS_SCRATCH": self._scratch,
            "PROMETHEUS_MULTIPROC_DIR": self._scratch,
            "SGLANG_HOST_IP": host,  # Or it looks for a route to a public host.
            "no_proxy": f"{host},{env.get('no_proxy', '')}",
            # The default rendezvous listens on every interface, whatever --host says.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._scratch}/store",
        }
        if host == "127.0.0.1":
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if self._flags.get("enable_memory_saver"):
            env["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"
        if device == "cpu":
            env |= CPU_VARIABLES
            # Threads that spin while they wait make it 30 times slower once an environment computes on its cores.
            env.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        return env

    async def cuda_report(self) -> CudaReport:
        python = await in_thread(find_python, self._args.engine.python, self._hardware.device)
        return await in_thread(cuda_report_of, python)

    async def failure(self) -> str | None:
        if self._process and self._process.poll() is None:
            return None
        lines = self._log.read_text(errors="replace").strip().splitlines()[-60:]
        last = next((line for line in reversed(lines) if "error" in line.lower()), "")
        return f"it ended with status {self._process and self._process.returncode}: {last[:300]} (see {self._log})"

    async def stop(self) -> None:
        process = self._process
        self._process = None
        if process and process.stdin:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdin.close()
            await asyncio.to_thread(process.wait, 60)
            shutil.rmtree(self._scratch, ignore_errors=True)


def gpus_per_server(flags: dict[str, Any]) -> int:
    """Expert parallelism and data-parallel attention divide the tensor-parallel GPUs, so they add none."""
    kinds = {"tp": "tensor", "pp": "pipeline", "dp": "data"}
    return math.prod(
        int(flags.get(f"{short}_size", flags.get(f"{long}_parallel_size", 1))) for short, long in kinds.items()
    )


def command_line(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not False:
            values = value if isinstance(value, list) else [value]
            words += [flag, *(each if isinstance(each, str) else json.dumps(each) for each in values)]
    return words
