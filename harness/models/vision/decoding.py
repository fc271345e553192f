"""From a data URL to the pixels that a person would see. Nothing is ever fetched."""

import base64
import io
import warnings

from PIL import ExifTags, Image

from harness.config.schema import VisionConfig
from harness.errors import BadImage
from harness.models.vision.urls import base64_of
from harness.runtime.error_text import describe

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Some of Pillow's others start programs."""

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""Each undoes one of EXIF's orientations."""

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `vision.max_pixels` decides.


def decode(url: str, limits: VisionConfig) -> Image.Image:
    """Upright and in RGB, with white behind what is transparent. Of an animation, the first frame."""
    encoded = base64_of(url)
    size = len(encoded.rstrip("=")) * 3 // 4
    if size > limits.max_bytes:
        raise BadImage(f"an image has {size:,} bytes, and vision.max_bytes is {limits.max_bytes:,}")
    try:
        image = Image.open(io.BytesIO(base64.b64decode(encoded)), formats=FORMATS)
        if image.width * image.height <= limits.max_pixels:  # So far, only its header has been read.
            return _as_rgb(_upright(image))
    except Image.UnidentifiedImageError:
        raise BadImage(f"an image's {size:,} bytes are none of {', '.join(FORMATS)}") from None
    except Exception as error:  # Decoders raise all kinds.
        raise BadImage(f"an image cannot be read: {describe(error)[:200]}") from None
    raise BadImage(
        f"an image has {image.width:,} x {image.height:,} pixels, and vision.max_pixels is {limits.max_pixels:,}"
    )


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` writes all the tags anew, and so raises on any that a camera gave the wrong type."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    for number, turn in _TURNS.items():
        if orientation in (number, str(number), bytes([number])):  # That tag may have the wrong type too.
            return image.transpose(turn)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # `convert` would clip it, to nearly all white.
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Or a copy that is saved for a server might be turned or blended once more.
    return image
