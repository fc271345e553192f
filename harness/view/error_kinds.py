"""Sorts errors into kinds: by the exception that was raised, whatever ids and numbers its message holds."""

import re

_GIST_LENGTH = 400
_KIND_LENGTH = 160
"""It is the shorter, as ids of unequal lengths move the place at which a gist is cut."""
_FRAME = re.compile(r'File "[^"\n]*", line \d+')
_GROUP_MEMBER = re.compile(r"-{16} \d+ -{16}")
_GROUP_MARGIN = re.compile(r"^ +\| | +\+-{36}", re.M)
_EXCEPTION = r"(?<![\w.])(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)\b"
_TRACEBACK_END = re.compile(r"^[A-Za-z_][\w.<>]*(?::.*)?$", re.M)
_JOINED_TRACEBACK_END = re.compile(rf"(?<!\S)(?:{_EXCEPTION}(?:: .*|$)|(?:\w+\.)*[A-Z]\w*: .*)")

_NUMBER_OF_A_KIND = r"(?i:\b(?:code|status|exit|exited|errno|error|signal|http(?:/[\d.]+)?)[ :='\"]+-?\d{1,3}\b)"
_VARYING = (
    r"(?:(?<=with base 10: )|(?<=string to float: )).+",  # What the model wrote in place of a number.
    r"\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b",
    r"(?<=/tmp/)[\w.-]+|\btmp[a-z0-9_]{8}\b",
    r"(?<=[a-z][_-])[A-Za-z0-9]{20,}",
    # A whole word that is a number, hexadecimal, or a jumble of letters and digits. `float32` is none of these.
    r"(?<![A-Za-z0-9])(?:\d+(?:\.\d+)*|(?=[a-f]*\d)[0-9a-f]{4,}|[a-f]{8,}|[A-Za-z]*\d+[A-Za-z][A-Za-z0-9]*)(?![A-Za-z0-9])",
)
_KEPT_OR_VARYING = re.compile(f"(?P<kept>{_EXCEPTION}(?! \\d)|{_NUMBER_OF_A_KIND})|{'|'.join(_VARYING)}")


def gist(error: str) -> str:
    """Returns the line that says what happened. Of chained exceptions, the one that was raised comes last."""
    *group, error = _GROUP_MEMBER.split(error)
    error = (_GROUP_MARGIN.sub("", error) if group else error).strip()
    first, _, rest = error.partition("\n")
    if frames := list(_FRAME.finditer(error)):
        after = error[frames[-1].end() :]
        # An agent's crash is stored on one line.
        raised = _TRACEBACK_END.search(after.partition("\n")[2]) if rest else _JOINED_TRACEBACK_END.search(after)
        first = raised[0] if raised else first
    elif not re.search(_EXCEPTION, first):  # Such as another language's, after a program's other output.
        first = [first, *re.findall(rf"^{_EXCEPTION}.*", rest, re.M)][-1]
    return first.strip()[:_GIST_LENGTH]


def kind_of(line: str) -> str:
    """Takes a gist, and puts "…" for all that differs between errors of one kind. A status or exit code stays."""
    return _KEPT_OR_VARYING.sub(lambda found: found["kept"] or "…", line)[:_KIND_LENGTH]


def label_of(gists: list[str]) -> str:
    """Names errors of one kind: in their own words if they all agree."""
    return gists[0] if len(set(gists)) == 1 else kind_of(gists[0])
