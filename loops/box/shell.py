"""The model's shell. Each command is a new bash that takes up the directory and variables of the last.

So `exit`, a syntax error or a kill loses nothing, and the environment's own commands never see that state.
"""

import uuid

import verifiers.v1 as vf
from verifiers.v1.runtimes import SubprocessRuntime

from harness.aio import patient_timeout
from harness.config.schema import SandboxConfig
from loops.box.output import FLOOD_BYTES, Clipped
from loops.box.runtime import BubblewrapRuntime, Ended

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
    def __init__(self, runtime: vf.Runtime, env: dict[str, str], limits: SandboxConfig) -> None:
        self._runtime = runtime
        self._env = env
        self._limits = limits
        # In a box, /dev/shm has its own space, so that a full disk does not lose the state.
        folder = runtime.workdir if isinstance(runtime, SubprocessRuntime) else "/dev/shm"
        self._state = f"{folder}/.shell-{uuid.uuid4().hex[:8]}"

    async def run(self, command: str) -> str:
        """What the model is told."""
        limits = self._limits
        ended = await self._execute(command.replace("\0", ""))
        why_killed = {
            "time": f"[killed: timed out after {limits.command_timeout_s:g} s]",
            "memory": f"[killed: out of memory, the limit is {limits.memory_mb} MB]",
            "processes": f"[killed: too many processes, the limit is {limits.max_processes}]",
        }
        lines = [ended.stdout.text().rstrip("\n")]
        if ended.killed_for in why_killed:
            lines.append(why_killed[ended.killed_for])
        elif ended.code:
            lines.append(f"[exit code {ended.code}]")
        if ended.stdout.total > FLOOD_BYTES:
            lines.append("[stopped: too much output]")
        return "\n".join(filter(None, lines)) or "[no output]"

    async def _execute(self, command: str) -> Ended:
        """Both outputs are in `stdout`."""
        limits = self._limits
        argv = ["bash", "-c", _SCRIPT, _WRAPPER, self._state]
        if isinstance(self._runtime, BubblewrapRuntime):
            return await self._runtime.execute(
                argv,
                self._env,
                stdin=command.encode(errors="replace"),
                limit=limits.max_output_bytes,
                seconds=limits.command_timeout_s,
                merge=True,
            )
        output = Clipped(limits.max_output_bytes)
        try:
            async with patient_timeout(limits.command_timeout_s):
                result = await self._runtime.run([*argv, command], self._env)
        except TimeoutError:
            return Ended(0, output, output, killed_for="time")
        output.add((result.stdout + result.stderr).encode(errors="replace"))
        return Ended(result.exit_code, output, output, killed_for="")
