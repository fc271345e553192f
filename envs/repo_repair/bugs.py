"""The bugs that a source file could have. Each is found in the syntax tree, and changes only its own few characters."""

import ast
import hashlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

_OPERATORS: dict[type, tuple[str, str]] = {
    ast.Eq: ("==", "!="),
    ast.NotEq: ("!=", "=="),
    ast.Lt: ("<", "<="),
    ast.LtE: ("<=", "<"),
    ast.Gt: (">", ">="),
    ast.GtE: (">=", ">"),
    ast.Is: ("is", "is not"),
    ast.IsNot: ("is not", "is"),
    ast.In: ("in", "not in"),
    ast.NotIn: ("not in", "in"),
    ast.Add: ("+", "-"),
    ast.Sub: ("-", "+"),
    ast.Mult: ("*", "+"),
    ast.Div: ("/", "//"),
    ast.FloorDiv: ("//", "/"),
    ast.And: ("and", "or"),
    ast.Or: ("or", "and"),
}
_TWINS = [
    ("min", "max"),
    ("any", "all"),
    ("startswith", "endswith"),
    ("lstrip", "rstrip"),
    ("lower", "upper"),
    ("find", "rfind"),
    ("keys", "values"),
    ("append", "extend"),
    ("match", "search"),
    ("start", "end"),
]
_TWIN_OF = dict(_TWINS) | {second: first for first, second in _TWINS}

Located = ast.expr | ast.stmt
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Bug(NamedTuple):
    """`text` takes the place of the file's bytes from `start` to `end`."""

    path: str
    start: int
    end: int
    text: str

    def planted_in(self, source: bytes) -> bytes:
        return source[: self.start] + self.text.encode() + source[self.end :]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:16]


def possible_bugs(path: str, source: bytes) -> list[Bug]:
    """Only inside functions, and no two that give the same file. A file that does not parse has none."""
    try:
        tree = ast.parse(source.decode("utf-8-sig"))
    except (SyntaxError, ValueError):
        return []
    planter = _Planter(path, source)
    bugs = (bug for node in ast.walk(tree) if isinstance(node, Function) for bug in planter.in_function(node))
    return list({hashlib.sha256(bug.planted_in(source)).digest(): bug for bug in bugs}.values())


def _logic_in(node: ast.AST) -> Iterator[ast.AST]:
    """What runs when the function does, less the wording of its messages."""
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns", "decorator_list") or (field == "args" and isinstance(node, Function)):
            continue
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and not isinstance(child, Function | ast.Raise | ast.JoinedStr):
                yield child
                yield from _logic_in(child)


class _Planter:
    def __init__(self, path: str, source: bytes) -> None:
        self._path = path
        self._source = source
        self._line_starts = [0, *itertools.accumulate(map(len, source.splitlines(keepends=True)))]

    def in_function(self, function: Function) -> Iterator[Bug]:
        parameters = [argument.arg for argument in function.args.args if argument.arg not in ("self", "cls")]
        for node in (function, *_logic_in(function)):
            yield from self._wrong_logic(node)
            yield from self._forgotten_statements(node)
            if isinstance(node, ast.Call):
                yield from self._wrong_call(node, parameters)

    def _wrong_logic(self, node: ast.AST) -> Iterator[Bug]:
        match node:
            case (
                ast.Compare(left=left, ops=[op], comparators=[right])
                | ast.BinOp(left=left, op=op, right=right)
                | ast.BoolOp(op=op, values=[left, right, *_])
                | ast.AugAssign(target=left, op=op, value=right)
            ) if type(op) in _OPERATORS:
                old, new = _OPERATORS[type(op)]
                start = self._source.find(old.encode(), self._end(left), self._start(right))
                if start >= 0:
                    yield Bug(self._path, start, start + len(old), new)
            case ast.UnaryOp(op=ast.Not()):
                yield self._replace(node, self._text(node).removeprefix("not").lstrip())
            case ast.If(test=test) | ast.IfExp(test=test) if isinstance(test, ast.Name | ast.Attribute | ast.Call):
                yield self._replace(test, f"not {self._text(test)}")
            case ast.Constant(value=bool(value)):
                yield self._replace(node, str(not value))
            case ast.Constant(value=int(value)):
                yield self._replace(node, str(0 if value == 1 else value + 1))
            case ast.Break():
                yield self._replace(node, "continue")
            case ast.Continue():
                yield self._replace(node, "break")

    def _wrong_call(self, call: ast.Call, parameters: list[str]) -> Iterator[Bug]:
        match call.func:
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _TWIN_OF:
                end = self._end(call.func)
                yield Bug(self._path, end - len(name), end, _TWIN_OF[name])
        for first, second in itertools.pairwise(call.args):
            if isinstance(first, ast.Name) and isinstance(second, ast.Name) and first.id != second.id:
                between = self._source[self._end(first) : self._start(second)].decode()
                yield Bug(self._path, self._start(first), self._end(second), second.id + between + first.id)
        for argument in call.args:
            if isinstance(argument, ast.Name) and argument.id in parameters and len(parameters) > 1:
                yield self._replace(argument, parameters[parameters.index(argument.id) - 1])

    def _forgotten_statements(self, node: ast.AST) -> Iterator[Bug]:
        body = getattr(node, "body", None)
        for statement in body if isinstance(body, list) and len(body) > 1 else ():
            match statement:
                case ast.Expr(value=ast.Call()) | ast.AugAssign() | ast.Assign(targets=[ast.Subscript()]):
                    assert statement.end_lineno
                    lines = self._line_starts[statement.lineno - 1], self._line_starts[statement.end_lineno]
                    yield Bug(self._path, *lines, "")

    def _replace(self, node: Located, text: str) -> Bug:
        return Bug(self._path, self._start(node), self._end(node), text)

    def _text(self, node: Located) -> str:
        return self._source[self._start(node) : self._end(node)].decode(errors="replace")

    def _start(self, node: Located) -> int:
        return self._line_starts[node.lineno - 1] + node.col_offset

    def _end(self, node: Located) -> int:
        assert node.end_lineno and node.end_col_offset is not None
        return self._line_starts[node.end_lineno - 1] + node.end_col_offset
