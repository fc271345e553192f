"""The two graders. A reference that is a worked solution counts by the final answer that it marks."""

import re
import unicodedata

from qa_file.marks import final_mark
from qa_file.maths import same_value

_WORD = re.compile(r"(?<!\S)(?:[^\W\d_]{3,}|is|of|to|so|we|it)(?=[.,:;!?]?(?:\s|\Z))")
"""One of prose, and not of a formula."""
_LATEX_TEXT = re.compile(r"\\(?:text\w*|mathrm|mbox)\s*\{[^{}]*\}")


def _words(text: str) -> list[str]:
    return _WORD.findall(_LATEX_TEXT.sub("", text))


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


def _closing_answer(text: str, *, must_end_it: bool) -> set[str]:
    """What a box or `####` marks, if anything. GSM8K writes some of its thousands with commas."""
    mark = final_mark(text)
    if not mark or mark.kind == "phrase" or (must_end_it and re.search(r"\w", text[mark.end :])):
        return set()
    has_thousands = re.fullmatch(r"-?\d{1,3}(,\d{3})+", mark.answer)
    return {mark.answer, mark.answer.replace(",", "")} if has_thousands else {mark.answer}


async def exact(reference: str, reply: str) -> bool:
    last_line = re.sub(r"(?i)^(\*\*)?(final )?answer(:\*\*|\*\*:|:)", "", reply.rpartition("\n")[2].strip())
    said = {reply, last_line, *_closing_answer(reply, must_end_it=True)}
    accepted = {reference, *_closing_answer(reference, must_end_it=False)}
    return not set(map(_plain, accepted)).isdisjoint(set(map(_plain, said)) - {""})


async def math(reference: str, reply: str) -> bool:
    return await same_value(_from_its_mark(reference) or _boxed(reference), _from_its_mark(reply) or reply)


def _from_its_mark(text: str) -> str | None:
    """For math-verify, which would prefer an earlier "final answer" to its correction."""
    if not (mark := final_mark(text)):
        return None
    if mark.kind == "box":
        return _boxed(mark.answer)
    # Outside a box or dollar signs, math-verify reads only the 2 of 2\sqrt{3}.
    formula = _WORD.split(mark.answer)[0]
    is_bare_latex = re.search(r"\\[a-z]|\^", formula) and not re.search(r"\$|\\[(\[]", text[mark.start : mark.end])
    if is_bare_latex and formula.count("{") == formula.count("}"):
        return _boxed(formula)
    if mark.kind == "phrase":
        return text[mark.start :].replace("\\$", "")
    is_heading = not re.match(r"[-\d.\\(]", mark.answer) or re.match(r"\d+\. ", mark.answer)
    if is_heading and _words(mark.answer):
        return None
    return mark.answer if _words(mark.answer) else _boxed(mark.answer)


def _boxed(answer: str) -> str:
    return f"\\boxed{{{answer.strip('$')}}}"


GRADERS = {"exact": exact, "math": math}


async def can_be_matched(grader: str, reference: str) -> bool:
    """By a reply that gives only the answer, as it is told to. Any reference would match a copy of itself."""
    mark = final_mark(reference)
    answer = mark.answer if mark and (grader == "math" or mark.kind != "phrase") else reference
    words = len(_words(answer))
    has_digits = any(map(str.isdigit, answer))
    if grader == "exact":
        is_solution = words > 10 or (words > 2 and has_digits and answer.endswith("."))
        return not is_solution and await exact(reference, f"So:\n{answer}")
    value = _WORD.sub("", answer) if words and has_digits else answer
    return words < 3 and await math(reference, f"So {_boxed(value)}")
