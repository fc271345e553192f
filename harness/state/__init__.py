"""Samples, branches and groups are the data that all other packages pass around."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from harness.state.conversations import Conversation, marked, sampled_replies, with_text_of

Mode = Literal["train", "eval"]
Metrics = dict[str, float]

# A rollout's fate is the first of these that applies.
FATES = ("cancelled", "skipped", "failed", "evaluated", "orphaned", "stale", "filtered", "masked", "tied", "trained")

SKIPPED = "skipped"
"""The cause of an aborted sample whose environment chose not to play the task."""

VERSION_AT_DISPATCH = -1
"""Stands for the version at which a group was started, until the manager fills that in."""

ROUTED_EXPERTS = "routed_experts"
"""The stream [tokens, layers, top_k] of the experts that an engine chose: each one's number plus 1, or 0 if unknown."""

SAMPLING_MASK = "kept_ids"
"""The stream [tokens, width] of the ids that top-p and top-k kept: each plus 1, then zeros. All 0 if none was cut."""

SAMPLING_MASK_LOGPROB = "kept_logprob"
"""The stream of the log of the probability that the engine gave those ids together."""

ADVANTAGES = "advantages"
"""The stream behind `Branch.advantages`."""

_NO_STREAMS: Mapping[str, Any] = MappingProxyType({})


class Status(StrEnum):
    """A status says how a sample ended."""

    COMPLETED = "completed"
    TRUNCATED = "truncated"
    """Met a limit on turns, tokens, context or time, or its reply crashed its agent. Scored and trained."""
    FAILED = "failed"
    """No reward can be trusted."""
    ABORTED = "aborted"
    """Cancelled by the harness, or skipped by the environment."""


def _as_array(typecode: str, values: Any) -> array:
    """A copy of any sequence, NumPy's and torch's too, at a few bytes a token."""
    if isinstance(values, array):
        return values[:] if values.typecode == typecode else array(typecode, values.tolist())
    return array(typecode, values.tolist() if hasattr(values, "tolist") else values)


@dataclass(frozen=True, kw_only=True)
class Picture:
    """A picture is an image in a token sequence, where it is `tokens[start:end]`."""

    start: int
    end: int
    digest: str
    """The SHA-256 of `url`."""
    width: int
    """Tokens in one of its rows, for a model whose positions follow rows and columns. Otherwise 0."""
    url: str = field(repr=False, compare=False)
    """The data URL, as its message has it."""


class _CompactBranch(Protocol):
    def expand(self, name: str) -> array: ...


@dataclass(init=False, repr=False, eq=False)
class Branch:
    """A branch is one token sequence, prompt included. `logprobs` and `versions` matter where `loss_mask` is 1."""

    tokens: array
    loss_mask: array
    logprobs: array
    versions: array
    streams = _NO_STREAMS
    """Further per-token arrays, by name; see `set_stream`. No dataclass field, as those are public."""
    pictures = cast(tuple[Picture, ...], ())
    """The images among its tokens, in order."""
    _compact = cast(_CompactBranch | None, None)
    """Stands for the fields that it lacks; see `harness.state.compact`."""

    def __init__(
        self,
        tokens: Sequence[int],
        loss_mask: Sequence[int],
        logprobs: Sequence[float],
        versions: Sequence[int] | None = None,
        advantages: ArrayLike | None = None,
    ) -> None:
        self.tokens = _as_array("i", tokens)
        self.loss_mask = _as_array("B", loss_mask)
        self.logprobs = _as_array("f", logprobs)
        unset = array("i", [VERSION_AT_DISPATCH]) * len(self.tokens)
        self.versions = unset if versions is None else _as_array("i", versions)
        lengths = {name: len(values) for name, values in vars(self).items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"a Branch needs equal lengths, prompt included; got {lengths}")
        if self.loss_mask.tobytes().strip(b"\0\1"):
            raise ValueError("a Branch's loss_mask holds only 0 and 1")
        if advantages is not None:
            self.advantages = advantages

    @property
    def advantages(self) -> np.ndarray | None:
        """One for each token, in place of the sample's `advantage`. Assign any sequence, or change it in place."""
        if ADVANTAGES in self.streams and not isinstance(self.streams[ADVANTAGES], np.ndarray):  # It is compact.
            self.advantages = self.streams[ADVANTAGES]
        return self.streams.get(ADVANTAGES)

    @advantages.setter
    def advantages(self, values: ArrayLike | None) -> None:
        if values is None:
            self.streams = {name: stream for name, stream in self.streams.items() if name != ADVANTAGES}
            return
        copy = np.asarray(values, np.float32).copy()
        if copy.ndim > 1:
            raise ValueError(f"a Branch's advantages are one number for each token, not in the shape {copy.shape}")
        set_stream(self, ADVANTAGES, copy)

    def __getattr__(self, name: str) -> array:
        if self._compact is None or name not in Branch.__dataclass_fields__:
            raise AttributeError(f"'Branch' object has no attribute {name!r}")
        return vars(self).setdefault(name, self._compact.expand(name))

    def _peek(self, name: str) -> array:
        return self._compact.expand(name) if self._compact and name not in vars(self) else getattr(self, name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Branch):
            return NotImplemented
        return (
            all(self._peek(each.name) == other._peek(each.name) for each in fields(Branch))
            and self.pictures == other.pictures
            and self.streams.keys() == other.streams.keys()
            and all(np.array_equal(values, other.streams[name]) for name, values in self.streams.items())
        )

    def __repr__(self) -> str:
        return f"Branch({len(self._peek('tokens'))} tokens, {self._peek('loss_mask').count(1)} trained)"


