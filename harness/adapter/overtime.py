"""At its deadline, an episode whose model has used up the time is stopped, and gets more to be graded in."""

from collections.abc import Mapping

from harness.adapter.agent_run import AgentRun

DEADLINE = "deadline"
"""This is both a stop condition and a cause."""


def is_most_of(part_s: float, whole_s: float) -> bool:
    return part_s > whole_s / 2


class Overtime:
    """An episode's scope calls this at each deadline, to learn how many more seconds there are."""

    def __init__(self, runs: Mapping[str, AgentRun]) -> None:
        self.is_given = False
        """Once it is, the model gets no further turn."""
        self.was_the_models_time = False
        self.deadline_s = 0.0
        self._runs = runs
        self._repaid_s = 0.0

    def __call__(self, deadline_s: float) -> float:
        """First it gives back any time spent in queues. Then it gives back the model's time, once."""
        self.deadline_s = deadline_s
        if self.is_given:
            return 0
        queued_s = sum(run.client.waited_s for run in self._runs.values())
        if (owed_s := queued_s - self._repaid_s) > 0:
            self._repaid_s = queued_s
            return owed_s
        policy_runs = [run for run in self._runs.values() if run.is_policy]
        model_s = min(deadline_s, sum(run.model_s for run in policy_runs))
        self.was_the_models_time = is_most_of(model_s, deadline_s)
        unfinished = [run for run in policy_runs if run.is_open]
        if unfinished and not self.was_the_models_time:
            return 0
        self.is_given = True
        for run in unfinished:
            run.session.trace.stop(DEADLINE)
            run.timer.cut_off()
        return model_s
