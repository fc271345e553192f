"""One run's tokens, as the engine saw them. Each sampled token has mask 1 in exactly one branch."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.engines.protocol import Generation
from harness.state import Branch, Picture, Turn, equally_wide, set_stream
from harness.state.compact import BranchCompactor, is_start_of, token_count, token_ids

_END_TOKENS = 16


@dataclass(frozen=True)
class Span:
    """A span says where a reply lies in a branch."""

    branch: Branch
    start: int
    end: int

    def prompt(self) -> array:
        return array("i", token_ids(self.branch)[: self.start].tobytes())

    def pictures(self) -> tuple[Picture, ...]:
        """Returns the prompt's pictures."""
        return tuple(picture for picture in self.branch.pictures if picture.start < self.start)

    def reply(self) -> list[int]:
        return token_ids(self.branch)[self.start : self.end].tolist()


class TokenLog:
    """The log collects a run's prompts and replies into branches."""

    def __init__(self) -> None:
        self.branches: list[Branch] = []
        self.turns: list[Turn] = []
        self._growing: Branch | None = None
        """The others are compact."""
        self._compactor = BranchCompactor()
        self._ends: dict[int, tuple[bytes, int]] = {}
        """Each branch's last bytes and their place rule out nearly every branch that a prompt does not continue."""

    def record(self, prompt: Sequence[int], reply: Generation, pictures: tuple[Picture, ...] = ()) -> Span:
        """Extend the branch that `prompt` continues, id for id and image for image, or else begin another."""
        ids = array("i", prompt)
        number = self._continued_by(ids, pictures)
        branch = self.branches[number]
        if pictures:
            branch.pictures += pictures[len(branch.pictures) :]
        new_prompt_tokens = len(ids) - len(branch.tokens)
        branch.tokens.extend(ids[len(branch.tokens) :])
        branch.tokens.extend(reply.tokens)
        branch.loss_mask.frombytes(bytes(new_prompt_tokens) + b"\1" * len(reply.tokens))
        branch.logprobs.frombytes(bytes(new_prompt_tokens * branch.logprobs.itemsize))
        branch.logprobs.extend(reply.logprobs)
        branch.versions.extend(array("i", reply.versions[:1]) * new_prompt_tokens)
        branch.versions.extend(reply.versions)
        _extend_streams(branch, reply)
        start = max(0, len(branch.tokens) - _END_TOKENS)
        self._ends[number] = (branch.tokens[start:].tobytes(), start * ids.itemsize)
        self.turns.append(Turn(number, len(ids), len(branch.tokens)))
        return Span(branch, len(ids), len(branch.tokens))

    def streams_known(self, prompt: Sequence[int], pictures: tuple[Picture, ...] = ()) -> int:
        """How many of `prompt`'s first tokens have their streams already. A branch's last has not been read yet."""
        if with_streams := [branch for branch in reversed(self.branches) if branch.streams]:
            raw = array("i", prompt).tobytes()
            return next((token_count(branch) - 1 for branch in with_streams if _begins(branch, raw, pictures)), 0)
        return 0

    def _continued_by(self, ids: array, pictures: tuple[Picture, ...]) -> int:
        raw = ids.tobytes()
        count = len(self.branches)
        likely = [i for i, (end, place) in self._ends.items() if raw.startswith(end, place)]
        number = next((i for i in reversed(likely) if _begins(self.branches[i], raw, pictures)), count)
        if number == count:
            self.branches.append(Branch([], [], []))
        branch = self.branches[number]
        if self._growing is not None and self._growing is not branch:
            self._compactor.compact(self._growing)
        self._growing = branch
        return number


def _begins(branch: Branch, ids: bytes, pictures: tuple[Picture, ...]) -> bool:
    return is_start_of(branch, ids) and branch.pictures == pictures[: len(branch.pictures)]


def _extend_streams(branch: Branch, reply: Generation) -> None:
    """Bring every stream to the branch's new length. Tokens that no reply covers get zeros."""
    for name in {**branch.streams, **reply.streams}:
        earlier = branch.streams.get(name)
        latest = reply.streams.get(name)
        if earlier is not None and latest is not None:
            earlier, latest = equally_wide([earlier, latest])
        model = earlier if latest is None else latest
        assert model is not None
        values = np.zeros((len(branch.tokens), *model.shape[1:]), model.dtype)
        if earlier is not None:
            values[: len(earlier)] = earlier
        if latest is not None:
            values[len(values) - len(latest) :] = latest
        set_stream(branch, name, values)
