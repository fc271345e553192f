"""Where a text marks its final answer: in a box, after `####` on its last line, or after "the answer is"."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\boxed +(\w+)|\\.|[{}]", re.DOTALL)
_HASHES = re.compile(r"####+([^#\n]+)\Z")
# Only before what looks like a value, and not in "the answer is correct".
_PHRASE = re.compile(r"\b(?i:answer)(?: is:?|[*]*:)[*\s]*(?=[-\d$\\(]|\.\d)((?:(?!\.\s)[^\n]){1,1000})")
_NUMBER = re.compile(r"-?[\d.,/]*\d")
_CORRECTION = re.compile(r"(?i)\b(?:wait|no|actually|wrong|incorrect|mistake|correction|oops|sorry|instead)\b")
_LATEX = re.compile(r"\\(?:begin|end)\{\w+\*?\}|\\[A-Za-z]+")


class Mark(NamedTuple):
    start: int
    end: int
    answer: str
    kind: Literal["box", "hashes", "phrase"]


def final_mark(text: str) -> Mark | None:
    """The last one. Words after a box mostly restate or check it, so only a corrected number takes its place."""
    text = text.rstrip()
    marks = [_loose(found, "phrase") for found in _PHRASE.finditer(text)]
    marks += [_loose(found, "hashes") for found in _HASHES.finditer(text, max(0, len(text) - 1000))]
    if not (boxes := [box for box in _boxes(text) if box.answer]):
        return marks[-1] if marks else None
    box = _last_list(text, boxes)
    if not marks or (last := marks[-1]).start < box.end or not _NUMBER.fullmatch(last.answer):
        return box
    return last if last.kind == "hashes" or _CORRECTION.search(text, box.end, last.start) else box


def _loose(found: re.Match[str], kind: Literal["hashes", "phrase"]) -> Mark:
    return Mark(found.start(), found.end(), found[1].rstrip("*$. ").lstrip("*$ "), kind)


def _boxes(text: str) -> Iterator[Mark]:
    """In the order in which they close."""
    opened: list[re.Match[str]] = []
    for brace in _BRACES.finditer(text):
        if brace[1]:
            yield Mark(brace.start(), brace.end(), brace[1], "box")
        elif brace[0] == "}" and opened:
            if (opening := opened.pop())[0] != "{":
                end = min(brace.start(), opening.end() + 10_000)
                yield Mark(opening.start(), brace.end(), text[opening.end() : end].strip(), "box")
        elif brace[0].endswith("{") and brace[0] != "\\{":
            opened.append(brace)


def _last_list(text: str, boxes: list[Mark]) -> Mark:
    """Boxes side by side are one answer, such as an equation's roots. So a hedge is no way to pass."""
    members = [boxes[-1]]
    for box in reversed(boxes[:-1]):
        if box.start > members[-1].start:  # It is inside that one.
            continue
        if not _joins_a_list(text[box.end : members[-1].start]):
            break
        members.append(box)
    answers = dict.fromkeys(box.answer for box in reversed(members))
    return Mark(members[-1].start, members[0].end, ", ".join(answers), "box")


def _joins_a_list(between: str) -> bool:
    words = set(re.findall(r"[^\W\d_]{2,}", _LATEX.sub(" ", between).lower()))
    if words:
        return words <= {"and", "or"}
    return "\n" not in between and (bool(re.search(r"[,;]|quad", between)) or not between.strip("$ "))
