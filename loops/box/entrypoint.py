"""Runs an image's ENTRYPOINT and HEALTHCHECK as Docker Compose does under Harbor."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import verifiers.v1 as vf

from loops.box.box import Reply
from loops.box.opening import OpenBox
from loops.box.output import Pipe
from loops.images.image import ImageSettings

COMMAND = ["sh", "-c", "sleep infinity"]
"""Harbor gives this in place of the image's CMD."""
POLL_S = 0.1
QUIET_S = 1.0
"""Docker and Harbor take about this long before a first command, and tasks rely on it."""
PATIENCE_S = 5.0
"""After this, a `sleep` is no longer taken for start-up work, nor is anything once the command has been reached."""
LONGEST_S = 60.0


class Entrypoint:
    """This is the first program of a box, which may start the services that its task needs."""

    _ended: asyncio.Future[Reply]

    def __init__(self, opened: OpenBox, settings: ImageSettings) -> None:
        self._opened = opened
        self._settings = settings
        self._output: Pipe | None = None

    async def start(self, env: Mapping[str, str]) -> None:
        """Returns once the box is quiet. Without that wait, a score would depend on how soon the model answers."""
        if not (entrypoint := self._settings.entrypoint):
            return
        self._output = Pipe(2000, is_endless=True)
        fields = self._opened.spawn_fields([*entrypoint, *COMMAND], env, workdir=self._settings.working_dir or "/")
        _, self._ended = await self._opened.start(fields, self._output, self._output)
        now = asyncio.get_running_loop().time
        began = worked_at = now()
        while now() - worked_at < QUIET_S and now() - began < LONGEST_S:
            await asyncio.sleep(POLL_S)
            activity = await (await self._opened.box.request("activity"))[1]
            sleeps = set(activity.text.split())
            is_patient = now() - began < PATIENCE_S
            if "infinity" in sleeps and not is_patient:
                return
            if activity.number or (is_patient and sleeps - {"infinity"}):
                worked_at = now()

    def close(self) -> None:
        if self._output:
            self._output.close()

    async def wait_until_healthy(self, run: Callable[[list[str]], Awaitable[vf.ProgramResult]]) -> None:
        """Raises where Docker Compose would not call the container up."""
        if self._output and self._ended.done() and (code := self._ended.result().number):
            raise vf.SandboxError(f"the image's ENTRYPOINT ended with {code}: {self._output.take().text().strip()}")
        check = self._settings.healthcheck
        if not check or check.test[:1] in ([], ["NONE"]):
            return
        kind, *words = check.test
        argv = [*(self._settings.shell or ["/bin/sh", "-c"]), *words] if kind == "CMD-SHELL" else words
        now = asyncio.get_running_loop().time
        deadline = now() + check.start_period / 1e9 + (check.retries or 3) * (check.interval / 1e9 or 30)
        said = "it never ended"
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(check.timeout / 1e9 or 30):
                    if not (result := await run(argv)).exit_code:
                        return
                said = (result.stdout + result.stderr).strip()[-500:]
            if now() > deadline:
                raise vf.SandboxError(f"the image's HEALTHCHECK fails: {said}")
            await asyncio.sleep(5 * POLL_S)
