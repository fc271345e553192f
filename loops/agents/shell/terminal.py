"""The model's shell in a box: one interactive bash for the whole rollout, or the image's `sh` if it has no bash.

Over an image it first reads ~/.bashrc, as under `docker exec -it`. After each command it saves its directory and
variables, which a new shell takes up if this one ends.
"""

import asyncio
import contextlib
import itertools
import os
import re
import shlex
import signal
import time
import uuid
from typing import NamedTuple

import verifiers.v1 as vf

from loops.agents.shell.process import ShellProcess
from loops.box.output import Clipped, Pipe
from loops.box.runtime import BubblewrapRuntime, Ended

INTERRUPT_SIGNAL = 62
"""A real-time signal that nothing else uses. bash goes on with a list of commands if it only gets SIGINT itself."""
INTERRUPT_ATTEMPTS = 5
INTERRUPT_WAIT_S = 0.4


class _Kind(NamedTuple):
    argv: list[str]
    output: int
    """The shell's own descriptor for it, which scripts are unlikely to use. `sh` has none above 9."""
    reports: int
    start: str


_START = r"""
exec {output}>&1 {reports}>&2 >/dev/null 2>&1
__report() {{
    set -- "$1" $?
    eval "${{__interrupt_trap-}}"; __interrupt_trap=
    __save
    read -r __newest </proc/loadavg
    command printf '\n%s %s %s.\n' "$1" "$2" "${{__newest##* }}" >&{reports}
    return $2
}}
"""
_BASH = _Kind(
    argv=["bash", "--norc", "--noprofile", "--noediting", "+H", "+o", "history", "-i"],
    output=28,
    reports=29,
    start=r"""
__save() {{ {{ builtin printf 'builtin cd -- %q\n' "$PWD"; declare -p; declare -f; alias -p; }} >|{state}; }} 2>&-
[[ -f {state} ]] && shopt -s extglob && . {state}
set -m; shopt -u extglob
trap '__interrupt_trap+=$(trap -p INT); trap - INT; kill -INT $$' {interrupt}
trap '{{ __save; }} 2>&-' EXIT; alias exec='exec $(__save)'
""",
)
_SH = _Kind(
    argv=["sh"],
    output=8,
    reports=9,
    start=r"""
__save() {{ {{ export -p; echo 'cd -- "$PWD"'; }} >|{state}; }}
export PWD; [ -f {state} ] && command . {state}
trap __save EXIT
""",
)
# With job control and no terminal, bash says this whenever a signal ends a command.
_NO_TERMINAL = re.compile(rb"bash: \[\d+: \d+ \(\d+\)\] tcsetattr: .*\n")
_FAREWELL = re.compile(rb"exit\n\Z")


class Terminal:
    """The terminal runs the model's commands in turn, and keeps their output."""

    def __init__(self, runtime: BubblewrapRuntime, env: dict[str, str], limit: int) -> None:
        """`limit` is on the bytes of output that are kept for each command."""
        self._runtime = runtime
        self._env = env
        self._kind = _BASH
        self._must_read_bashrc = runtime.has_image
        self._shell: ShellProcess | None = None
        self._numbers = itertools.count(1)
        # /dev/shm has its own space, so that a full disk does not lose the state.
        self._state = f"/dev/shm/.shell-{uuid.uuid4().hex[:8]}"
        # One for all its shells, as jobs may outlive theirs.
        self._output = Pipe(limit, on_flood=lambda: self._shell.stop_waiting() if self._shell else None)
        runtime.on_teardown(self._close)

    async def run(self, command: str, seconds: float) -> Ended:
        """Both outputs are in `stdout`, after whatever background jobs have written since the last command."""
        if self._must_read_bashrc:  # As a command of its own, it may hang or end the shell like any other.
            self._must_read_bashrc = False
            await self.run('[ -n "${BASH-}" ] && [ -f ~/.bashrc ] && . ~/.bashrc; :', seconds)
        box = self._runtime.box
        limits_met = box.limits_met()
        shell = await self._living_shell()
        killed_for = await self._stop_a_flood(shell)
        number = next(self._numbers)
        since = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")), shell.newest_pid
        kind = self._kind
        redirections = f"</dev/null >&{kind.output} 2>&1 {kind.output}>&- {kind.reports}>&-"
        shell.type(f"command eval {shlex.quote(command)} {redirections}{_ask_for_report(number)}")
        try:
            code = await shell.exit_code(number, seconds)
        except asyncio.CancelledError:
            with contextlib.suppress(vf.SandboxError):  # The command must not go on while its box is graded.
                await box.tell("interrupt", *map(str, (signal.SIGKILL.value, *since)), request=shell.request)
            self._forget_shell()
            raise
        if code is None:
            killed_for = "output" if self._output.is_flooded else "time"
        said = self._output.take()
        if code is None:
            await self._interrupt(shell, number, since)
            self._output.take()  # The shell's words about it.
        elif code < 0:
            raise vf.SandboxError(f"cannot start a shell in the box: {shell.ended.result().text}")
        elif kind is _BASH and shell.was_not_found:
            self._kind = _SH
            return await self.run(command, seconds)
        said.remove(_NO_TERMINAL)
        if has_ended := shell.ended.done():
            said.remove(_FAREWELL, only_at_the_end=True)
        return Ended(code or 0, said, Clipped(0), killed_for or box.limit_met_since(limits_met), has_ended)

    async def _living_shell(self) -> ShellProcess:
        if self._shell and not self._shell.ended.done():
            return self._shell
        self._forget_shell()
        kind = self._kind
        # Without SHELL, bash asks the system's user database for one.
        fields = self._runtime.spawn_fields(kind.argv, {"SHELL": f"/bin/{kind.argv[0]}"} | self._env)
        shell = self._shell = ShellProcess()
        await shell.start(self._runtime.box, fields, self._output.write_end)
        script = _START + kind.start
        shell.type(script.format(**kind._asdict(), state=self._state, interrupt=INTERRUPT_SIGNAL))
        return shell

    async def _stop_a_flood(self, shell: ShellProcess) -> str:
        """One that background jobs have made since the last command. The next would be blamed for it."""
        if not self._output.is_flooded:
            return ""
        await self._runtime.box.tell("interrupt", "0", "0", "0", request=shell.request)
        await self._runtime.alive()  # Answered once they are killed.
        self._output.take()
        return "background output"

    async def _interrupt(self, shell: ShellProcess, number: int, since: tuple[int, int]) -> None:
        """Acts as Ctrl-C, which the command cannot ignore. Earlier jobs go on, even if the shell must end."""
        for sent in (*[INTERRUPT_SIGNAL] * INTERRUPT_ATTEMPTS, signal.SIGKILL.value):
            await self._runtime.box.tell("interrupt", *map(str, (sent, *since)), request=shell.request)
            if await shell.exit_code(number, INTERRUPT_WAIT_S) is not None:
                return
            shell.type(_ask_for_report(number))  # The signal may have come while it read the first request.
        self._forget_shell()

    def _forget_shell(self) -> None:
        if self._shell:
            self._shell.close()
        self._shell = None

    def _close(self) -> None:
        self._forget_shell()
        self._output.close()
        os.close(self._output.write_end)


def _ask_for_report(number: int) -> str:
    """On its own line, it is made even if the command's line is abandoned. `&&` keeps it from `set -e`."""
    return f"\n__report {number} && :\n"