def set_stream(branch: Branch, name: str, values: ArrayLike) -> None:
    """Give `branch` an array of numbers, [tokens, ...]. Float64 becomes float32, as logprobs are."""
    stream = np.asarray(values)
    length = len(branch._peek("tokens"))
    if stream.dtype.kind not in "biuf" or stream.shape[:1] != (length,):
        raise ValueError(
            f"the stream {name!r} needs a number or an array for each of {length} tokens, "
            f"prompt included; got {stream.dtype} in the shape {stream.shape}"
        )
    if stream.dtype == np.float64:
        stream = stream.astype(np.float32)
    branch.streams = {**branch.streams, name: stream}  # A new dict, which shallow copies of the branch do not share.


def equally_wide(streams: list[np.ndarray]) -> list[np.ndarray]:
    """A stream of the shape [tokens, width] may be of any width. Zeros fill up the narrower."""
    if streams[0].ndim != 2:
        return streams
    width = max(stream.shape[1] for stream in streams)
    return [np.pad(each, ((0, 0), (0, width - each.shape[1]))) if each.shape[1] < width else each for each in streams]


class Turn(NamedTuple):
    """A turn is one reply of the model: its tokens are `branches[branch].tokens[start:end]`."""

    branch: int
    start: int
    end: int


@dataclass(kw_only=True)
class RolloutState:
    """This is a sample: one trainable agent's run of one task."""

    index: int | None = None
    group_index: int | None = None
    episode: int | str | None = None
    """Shared by the samples of one episode, within a group. Unset means an episode of its own."""
    env: str | None = None
    task: str | None = None
    agent: str = "agent"
    status: Status = Status.COMPLETED
    reward: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    cause: str | None = None
    """A short name for why it failed, was truncated or was rejected."""
    error: str | None = None
    remove_sample: bool = False
    advantage: float | None = None
    branches: list[Branch] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    fate: str | None = None
    turns: list[Turn] = field(default_factory=list)
    """In the order in which they were sampled."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas that go with `messages`."""
    task_data: dict[str, Any] = field(default_factory=dict)
    conversations: list[Conversation] = field(default_factory=list, repr=False)
    """These are all that its agent held, in the order in which they ended. `messages` is the last, without marks."""


class RolloutGroup(list[RolloutState]):
    """A group lists the samples of one task that a loop kept. The others are in `dropped`, counted and stored."""

    def __init__(self, samples: Iterable[RolloutState] = (), dropped: Iterable[RolloutState] = ()) -> None:
        super().__init__(samples)
        self.dropped = list(dropped)


def all_samples(group: RolloutGroup) -> list[RolloutState]:
    return [*group, *group.dropped]


def check_mode(mode: Mode) -> None:
    if mode not in ("train", "eval"):
        raise ValueError(f"mode is 'train' or 'eval', not {mode!r}")


def drop_failed_for_training(samples: Iterable[RolloutState], mode: Mode) -> list[RolloutState]:
    """The samples that did not fail in "train" mode, and all of them in "eval" mode."""
    check_mode(mode)
    return [sample for sample in samples if mode == "eval" or sample.status != Status.FAILED]


def episodes(group: Iterable[RolloutState]) -> list[list[RolloutState]]:
    """Divides one group's samples by episode."""
    found: dict[object, list[RolloutState]] = {}
    for sample in group:
        found.setdefault(object() if sample.episode is None else sample.episode, []).append(sample)
    return list(found.values())


def by_group(samples: Iterable[RolloutState]) -> list[list[RolloutState]]:
    found: dict[int | None, list[RolloutState]] = {}
    for sample in samples:
        found.setdefault(sample.group_index, []).append(sample)
    return list(found.values())


def has_run(sample: RolloutState) -> bool:
    return sample.status not in (Status.FAILED, Status.ABORTED)


def turn_count(sample: RolloutState) -> Any:
    """Prefers the metadata, which also knows of replies without tokens. Returns None if nothing says."""
    return sample.metadata.get("turns", len(sample.turns) or None)


def conversations_of(sample: RolloutState) -> list[Conversation]:
    """Returns its conversations. The last has the text of `messages`, and a plain list gets the sample's `tools`."""
    held = [
        each if isinstance(each, Conversation) else Conversation(each, sample.tools) for each in sample.conversations
    ]
    if not sample.messages:
        return held
    messages = [each.model_dump(mode="json") if hasattr(each, "model_dump") else each for each in sample.messages]
    if held:
        return [*held[:-1], with_text_of(messages, held[-1])]
    count = turn_count(sample)
    replies = sampled_replies(messages, count, sample.task_data)
    first_turn = count - len(replies) if isinstance(count, int) else 0
    return [Conversation(marked(messages, replies, first_turn), sample.tools)]


def is_skipped(sample: RolloutState) -> bool:
    return sample.status == Status.ABORTED and sample.cause == SKIPPED


def fail(sample: RolloutState, cause: str, error: str | None) -> None:
    sample.status = Status.FAILED
    sample.cause = cause
    sample.error = error
    sample.reward = None
