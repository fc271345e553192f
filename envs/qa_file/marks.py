"""Where a text marks its final answer: in a box, after `####` on its last line, or after "the answer is"."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)
_HASHES = re.compile(r"####+([^#\n]+)\Z")
# Only before what looks like a value, and not in "the answer is correct".
_PHRASE = re.compile(r"\banswer(?: is:?|[*]*:)[*\s]*(?=[-\d$\\(])((?:(?!\.\s)[^\n]){1,1000})", re.IGNORECASE)
_LIST_JOINT = re.compile(r"(?:[\s,$]|\\[()]|\band\b|\bor\b|\\text\{\s*(?:and|or)\s*\})*")


class Mark(NamedTuple):
    start: int
    end: int
    answer: str


def final_mark(text: str) -> Mark | None:
    """The last one, as a text may correct itself."""
    text = text.rstrip()
    boxes = list(_boxes(text))
    phrases = [*_PHRASE.finditer(text), *_HASHES.finditer(text, max(0, len(text) - 1000))]
    marks = [Mark(found.start(), found.end(), found[1].strip("*$. ")) for found in phrases]
    if boxes:
        box = _last_list(text, boxes)
        marks = [box, *(mark for mark in marks if mark.start >= box.end)]
    return max((mark for mark in marks if mark.answer), default=None)


def _boxes(text: str) -> Iterator[Mark]:
    """In the order in which they close."""
    opened: list[re.Match[str]] = []
    for brace in _BRACES.finditer(text):
        if brace[0] == "}" and opened:
            if (opening := opened.pop())[0] != "{":
                yield Mark(opening.start(), brace.end(), text[opening.end() : brace.start()][:10_000].strip())
        elif brace[0].endswith("{") and brace[0] != "\\{":
            opened.append(brace)


def _last_list(text: str, boxes: list[Mark]) -> Mark:
    """Boxes side by side on a line are one answer, such as an equation's roots. So a hedge is no way to pass."""
    members = [boxes[-1]]
    for box in reversed(boxes[:-1]):
        if box.start > members[-1].start:  # It is inside that one.
            continue
        between = text[box.end : members[-1].start]
        if "\n" in between or not _LIST_JOINT.fullmatch(between):
            break
        members.append(box)
    return Mark(members[-1].start, members[0].end, ", ".join(dict.fromkeys(box.answer for box in reversed(members))))
