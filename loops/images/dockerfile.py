"""Finds the images that a Dockerfile takes from, so that they come through the cache and not from its build."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from loops.images.tools import ImageFailed

_ESCAPE = re.compile(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*(\S)", re.I)
_QUOTED_OR_HERE = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|(?<!\S)\d*<<(-?)\s*(["']?)([A-Za-z_][\w.-]*)\2""")
_FROM = re.compile(r"\s*FROM\s+(?:--\S+\s+)*(?P<image>\S+)(?:\s+AS\s+(?P<stage>\S+))?", re.I)
_FLAGS = re.compile(r"\s*(?:COPY|RUN)(?:\s+--\S+)+", re.I)
_SCRIPT = re.compile(r"""(?P<run>\s*RUN(?:\s+--\S+)*)\s+<<(?P<dash>-?)["']?(?P<end>[\w.-]+)["']?\s*""", re.I)
_FROM_FLAG = re.compile(r"(?<=[-,=]from=)[^\s,]+")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^}]*))?\})")


@dataclass(frozen=True)
class Dockerfile:
    """In `text`, each of `images` has been replaced by its `local_name`."""

    text: str
    images: list[str]
    has_here_documents: bool


def local_name(number: int) -> str:
    return f"localhost/base-{number}:latest"


def parse(text: str) -> Dockerfile:
    images: list[str] = []
    stages: list[str] = []
    arguments: dict[str, str] = {}
    rewritten: list[str] = []

    def localized(word: str) -> str:
        name = _expand(word, arguments).strip("\"'")
        if name.lower() in (*stages, "scratch") or name.isdigit():
            return name
        if not name:
            raise ImageFailed(f"its Dockerfile takes from {word}, which is empty")
        if name not in images:
            images.append(name)
        return local_name(images.index(name))

    instructions = list(_instructions(text))
    for line, documents in instructions:
        if found := _FROM.match(line):
            line = f"{line[: found.start('image')]}{localized(found['image'])}{line[found.end('image') :]}"
            stages.append((found["stage"] or "scratch").lower())
        elif found := _FLAGS.match(line):
            line = _FROM_FLAG.sub(lambda flag: localized(flag[0]), found[0]) + line[found.end() :]
        elif not stages and line.upper().split()[:1] == ["ARG"]:
            for name, _, value in (word.partition("=") for word in _words(line)[1:]):
                arguments[name] = _expand(value, arguments)
        if (found := _SCRIPT.fullmatch(line)) and "".join(documents).lstrip("\t").startswith("#!"):
            # buildah would mount it under /dev, which it cannot do without an OCI runtime.
            path = f"/dev/shm/script-{len(rewritten)}"
            line = f"{found['run']} cat > {path} <<{found['dash']}'{found['end']}' && chmod +x {path} && {path}"
        rewritten += [line, *documents]
    if not stages:
        raise ImageFailed("its Dockerfile has no FROM")
    return Dockerfile("\n".join(rewritten) + "\n", images, any(documents for _, documents in instructions))


def _instructions(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each comment, and each instruction as one line with the lines of its here-documents."""
    escape = found[1] if (found := _ESCAPE.match(text)) else "\\"
    lines = iter(text.split("\n"))
    for line in lines:
        if line.lstrip().startswith("#"):
            yield line, []
            continue
        while line.rstrip(" \t").endswith(escape):
            more = next((each for each in lines if each.strip()[:1] not in ("", "#")), "")
            line = line.rstrip(" \t")[:-1] + more
        documents = []
        takes_documents = re.match(r"\s*(ONBUILD\s+)?(RUN|COPY|ADD)\s", line, re.I)
        for strips_tabs, _, end in _QUOTED_OR_HERE.findall(line) if takes_documents else ():
            for each in lines if end else ():
                documents.append(each)
                if (each.lstrip("\t") if strips_tabs else each) == end:
                    break
        yield line, documents


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise ImageFailed(f"its Dockerfile has a malformed line, {line}: {error}") from None


def _expand(text: str, arguments: dict[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        own = arguments.get(found[1] or found[2], "")
        return {"-": own or found[4], "+": own and found[4]}.get(found[3], own)

    return _VARIABLE.sub(value, text)
