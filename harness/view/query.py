"""What an address asks for."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, urlencode

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Count = Annotated[int, Field(ge=0, lt=2**31)]
Place = Annotated[str, Field(pattern=r"^[0-9]{1,9}:[0-9]{1,9}:(train|eval)(:-?[0-9]{1,19}:-?[0-9]{1,19})?$")]
"""A side of a comparison is RUN:STEP:MODE, and one rollout has :GROUP:INDEX after that."""


class BadRequest(Exception):
    """A page that cannot be shown, with its HTTP status."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Query(BaseModel):
    """A filter that is None lets all through."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    run: Count = 0
    step: Count | None = None
    mode: Literal["train", "eval"] | None = None
    env: str | None = None
    agent: str | None = None
    fate: str | None = None
    status: str | None = None
    cause: str | None = None
    error: str | None = None
    task: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    text: str | None = None
    after: int | None = Field(default=None, gt=-(2**63), lt=2**63)
    """Where the page before ended."""
    group: int | None = None
    index: int | None = None
    branch: Count | None = None
    turn: Count | None = None
    """It counts from 1, as the pages do."""
    conversation: Count | None = None
    digest: str | None = None
    a: Place | None = None
    b: Place | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls.model_validate(dict(parse_qsl(text)))
        except ValidationError as error:
            fault = error.errors()[0]
            raise BadRequest(400, f"{fault['loc'][0]} = {fault['input']!r}: {fault['msg']}.") from None

    def link(self, page: str, **changes: Any) -> str:
        """Links to the first page of this query, with `changes`."""
        return link(page, **self.model_dump() | {"after": None} | changes)


def link(page: str, **query: Any) -> str:
    return f"/{page}?{urlencode({name: value for name, value in query.items() if value is not None})}"
