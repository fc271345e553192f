"""One run's tokens, as the engine saw them. Each sampled token has mask 1 in exactly one branch."""

from array import array
from dataclasses import dataclass

from harness.engines.protocol import Generation
from harness.state import Branch


@dataclass(frozen=True)
class Span:
    """Where a reply lies in a branch."""

    branch: Branch
    start: int
    end: int

    def prompt(self) -> list[int]:
        return self.branch.tokens[: self.start].tolist()

    def reply(self) -> list[int]:
        return self.branch.tokens[self.start : self.end].tolist()


class TokenLog:
    def __init__(self) -> None:
        self.branches: list[Branch] = []

    def record(self, prompt: list[int], reply: Generation) -> Span:
        """Extend the branch that `prompt` continues id for id, or else begin another."""
        ids = array("i", prompt)
        raw = ids.tobytes()
        branch = next((b for b in reversed(self.branches) if raw.startswith(b.tokens.tobytes())), None)
        if branch is None:
            self.branches.append(branch := Branch([], [], []))
        added = len(ids) - len(branch.tokens)
        branch.tokens.extend(ids[len(branch.tokens) :])
        branch.tokens.extend(reply.tokens)
        branch.loss_mask.frombytes(bytes(added) + b"\1" * len(reply.tokens))
        branch.logprobs.frombytes(bytes(added * branch.logprobs.itemsize))
        branch.logprobs.extend(reply.logprobs)
        branch.versions.extend(array("i", reply.versions[:1]) * added)
        branch.versions.extend(reply.versions)
        return Span(branch, len(ids), len(branch.tokens))
