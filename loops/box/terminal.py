"""The model's shell in a box: one interactive bash for the whole rollout, or the image's `sh` if it has no bash.

It reads commands from a pipe, and reports on another when each has ended. After each it saves its directory and
variables, which a new shell takes up if this one ends.
"""

import asyncio
import itertools
import os
import re
import shlex
import uuid
from contextlib import ExitStack, suppress

import verifiers.v1 as vf

from harness.aio import patient_timeout
from loops.box.box import Reply
from loops.box.output import Clipped, Pipe
from loops.box.runtime import BubblewrapRuntime, Ended

INTERRUPT_SIGNAL = 62
"""A real-time signal that nothing else uses. bash goes on with a list of commands if it only gets SIGINT itself."""
INTERRUPT_ATTEMPTS = 5
INTERRUPT_WAIT_S = 0.4

_SHELLS = {
    "bash": (["bash", "--norc", "--noprofile", "--noediting", "+H", "+o", "history", "-i"], 61, 62),
    "sh": (["sh"], 8, 9),
}
"""With the descriptors that hold the output and the reports."""
_START = r"""
exec {output}>&1 {reports}>&2 >/dev/null 2>&1
__report() {{
    set -- "$1" $?
    __save
    __children=
    read -r __children </proc/$$/task/$$/children
    command printf '\n%s %s %s.\n' "$1" "$2" "$__children" >&{reports}
    return $2
}}
"""
_START_BASH = r"""
__save() {{ {{ builtin printf 'builtin cd -- %q\n' "$PWD"; declare -p; declare -f; alias -p; }} >|{state}; }} 2>&-
[[ -f {state} ]] && . {state}
set -m; trap 'kill -INT $$' {interrupt}; trap '{{ __save; }} 2>&-' EXIT; alias exec='exec $(__save)'
"""
_START_SH = r"""
__save() {{ {{ export -p; echo 'cd -- "$PWD"'; }} >|{state}; }}
export PWD; [ -f {state} ] && command . {state}
trap __save EXIT
"""
_REPORT = re.compile(rb"\n(\d{1,9}) (\d{1,3}) ([\d ]*)\.\n")
# With job control and no terminal, bash says this whenever a signal ends a command.
_NOISE = re.compile(rb"bash: \[\d+: \d+ \(255\)\] tcsetattr: .*\n|^exit\n\Z", re.M)


