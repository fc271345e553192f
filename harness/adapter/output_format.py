"""Structured output. The model is shown the schema and samples freely, as a grammar would change its logprobs."""

import json
from typing import Any, NamedTuple

import verifiers.v1 as vf
from verifiers.v1.types import content_text


class OutputFormat(NamedTuple):
    """This is the form in which an agent asks for a reply. JSON mode has no `schema`, and takes any object."""

    schema: dict[str, Any] | None = None
    description: str | None = None

    def shown_in(self, messages: vf.Messages) -> vf.Messages:
        """It goes into the system message, so that an agent that asks for it on every turn stays in one branch."""
        parts = ["Give your final answer as one JSON object, with no code fence and no other text."]
        if self.schema is not None:
            parts = [
                "Give your final answer as JSON, with no code fence and no other text. It must fit this JSON schema:",
                json.dumps(self.schema, ensure_ascii=False),
            ]
        text = "\n".join([*parts, self.description] if self.description else parts)
        first, *others = messages
        if first.role != "system":
            return [vf.SystemMessage(content=text), *messages]
        return [vf.SystemMessage(content=f"{content_text(first.content)}\n\n{text}"), *others]

    def is_met_by(self, text: str) -> bool:
        return fits(text, {"type": "object"} if self.schema is None else self.schema)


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
