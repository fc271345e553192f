"""Structured output. The model is shown the schema and samples freely, as a grammar would change its logprobs."""

import json
from typing import Any, NamedTuple

import verifiers.v1 as vf
from verifiers.v1.types import content_text


class OutputFormat(NamedTuple):
    """This is the form in which an agent asks for a reply. JSON mode has no `schema`, and takes any object."""

    schema: dict[str, Any] | None = None
    description: str | None = None

    @property
    def instruction(self) -> str:
        parts = ["Give your final answer as one JSON object, with no code fence and no other text."]
        if self.schema is not None:
            parts = [
                "Give your final answer as JSON, with no code fence and no other text. It must fit this JSON schema:",
                json.dumps(self.schema, ensure_ascii=False),
            ]
        return "\n".join([*parts, self.description] if self.description else parts)

    def is_met_by(self, text: str) -> bool:
        return fits(text, {"type": "object"} if self.schema is None else self.schema)


class ShownFormats:
    """A format goes into the system message, so that an agent that asks for it on every turn stays in one branch."""

    def __init__(self) -> None:
        self._before: dict[str, vf.Messages] = {}
        """By the text of each system message that was made here, what stood in its place."""

    def shown_in(self, messages: vf.Messages, asked: OutputFormat | None) -> vf.Messages:
        """In a dialogue an agent is handed its last prompt, so the format of that one is taken out first."""
        if self._before and messages[0].role == "system":
            messages = self._before.get(content_text(messages[0].content), messages[:1]) + messages[1:]
        if asked is None:
            return messages
        system = [first for first in messages[:1] if first.role == "system"]
        text = "\n\n".join([*(content_text(each.content) for each in system), asked.instruction])
        self._before[text] = list(system)
        return [vf.SystemMessage(content=text), *messages[len(system) :]]


def format_in(body: dict[str, Any]) -> tuple[str, object]:
    """Finds the field in which a request, in any dialect, asks for a format. Returns its name and its value."""
    for table in ("text", "output_config"):
        if isinstance(body.get(table), dict) and body[table].get("format") is not None:
            return f"{table}.format", body[table]["format"]
    return "response_format", body.get("response_format")


def read_format(asked: object) -> OutputFormat | None:
    """Returns None for plain text. Raises a `ValueError` for what is no format."""
    match asked:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return OutputFormat()
        case {"type": "json_schema", "json_schema": dict(spec)}:  # Chat completions nest it.
            return read_format(spec | {"type": "json_schema"})
        case {"type": "json_schema", "schema": dict(schema), **others}:
            description = others.get("description")
            return OutputFormat(schema, description if isinstance(description, str) else None)
    raise ValueError('must be of the type "text" or "json_object", or of the type "json_schema" with a `schema`')


def fits(text: str, schema: dict[str, Any]) -> bool:
    """Says whether `text` is JSON that fits the schema. Any JSON fits a schema that cannot be applied."""
    import jsonschema  # Here, as only a failing run needs it.
    import referencing

    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    try:
        kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        # With a registry of its own, it fetches no reference.
        return kind(schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER).is_valid(value)
    except Exception:  # A broken schema raises all kinds.
        return True
