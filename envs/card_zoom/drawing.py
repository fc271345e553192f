"""The two pictures of a task, as data URLs."""

import random

from PIL import Image, ImageDraw, ImageFont
from verifiers.v1.utils.image import image_data_url

COLOURS = {
    "red": "#e01b1b",
    "green": "#1fa62c",
    "blue": "#1c4fe0",
    "yellow": "#ffe014",
    "purple": "#8b1fc4",
    "orange": "#ff8a0d",
}
SIDE = 256


def table(colour: str, seed: int) -> str:
    """Four cards from afar, of which one has a colour. Their print is only lines."""
    rng = random.Random(seed)
    image = Image.new("RGB", (SIDE, SIDE), "white")
    draw = ImageDraw.Draw(image)
    for place, fill in enumerate(rng.sample([COLOURS[colour], *["#dddddd"] * 3], 4)):
        left, top = (half * SIDE // 2 + rng.randint(4, 16) for half in divmod(place, 2))
        draw.rounded_rectangle((left, top, left + 108, top + 108), 10, fill)
        draw.line((left + 44, top + 54, left + 64, top + 54), "#555555", 2)
    return image_data_url(image)


def close_up(text: str) -> str:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(image).text((SIDE / 2, SIDE / 2), text, "black", ImageFont.load_default(100), anchor="mm")
    return image_data_url(image)
