"""Plays the phases of a Harbor task as Harbor does, where Verifiers differs: in users, scripts and reward files."""

import asyncio
import functools
import json
import math
import os
import shlex
import stat
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.tasksets.harbor import HarborTask
from verifiers.v1.tasksets.harbor import taskset as stock

from harness.adapter.harbor.settings import Healthcheck, read_settings
from harness.runtime.aio import in_thread

_COMMANDS_AT_ONCE = 100
_LOGS = "/logs/agent /logs/artifacts /logs/verifier"
_OUTPUT = "/logs/verifier/test-stdout.txt"
_REWARD_TEXT = "/logs/verifier/reward.txt"


def as_root(runtime: vf.Runtime) -> vf.Runtime:
    return runtime.with_user("root") if runtime.supports_user else runtime


async def _must(runtime: vf.Runtime, commands: list[str], doing: str) -> None:
    for first in range(0, len(commands), _COMMANDS_AT_ONCE):
        script = "\n".join(commands[first : first + _COMMANDS_AT_ONCE])
        if (result := await as_root(runtime).run(["sh", "-ec", script], {})).exit_code:
            raise vf.TaskError(f"{doing} failed (exit {result.exit_code}): {(result.stderr or result.stdout)[-500:]}")


async def _upload(runtime: vf.Runtime, folder: Path, target: str, then: str = ":") -> None:
    """The files become root's, and the image needs no tar, as with `docker cp`."""
    before, after = [f"mkdir -p {target}"], []
    files: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        place = shlex.quote(name := f"{target}/{path.relative_to(folder)}")
        if path.is_symlink():
            before.append(f"rm -rf {place}; ln -s -- {shlex.quote(os.readlink(path))} {place}")
            continue
        before.append(f"mkdir -p {place}" if path.is_dir() else f"rm -rf {place}")
        after.append(f"chmod {stat.S_IMODE(path.stat().st_mode):o} {place}")
        files |= {name: path} if path.is_file() else {}
    await _must(runtime, before, f"copying {folder.name}/")
    for name, path in files.items():
        await as_root(runtime).write(name, await in_thread(path.read_bytes))
    await _must(runtime, [*after, then], f"copying {folder.name}/")


async def setup(task: HarborTask, runtime: vf.Runtime) -> None:
    data = task.data
    settings = read_settings(data.task_dir)
    if wait_until_healthy := getattr(runtime.with_user(None), "wait_until_healthy", None):  # Only a box has these two.
        await wait_until_healthy()
        if not data.verifier and not settings.verifier.reaches(settings.environment):
            runtime.keep_grading_offline()
    await _must(runtime, [f"mkdir -p {_LOGS}; chmod 777 {_LOGS}"], "making /logs")
    if data.upload_environment:
        await _upload(runtime, Path(data.task_dir, "environment"), ".")
    if data.healthcheck:
        await task.wait_for_health(runtime.with_user(None), data.healthcheck)


async def wait_for_health(_: HarborTask, runtime: vf.Runtime, healthcheck: dict[str, object]) -> None:
    check = Healthcheck.model_validate(healthcheck)
    now = asyncio.get_running_loop().time
    started_at = now() + check.start_period_sec
    failures = 0
    while True:
        is_starting = now() < started_at
        with suppress(TimeoutError):
            async with asyncio.timeout(check.timeout_sec):
                if not (await runtime.run(["bash", "-c", check.command], {})).exit_code:
                    return
        failures += not is_starting
        if not is_starting and failures >= check.retries:
            raise vf.TaskError(f"its healthcheck failed {failures} times in a row: {check.command}")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


async def solve(task: HarborTask, runtime: vf.Runtime) -> None:
    """Runs the reference solution, as the user that `runtime` has."""
    await _upload(runtime, Path(task.data.task_dir, "solution"), "/solution", "chmod +x /solution/solve.sh")
    variables = stock.resolve_env(read_settings(task.data.task_dir).solution.env)
    command = "(/solution/solve.sh) > /logs/agent/oracle.txt 2>&1"
    await runtime.run(["bash", "-c", command], {"DEBIAN_FRONTEND": "noninteractive"} | variables)


async def finalize(
    collect: Callable[..., Awaitable[None]], task: HarborTask, trace: vf.Trace, runtime: vf.Runtime
) -> None:
    """Runs the collect hooks, whose failures Harbor passes over. Only a separate verifier needs the artifacts."""
    users = {hook.command: hook.user for hook in read_settings(task.data.task_dir).verifier.collect}
    for hook in task.data.collect:
        if hook.service == "main":
            with suppress(TimeoutError):
                async with asyncio.timeout(hook.timeout_sec):
                    await runtime.with_user(users.get(hook.command)).run(["bash", "-c", hook.command], {})
    if task.data.verifier:
        await collect(task.with_data(collect=[]), trace, as_root(runtime))


async def stage_tests(task: HarborTask, runtime: vf.Runtime, wipe: bool = False) -> None:
    """Unlike Harbor, it removes a reward that the agent has written."""
    data = task.data
    ready = f"rm -rf {stock.REWARD_JSON} {_REWARD_TEXT} {_OUTPUT}; mkdir -p /logs/verifier; chmod 777 /logs/verifier"
    ready += "; chmod +x /tests/test.sh"
    if data.verifier and data.verifier_image:  # That image holds the tests.
        return await _must(runtime, [ready], "finding the tests")
    if wipe:
        await _must(runtime, ["rm -rf /tests"], "clearing /tests")
    await _upload(runtime, Path(data.task_dir, "tests"), "/tests", ready)


async def run_verifier(task: HarborTask, runtime: vf.Runtime, trace: vf.Trace) -> dict[str, float]:
    """The script runs as a file, so that its first line holds."""
    user = read_settings(task.data.task_dir).verifier.user
    command = f"(/tests/test.sh) > {_OUTPUT} 2>&1; code=$?; cat {_OUTPUT}; exit $code"
    result = await runtime.with_user(user).run(["bash", "-c", command], stock.resolve_env(task.data.verifier_env))
    try:
        scores = await _read_scores(as_root(runtime))
    except (vf.SandboxError, OSError, ValueError) as error:
        said = f"exit {result.exit_code}: {result.stdout.strip()[-500:]}"
        raise vf.TaskError(f"tests/test.sh left no valid reward.json or reward.txt ({said})") from error
    key = task.config.reward_key
    if key not in scores:
        raise vf.TaskError(f"reward.json has {sorted(scores)} and no {key!r}: set taskset.task.reward_key")
    trace.record_metrics({name: value for name, value in scores.items() if name != key})
    return {key: scores[key]}


async def _read_scores(runtime: vf.Runtime) -> dict[str, float]:
    read = functools.partial(runtime.read, max_bytes=stock.MAX_REWARD_BYTES)
    if (await runtime.run(["sh", "-c", f"test -e {stock.REWARD_JSON}"], {})).exit_code:
        scores = {"reward": float(await read(_REWARD_TEXT))}
    else:
        scores = json.loads(await read(stock.REWARD_JSON))
    values = scores.values() if isinstance(scores, dict) else [None]
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        raise ValueError(f"{scores!r:.200} is no table of finite numbers")
    return {name: float(value) for name, value in scores.items()}
