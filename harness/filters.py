"""Built-in functions for `dynamic_sampling_filter_path`."""

from typing import NamedTuple

from harness.config.schema import Config
from harness.state import RolloutState

__all__ = ["reward_varies"]


class _Verdict(NamedTuple):
    keep: bool
    reason: str | None

    def __bool__(self) -> bool:
        return self.keep


def reward_varies(args: Config, group: list[RolloutState]) -> _Verdict:
    """Keep a group if some agent's rewards differ within it: only then is there a gradient."""
    varies = len({(s.agent, s.reward) for s in group}) > len({s.agent for s in group})
    return _Verdict(varies, None if varies else "same_reward")
