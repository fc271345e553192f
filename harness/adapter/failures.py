"""This is the one place that decides whose failure it was, for both loops and every agent.

Ours fails the episode. The model's is scored, as dropping a rollout would spare it the push that a wrong answer gets.
What an episode cannot tell alone, `harness.rollout.scoring.settle_group` concludes from its group.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping

import openai
import verifiers.v1 as vf
from verifiers.v1.env import RunSlot

from harness.adapter.agent_run import AgentRun, InProcessAgent
from harness.adapter.bad_replies import could_not_read_a_reply, follows_a_bad_reply, is_bad, latest_answered
from harness.adapter.box_use import BoxUse, noting
from harness.adapter.client import EngineClient
from harness.adapter.overtime import DEADLINE, Overtime, is_most_of
from harness.adapter.rejections import (
    AGENT_CRASH,
    CONTEXT_FULL,
    MAX_IMAGES,
    REFUSED,
    Fault,
    tells_of_an_overflow,
)
from harness.adapter.replies import prompt_urls
from harness.config.schema import EnvConfig
from harness.errors import ModelMistake, UsageError, causes_of
from harness.rollout.scoring import UNGRADABLE
from harness.runtime.error_text import describe
from harness.runtime.outages import is_outage
from harness.runtime.scope import DeadlineExceeded, FatalExit

SANDBOX_LIMIT = "sandbox_limit"
GRADER_ERROR = "grader_error"
GRADER_TIMEOUTS = ("scoring_timeout", "finalize_timeout")
"""Stop conditions."""

_NEVER_ENDED = "a command of the grader did not end in time"
_IMAGES_LEFT_OUT = "the task's prompt has images, and the agent showed the model none: it must pass on whole messages"
_BEFORE_ANY_TURN = {CONTEXT_FULL: "prompt_too_long", MAX_IMAGES: "bad_image"}
"""A limit that the task's own prompt meets is not the model's doing."""
_CAUSES = {
    "SandboxError": "sandbox",
    "ToolsetError": "tool",
    "ProviderError": "endpoint",
    "HarnessError": "agent",
    "InterceptionError": "agent",
}


class Failures:
    """This judges the failures of one episode as they happen, and gives its verdict at the end.

    Whatever concerns one run is kept by the id of its trace.
    """

    def __init__(self, env: EnvConfig, runs: Mapping[str, AgentRun]) -> None:
        self.overtime = Overtime(runs)
        self.box_use = BoxUse()
        """The notes on all grading outside rewards."""
        self.ungraded: dict[str, Fault] = {}
        """The runs that left nothing to grade."""
        self.all_ungraded: Fault | None = None
        """Set where it is the grading of the whole episode that the model broke."""
        self.grader_lacks: str | None = None
        self.met_an_outage = False
        self._env = env
        self._runs = runs
        self._errors: dict[str, Exception] = {}
        self._episode_causes: list[BaseException] = []
        self._blocked: dict[str, Fault] = {}
        """The runs, such as a judge's, that could not be set up in the box that an earlier agent had left."""
        self._graded: dict[str, vf.Trace] = {}
        self._longest_hang_s = 0.0

    def excuses_crash(self, session: vf.HarnessSession, error: vf.HarnessError) -> bool:
        """If an agent's crash is the model's doing, this stops its run, to be graded as it stands."""
        trace = session.trace
        run = self._runs[trace.id]
        is_built_in = isinstance(session.harness, InProcessAgent) and session.harness.is_built_in
        if is_built_in or not run.is_policy:  # A built-in agent's crash is our fault.
            return False
        if getattr(session.runtime, "killed_its_agent", False):  # Only a loop's own runtime can tell.
            trace.stop(SANDBOX_LIMIT)
            return True
        if trace.num_turns and _died_of_an_overflow(trace, error):
            trace.info[AGENT_CRASH] = describe(error)
            trace.stop(CONTEXT_FULL)
            return True
        latest = latest_answered(trace.calls)
        if not latest or run.client.rejection:  # The agent was not looking at a reply.
            return False
        if any(call.finish_reason == "length" for call in latest):  # The run is truncated already.
            return True
        is_provoked = _is_mistake(error) or any(is_bad(trace, call) for call in latest)
        if not (is_provoked or could_not_read_a_reply(trace, error) or self._env.on_agent_crash == "score"):
            return False
        trace.info[AGENT_CRASH] = describe(error)
        trace.stop(AGENT_CRASH)
        return True

    def settle_rejection(self, trace: vf.Trace) -> None:
        """If an agent has stopped at a request that the model's turns made unservable, its run is graded as it is."""
        run = self._runs[trace.id]
        rejection = run.client.rejection
        if rejection is None or not trace.num_turns:
            return
        if rejection.cause in (CONTEXT_FULL, MAX_IMAGES):
            trace.stop(rejection.cause)
        elif run.is_policy and (rejection.cause == AGENT_CRASH or follows_a_bad_reply(trace)):
            trace.info[AGENT_CRASH] = rejection.message
            trace.stop(AGENT_CRASH)
        else:
            return
        run.client.rejection = None

    async def grade(self, trace: vf.Trace, reward: Callable[[], Awaitable[object]]) -> object:
        """Calls one reward, metric or judge, and notes what it meets in boxes."""
        if (earlier := self.ungraded.get(trace.id)) and earlier.message == _NEVER_ENDED:
            raise vf.TaskError(_NEVER_ENDED)  # Verifiers would wait as long again in another box.
        if self._graded.get(trace.id, trace) is not trace:  # It tries again, on a copy.
            self.ungraded.pop(trace.id, None)
        self._graded[trace.id] = trace
        is_policy = self._is_policy(trace)
        self.box_use.forget()
        use = BoxUse(is_reward=True)
        result = None
        try:
            with noting(use):
                result = await reward()
        except asyncio.CancelledError:
            if is_policy and use.never_ended:
                self.ungraded[trace.id] = Fault(UNGRADABLE, _NEVER_ENDED)
                self._longest_hang_s = max(self._longest_hang_s, use.took_s)
            raise
        except Exception as error:
            if is_policy and (fault := self._models_fault(error, use, is_grading=True)):
                self.ungraded[trace.id] = fault
            raise
        finally:
            self.grader_lacks = self.grader_lacks or use.lacked_for(result)
        return result

    def excuses_error(self, trace: vf.Trace, error: Exception) -> bool:
        """Says whether a run that Verifiers is about to fail had only left nothing to grade."""
        self.met_an_outage |= is_outage(error)
        self._errors[trace.id] = error
        is_finalizing = self._is_policy(trace) and trace.timing.finalize.start and not trace.timing.scoring.start
        if is_finalizing and (fault := self._models_fault(error, self.box_use, is_grading=True)):
            self.ungraded[trace.id] = fault
        if not trace.timing.agent.start and any(cause is self.box_use.error for cause in causes_of(error)):
            self._blocked[trace.id] = Fault(UNGRADABLE, describe(error))
        return trace.id in self.ungraded

    def note_episode_error(self, error: Exception) -> None:
        """Takes an error of the environment's `run` or `finalize`."""
        self.met_an_outage |= is_outage(error)
        self.all_ungraded = self._models_fault(error, self.box_use, is_grading=".finalize()" in str(error))
        self._episode_causes = list(causes_of(error))

    def _is_policy(self, trace: vf.Trace) -> bool:
        return trace.id in self._runs and self._runs[trace.id].is_policy

    def _models_fault(self, error: Exception, use: BoxUse, *, is_grading: bool) -> Fault | None:
        if _is_mistake(error):
            return Fault(GRADER_ERROR, describe(error))
        causes = list(causes_of(error))
        if is_outage(error) or any(isinstance(cause, openai.APIError | UsageError) for cause in causes):
            return None
        if use.explains(error):
            return Fault(UNGRADABLE, _NEVER_ENDED if use.never_ended else describe(error))
        box_failed = any(isinstance(cause, vf.SandboxError) for cause in causes)
        is_scored = is_grading and self._env.on_grader_error == "score" and not box_failed
        return Fault(GRADER_ERROR, describe(error)) if is_scored else None

    def verdict(self, env: vf.Env, slot: RunSlot, broken_off: Exception | None) -> Fault | None:
        """Returns what fails the episode, if anything does. `broken_off` is what ended it before Verifiers did."""
        if self.box_use.lack_was_fatal:
            self.grader_lacks = self.grader_lacks or self.box_use.lacks
        episode = slot.episode
        is_complete = bool(episode and env.complete(episode))
        if isinstance(broken_off, DeadlineExceeded):
            if self.box_use.never_ended:
                self.all_ungraded = Fault(UNGRADABLE, _NEVER_ENDED)
            # A slow set-up may have left a sound test too little time.
            has_hung = is_most_of(max(self._longest_hang_s, self.box_use.took_s), self.overtime.deadline_s)
            if not (has_hung and (self.all_ungraded or self.ungraded)):
                return Fault(DEADLINE, str(broken_off))
        elif is_complete:
            self.all_ungraded = None  # Of an attempt that Verifiers has retried.
        for trace in slot.traces if not is_complete else ():
            self.all_ungraded = self._blocked.get(trace.id, self.all_ungraded)
        is_excused = bool(self.all_ungraded) or any(trace.id in self.ungraded for trace in slot.traces)
        if broken_off and not is_excused:
            cause = _stage_reached(slot) if isinstance(broken_off, FatalExit) else "environment"
            return Fault(cause, describe(broken_off))
        for trace in slot.traces:
            if fault := self._our_fault(trace, must_succeed=trace.agent.trainable or not is_complete):
                return fault
        if is_complete or is_excused:
            return None
        error = episode.last_error if episode else None
        if error is None:
            return Fault("environment", "the episode is incomplete")
        if (episode and episode.is_timeout) or DeadlineExceeded.__name__ in error.message:
            return Fault(DEADLINE, error.message)
        stage = "grader" if ".finalize()" in error.message else "environment"
        return Fault(_CAUSES.get(error.type, stage), error.message)

    def was_played_soundly(self, trace: vf.Trace) -> bool:
        """Says whether neither its client nor a deadline has failed a run. Ask before it is graded."""
        return not (self._client_fault(trace) or self._deadline_fault(trace))

    def _client_fault(self, trace: vf.Trace) -> Fault | None:
        run = self._runs.get(trace.id)
        if run and isinstance(client := run.client, EngineClient):
            if client.fault:
                return client.fault
            if rejection := client.rejection:  # Even if the agent swallowed it, the model never got its turn.
                return Fault(_BEFORE_ANY_TURN.get(rejection.cause, REFUSED), rejection.message)
            branches = client.token_log.branches
            if branches and prompt_urls(trace.task.data) and not any(branch.pictures for branch in branches):
                return Fault("bad_image", _IMAGES_LEFT_OUT)
        elif run and run.is_policy and (rejection := run.client.rejection):
            return Fault(_BEFORE_ANY_TURN[rejection.cause], rejection.message)
        return None

    def _deadline_fault(self, trace: vf.Trace) -> Fault | None:
        run = self._runs.get(trace.id)
        match trace.stop_condition:
            case "agent_timeout" if run and run.is_policy and is_most_of(run.model_s, run.timer.unqueued_s):
                pass
            case "deadline" if self.overtime.is_given and not self.overtime.was_the_models_time:
                return Fault(DEADLINE, "the environment used up the time before the model had its turn")
            case _ if trace.is_timeout:
                return Fault(DEADLINE, str(trace.stop_condition))
        return None

    def _our_fault(self, trace: vf.Trace, *, must_succeed: bool) -> Fault | None:
        if fault := self._client_fault(trace):
            return fault
        if trace.stop_condition == "finalize_timeout" and self.box_use.never_ended and self._is_policy(trace):
            self.ungraded[trace.id] = Fault(UNGRADABLE, _NEVER_ENDED)
        if trace.id in self.ungraded:
            return None
        if trace.stop_condition in GRADER_TIMEOUTS:
            return Fault("grader_timeout", trace.stop_condition)
        if fault := self._deadline_fault(trace):
            return fault
        is_the_same_error = trace.id in self._blocked or self._errors.get(trace.id) in self._episode_causes
        is_excused = self.all_ungraded and is_the_same_error
        # `ok` decides, and not the list of errors: a retried success still has some.
        if must_succeed and not trace.ok and (error := trace.last_error) and not is_excused:
            stage = "grader" if trace.timing.finalize.start else "environment"
            return Fault(_CAUSES.get(error.type, stage), error.message)
        return None


