"""The second look, as a tool."""

import verifiers.v1 as vf
from mcp.types import ImageContent

from card_zoom.drawing import close_up


class CardData(vf.TaskData):
    colour: str
    number: int
    blank: bool

    def zoomed(self, colour: str) -> str | None:
        """None if no card has that colour."""
        if colour.strip().lower() != self.colour:
            return None
        return close_up("" if self.blank else str(self.number))


class Looked(vf.State):
    colours: list[str] = []  # noqa: RUF012 (pydantic copies defaults)


class Zoom(vf.Toolset[vf.ToolsetConfig, Looked]):
    TOOL_PREFIX = "card"

    async def setup_task(self, task: CardData) -> None:
        self._card = task

    @vf.tool
    async def zoom(self, colour: str) -> ImageContent | str:
        """Look closely at the card of this colour."""
        self.state.colours = [*self.state.colours, colour]
        if (url := self._card.zoomed(colour)) is None:
            return "No card has that colour."
        return ImageContent(type="image", data=url.partition(",")[2], mime_type="image/png")


if __name__ == "__main__":
    Zoom.run()
