"""Whether tasks' reference answers would pass their own grader. If not, no reply may, and a run would score only 0."""

import asyncio
from array import array
from collections.abc import Sequence
from contextlib import aclosing

import verifiers.v1 as vf

from harness.adapter.agent_run import InProcessAgent
from harness.adapter.runner import EpisodeRunner
from harness.adapter.solutions import Rehearsal, has_solution
from harness.config.schema import Config, EnvConfig
from harness.engines.protocol import Engine, Generation, Sampling
from harness.models.chat_format import ChatFormat
from harness.rollout.passk import is_scored

TASKS_PER_ENV = 64
_FORMS = ("{}", "\\boxed{{{}}}", "<answer>{}</answer>", "#### {}", "Answer: {}")


class _Parrot(Engine):
    """Says one thing, in every turn."""

    context_length = 2**20

    def __init__(self, args: Config, chat: ChatFormat, text: str) -> None:
        super().__init__(args)
        self._chat = chat
        self._text = text

    async def _generate(self, tokens: array, sampling: Sampling, affinity: int | None) -> Generation:
        chat = self._chat
        text = chat.tags.close + self._text if chat.tags.left_open(tokens.tolist()) else self._text
        reply = [*chat.tokenizer.encode(text, add_special_tokens=False), chat.stop_ids[0]]
        return Generation(reply, [0.0] * len(reply), [0] * len(reply), "stop")


def answer_of(task: vf.Task) -> str | None:
    answer = getattr(task.data, "answer", None)
    return str(answer) if isinstance(answer, str | int | float) else None


async def try_answers(
    args: Config, env: EnvConfig, runner: EpisodeRunner, tasks: Sequence[vf.Task]
) -> list[tuple[vf.Task, bool]]:
    """Tasks from all over the taskset, and whether each passes. Those that cannot be tried are left out."""
    if not tasks or env.loop != "localhost":  # In a box it is slow, and the job of --solutions.
        return []
    tasks = tasks[:: -(-len(tasks) // TASKS_PER_ENV)]
    if has_solution(tasks[0]):
        async with aclosing(Rehearsal(args, env)) as rehearsal:
            verdicts = await asyncio.gather(*map(rehearsal.validate, tasks))
    else:
        verdicts = await asyncio.gather(*(_passes_when_said(args, runner, task) for task in tasks))
    return [(task, verdict) for task, verdict in zip(tasks, verdicts, strict=True) if verdict is not None]


async def _passes_when_said(args: Config, runner: EpisodeRunner, task: vf.Task) -> bool | None:
    """Not tried with tools, where a reward may rightly ask for more, nor where others' models or programs would run."""
    seat, *others = runner.seats.values()
    is_plain = isinstance(seat.agent, InProcessAgent) and not (others or runner.has_toolsets or task.config.judges)
    if not (is_plain and runner.chat) or (answer := answer_of(task)) is None:
        return None
    for form in _FORMS:
        engine = _Parrot(args, runner.chat, form.format(answer))
        [sample, *_] = await runner.run_group(
            task, numbers=range(1), mode="eval", engine=engine, seed=0, admission=asyncio.Semaphore()
        )
        if not is_scored(sample):
            return None
        if (sample.reward or 0) >= args.pass_threshold:
            return True
    return False
