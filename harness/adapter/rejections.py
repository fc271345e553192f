"""The reasons for which an agent's request may get no reply, and the run still go on."""

from typing import NamedTuple

import verifiers.v1 as vf
from verifiers.v1.harnesses.utils.compaction import CONTEXT_OVERFLOW_MARKERS

CONTEXT_FULL = "context_length"
MAX_IMAGES = "max_images"
AGENT_CRASH = "agent_crash"
COMPACTION_FAILED = "compaction_failed"
"""These four are stop conditions, and the causes of a truncated sample."""
REFUSED = "agent"


class Fault(NamedTuple):
    """A fault says why a run's reward cannot be trusted, or why a request got no reply."""

    cause: str
    message: str


class PromptTooLong(vf.ProviderError):
    """A prompt has too many tokens or images. A shorter one may be served."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status_code=400)  # No SDK retries a 400.


class ContextOverflow(PromptTooLong):
    """A prompt leaves no room for a reply. Each client knows this by other words, so the message has them all."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, and the prompt has {tokens}. With a reply, that "
            "exceeds the context window (context_length_exceeded). Please reduce the length of the messages."
        )
        self.tokens = tokens
        self.limit = limit


def tells_of_an_overflow(error: object) -> bool:
    """Knows the words of every common endpoint, in an error or its text."""
    text = str(error).casefold()
    return any(marker in text for marker in CONTEXT_OVERFLOW_MARKERS)
