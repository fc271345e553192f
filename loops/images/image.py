"""An image is its layers and its config. A source is what one is made from."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import verifiers.v1 as vf
from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.alias_generators import to_pascal

from loops.images.layers import Layer, Stack
from loops.linux.ids import HOW_TO_GET_IDS, host_ids

T = TypeVar("T")
_Words = Annotated[list[T], BeforeValidator(lambda value: list(value or ()))]


class ImageError(vf.SandboxError):
    """An image cannot be had, or cannot be run on this host."""


class Healthcheck(BaseModel):
    """Its times are in nanoseconds, and 0 stands for Docker's default."""

    model_config = ConfigDict(alias_generator=to_pascal)
    test: _Words[str] = []
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    retries: int = 0


class ImageSettings(BaseModel):
    """These are the fields of an image's config that concern a box.

    `Cmd` is replaced, as Harbor does. `ExposedPorts`, `Labels` and `StopSignal` change nothing inside a container.
    """

    model_config = ConfigDict(alias_generator=to_pascal)
    user: str = ""
    env: _Words[str] = []
    working_dir: str = ""
    entrypoint: _Words[str] = []
    volumes: _Words[str] = []
    shell: _Words[str] = []
    healthcheck: Healthcheck | None = None

    @property
    def variables(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.env if "=" in pair)


@dataclass(frozen=True, kw_only=True)
class Image:
    """This is an image in the cache."""

    config: str
    """It is JSON, as the OCI specifies."""
    layers: list[Layer]
    """They are in order from the base."""

    @property
    def settings(self) -> ImageSettings:
        return ImageSettings.model_validate(json.loads(self.config).get("config") or {})

    @property
    def why_unusable(self) -> str | None:
        remedy = "the image cache must be on a local disk, and your ids must reach that far"
        if lost := next((layer.lost_owner for layer in self.layers if layer.lost_owner), None):
            return f"{lost}, and {remedy if host_ids().has_several else HOW_TO_GET_IDS}"
        if needs_ids(user := self.settings.user):
            return f"it runs as {user}, and {HOW_TO_GET_IDS}"
        return None


def needs_ids(account: str | None) -> bool:
    """Says whether this host has too few ids for `USER[:GROUP]`."""
    return not host_ids().has_several and not set((account or "").split(":")) <= {"", "0", "root"}


class Source(ABC):
    """A source is a registry's name, an archive, a root folder or a Dockerfile."""

    is_built = False
    """A built image is known by its stamp and its bases, wherever its files lie."""
    is_stamped_once = False
    """This is true if the stamp takes too long to read for every rollout."""

    has_network = False
    """A build with one replaces a build without, whose downloads may have failed unseen."""

    def __init__(self, name: str, key: str) -> None:
        """Tasks call it `name`. Sources with the same `key` are the same."""
        self.name = name
        self.key = key

    @abstractmethod
    def check_programs(self) -> None:
        """Raises `UsageError` if one that `make` needs is missing."""

    @abstractmethod
    def stamp(self) -> str:
        """Returns what changes when the source does. It is empty for a registry, and for a file that is gone."""

    @property
    def progress(self) -> str:
        """This says what `make` is at, if the bytes that it has written do not."""
        return ""

    def bases(self) -> Sequence["Source"]:
        return ()

    @abstractmethod
    async def make(self, work: Path, stack: Stack, bases: Sequence[Image]) -> dict[str, Any]:
        """Puts the image's layers on `stack`, and returns its config. It may use the folder `work`."""
