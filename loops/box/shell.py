"""The model's shell. Each command is a new bash that takes up the directory and variables of the last.

So `exit`, a syntax error or a kill loses nothing, and the environment's own commands never see that state.
"""

import asyncio
import uuid

import verifiers.v1 as vf
from verifiers.v1.runtimes import SubprocessRuntime

from harness.config.schema import SandboxConfig
from loops.box.output import FLOOD_BYTES, Clipped
from loops.box.runtime import BubblewrapRuntime

_WRAPPER = r"""
__state=$1
if (( $# > 1 )); then __command=$2; else IFS= read -r -d '' __command; exec </dev/null; fi
set --
[[ -f $__state ]] && . "$__state" 2>/dev/null
trap '{
    __status=$?; set +eux; shopt -s extglob
    __own="__*|_|BASH*|COMP_*|EPOCH*|RANDOM|SRANDOM|SECONDS|LINENO|FUNCNAME|GROUPS|DIRSTACK|HISTCMD"
    compgen -v -X "@($__own|PIPESTATUS|UID|EUID|PPID|SHELLOPTS|SHLVL|PWD)" >|"$__state"
    mapfile -t __names <"$__state"
    { printf "cd -- %q\n" "$PWD"; declare -p -- "${__names[@]}"; declare -f; } >|"$__state"
} 2>/dev/null; exit $__status' EXIT
"""
# On one line, so that bash counts the command's own lines from 1 in its messages.
_SCRIPT = 'eval "$0"; BASH_ARGV0=bash; eval "$__command"'


class Shell:
    def __init__(self, runtime: vf.Runtime, env: dict[str, str]) -> None:
        self._runtime, self._env = runtime, env
        # In a box, /dev/shm has its own space, so that a full disk does not lose the state.
        folder = runtime.workdir if isinstance(runtime, SubprocessRuntime) else "/dev/shm"
        self._state = f"{folder}/.shell-{uuid.uuid4().hex[:8]}"

    async def run(self, command: str) -> str:
        """What the model is told."""
        runtime, command = self._runtime, command.replace("\0", "")
        argv = ["bash", "-c", _SCRIPT, _WRAPPER, self._state]
        limits = runtime.config.options if isinstance(runtime, BubblewrapRuntime) else SandboxConfig()
        if isinstance(runtime, BubblewrapRuntime):
            ended = await runtime.execute(
                argv,
                self._env,
                stdin=command.encode(errors="replace"),
                limit=limits.max_output_bytes,
                seconds=limits.command_timeout_s,
                merge=True,
            )
            code, output, killed_for = ended.code, ended.stdout, ended.killed_for
        else:
            code, output, killed_for = await self._run_elsewhere([*argv, command], limits)
        notes = {
            "time": f"[killed: timed out after {limits.command_timeout_s:g} s]",
            "memory": f"[killed: out of memory, the limit is {limits.memory_mb} MB]",
            "processes": f"[killed: too many processes, the limit is {limits.max_processes}]",
        }
        lines = [output.text().rstrip("\n"), notes.get(killed_for) or (f"[exit code {code}]" if code else "")]
        if output.total > FLOOD_BYTES:
            lines.append("[stopped: too much output]")
        return "\n".join(filter(None, lines)) or "[no output]"

    async def _run_elsewhere(self, argv: list[str], limits: SandboxConfig) -> tuple[int, Clipped, str]:
        output = Clipped(limits.max_output_bytes)
        try:
            async with asyncio.timeout(limits.command_timeout_s):
                result = await self._runtime.run(argv, self._env)
        except TimeoutError:
            return 0, output, "time"
        output.add((result.stdout + result.stderr).encode(errors="replace"))
        return result.exit_code, output, ""