class _ShellProcess:
    request: int
    ended: asyncio.Future[Reply]

    def __init__(self, runtime: BubblewrapRuntime, limit: int) -> None:
        self.output = Pipe(limit, on_flood=self._wake)
        self.children: list[str] = []
        """After the last command."""
        self._runtime = runtime
        self._loop = asyncio.get_running_loop()
        self._their_input, self._input = os.pipe()
        self._reports, self._their_reports = os.pipe()
        for fd in (self._input, self._reports):
            os.set_blocking(fd, False)
        self._unsent = b""
        self._unread = b""
        self._codes: dict[int, int] = {}
        self._news = asyncio.Event()
        self._is_open = True
        self._loop.add_reader(self._reports, self._read_reports)
        runtime.on_teardown(self.close)

    async def start(self, argv: list[str], env: dict[str, str]) -> None:
        with ExitStack() as theirs:
            streams = [self._their_input, self.output.write_end, self._their_reports]
            for fd in streams:
                theirs.callback(os.close, fd)
            fields = self._runtime.spawn_fields(argv, env)
            self.request, self.ended = await self._runtime.box.request(*fields, fds=streams)
        self.ended.add_done_callback(self._wake)

    def _wake(self, *_: object) -> None:
        self._news.set()

    def type(self, text: str = "") -> None:
        """What does not fit in the pipe follows when it does."""
        was_waiting = bool(self._unsent)
        self._unsent += text.encode(errors="replace")
        try:
            self._unsent = self._unsent[os.write(self._input, self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:  # It has ended.
            self._unsent = b""
        if self._unsent:
            self._loop.add_writer(self._input, self.type)
        elif was_waiting:
            self._loop.remove_writer(self._input)

    def _read_reports(self) -> None:
        if not (data := os.read(self._reports, 2**16)):
            self._loop.remove_reader(self._reports)
        self._unread = self._unread[-(2**16) :] + data
        if reports := list(_REPORT.finditer(self._unread)):
            number, code, children = reports[-1].groups()
            self._unread = self._unread[reports[-1].end() :]
            self._codes = {int(number): int(code)}
            self.children = children.decode().split()
            self._wake()

    @property
    def lacks_its_program(self) -> bool:
        """It must have ended."""
        with suppress(BlockingIOError):
            self._read_reports()
        return self._unread == b"bash: command not found\n"

    async def exit_code(self, number: int, seconds: float, *, heeds_floods: bool = False) -> int | None:
        """Of the command with that number, or of the shell if it ends first. None if it is still running."""
        with suppress(TimeoutError):
            async with patient_timeout(seconds):
                while number not in self._codes and not self.ended.done():
                    if heeds_floods and self.output.is_flooded:
                        return None
                    self._news.clear()
                    await self._news.wait()
                return self._codes[number] if number in self._codes else self.ended.result().number
        return None

    def retire(self) -> None:
        """Its output stays open, for the jobs that outlive it."""
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._reports)
            self._loop.remove_writer(self._input)
            os.close(self._reports)
            os.close(self._input)

    def close(self) -> None:
        self.retire()
        self.output.close()


class Terminal:
    def __init__(self, runtime: BubblewrapRuntime, env: dict[str, str], limit: int) -> None:
        """`limit` is on the bytes of output that are kept for each command."""
        self._runtime = runtime
        self._env = env
        self._limit = limit
        self._kind = "bash"
        self._shell: _ShellProcess | None = None
        self._numbers = itertools.count(1)
        # /dev/shm has its own space, so that a full disk does not lose the state.
        self._state = f"/dev/shm/.shell-{uuid.uuid4().hex[:8]}"

    async def run(self, command: str, seconds: float) -> Ended:
        """Both outputs are in `stdout`, after whatever background jobs have written since the last command."""
        limits_met = self._runtime.box.limits_met()
        shell = await self._living_shell()
        _, output, reports = _SHELLS[self._kind]
        number = next(self._numbers)
        # On its own line, the report is made even if the command's line is abandoned.
        report = f"\n__report {number} && :\n"
        redirections = f"</dev/null >&{output} 2>&1 {output}>&- {reports}>&-"
        shell.type(f"command eval {shlex.quote(command)} {redirections}{report}")
        killed_for = ""
        try:
            code = await shell.exit_code(number, seconds, heeds_floods=True)
        except asyncio.CancelledError:
            self._runtime.box.kill(shell.request)
            self._shell = None
            raise
        if code is None:
            killed_for = "output" if shell.output.is_flooded else "time"
            said = shell.output.take()
            await self._interrupt(shell, number, report)
            shell.output.take()  # The shell's words about it.
        else:
            said = shell.output.take()
        if code is not None and code < 0:
            raise vf.SandboxError(f"cannot start a shell in the box: {shell.ended.result().text}")
        if code == 127 and self._kind == "bash" and shell.ended.done() and shell.lacks_its_program:
            self._kind = "sh"
            return await self.run(command, seconds)
        said.remove(_NOISE)
        return Ended(code or 0, said, Clipped(0), killed_for or self._runtime.box.limit_met_since(limits_met))

    async def _living_shell(self) -> _ShellProcess:
        if self._shell and not self._shell.ended.done():
            return self._shell
        if self._shell:
            self._shell.retire()
        argv, output, reports = _SHELLS[self._kind]
        shell = self._shell = _ShellProcess(self._runtime, self._limit)
        # Without SHELL, bash asks the system's user database for one.
        await shell.start(argv, {"SHELL": f"/bin/{self._kind}"} | self._env)
        script = _START + (_START_BASH if self._kind == "bash" else _START_SH)
        shell.type(script.format(output=output, reports=reports, state=self._state, interrupt=INTERRUPT_SIGNAL))
        return shell

    async def _interrupt(self, shell: _ShellProcess, number: int, report: str) -> None:
        """As Ctrl-C, but the command's processes cannot ignore it. Earlier jobs go on, even if the shell must end."""
        box = self._runtime.box
        for signal in (*[INTERRUPT_SIGNAL] * INTERRUPT_ATTEMPTS, 9):
            await box.tell("interrupt", str(signal), *shell.children, request=shell.request)
            if await shell.exit_code(number, INTERRUPT_WAIT_S) is not None:
                return
            shell.type(report)  # The signal may have come while it read the first.
        self._shell = None