class RegradeFailures(Failures):
    """This judges a stored episode as it is graded again. Its play was judged when it took place."""

    def __init__(self, env: EnvConfig, policy: Collection[str]) -> None:
        """`policy` has the ids of the traces that are samples."""
        super().__init__(env, {})
        self._policy = policy

    def _is_policy(self, trace: vf.Trace) -> bool:
        return trace.id in self._policy

    def _deadline_fault(self, trace: vf.Trace) -> None:
        return None


def _is_mistake(error: BaseException) -> bool:
    """Verifiers, and many an agent framework, raise errors of their own from the one that they caught."""
    return any(isinstance(cause, ModelMistake) for cause in causes_of(error))


def _died_of_an_overflow(trace: vf.Trace, error: BaseException) -> bool:
    """Its error says so, or it got no further than one reply, such as a summary that it could not use."""
    replies_since = 0
    for call in reversed(trace.calls):
        if call.error and tells_of_an_overflow(call.error.message):
            return replies_since <= 1 or any(map(tells_of_an_overflow, causes_of(error)))
        replies_since += call.node is not None
    return False


def _stage_reached(slot: RunSlot) -> str:
    """Names the cause of a fault that Verifiers did not see."""
    timing = slot.traces[-1].timing if slot.traces else None
    if timing and timing.finalize.start:
        return "grader"
    return "agent" if timing and timing.agent.start else "environment"
