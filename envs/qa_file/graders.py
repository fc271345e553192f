"""The two graders. A reference that is a worked solution counts by the final answer that it marks."""

import re
import unicodedata

from qa_file.marks import final_mark
from qa_file.maths import same_value

_LATEX = re.compile(r"\\(?:text|mathrm|textbf|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+")


def short_answer(reference: str) -> str:
    mark = final_mark(reference)
    return mark.answer if mark else reference


def count_words(text: str) -> int:
    """Those of prose, and not of a formula."""
    return len(re.findall(r"\b(?:[^\W\d_]{3,}|is|of|to|so|we|it)\b", _LATEX.sub(" ", text)))


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


async def exact(reference: str, reply: str) -> bool:
    last_line = reply.rpartition("\n")[2].strip()
    said = {reply, re.sub(r"(?i)^(final )?answer:", "", last_line)}
    if (mark := final_mark(reply)) and not re.search(r"\w", reply[mark.end :].partition("\n")[2]):
        said.add(mark.answer)
    return not {_plain(reference), _plain(short_answer(reference))}.isdisjoint(map(_plain, said))


async def math(reference: str, reply: str) -> bool:
    return await same_value(_for_math_verify(reference) or _boxed(reference), _for_math_verify(reply) or reply)


def _for_math_verify(text: str) -> str | None:
    """Only the final answer. Given all, math-verify would prefer a marked answer that was taken back."""
    if not (mark := final_mark(text)):
        return None
    is_sentence = not text.startswith("\\", mark.start) and count_words(mark.answer)
    return f"The answer is {text[mark.start : mark.end].lstrip('#')}" if is_sentence else _boxed(mark.answer)


def _boxed(answer: str) -> str:
    return f"\\boxed{{{answer.strip('$')}}}"


GRADERS = {"exact": exact, "math": math}
