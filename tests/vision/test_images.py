"""From a file as people save it to a model's tokens and pixels."""

import base64
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from harness.chat.format import ChatFormat
from harness.config.schema import RendererConfig, VisionConfig
from harness.errors import BadImage
from harness.models.files import load_tokenizer, model_folder
from harness.models.vision import processing
from harness.models.vision.decoding import decode
from harness.models.vision.encoder import ImageEncoder
from harness.testing import stub_model
from tests.helpers.seeing import SMOLVLM, as_url, noise, opened, part, text

LIMITS = VisionConfig()
CLEAN = noise(0, 40, 24)
GREY = CLEAN.convert("L")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return as_url(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)


def in_lines(url):
    head, _, data = url.partition(",")
    return f"{head},{base64.encodebytes(base64.b64decode(data)).decode()}"


def claiming(width, height):
    """A small PNG whose header has that size."""
    raw = base64.b64decode(as_url(CLEAN).partition(",")[2])
    header = b"IHDR" + struct.pack(">II", width, height) + raw[24:29]
    return (
        "data:image/png;base64,"
        + base64.b64encode(raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:]).decode()
    )


SAVED = {
    "with opaque alpha": (as_url(CLEAN.convert("RGBA")), CLEAN),
    "turned by its EXIF": (turned(), CLEAN),
    "lossless WebP": (as_url(CLEAN, "WEBP", lossless=True), CLEAN),
    "under another type": (as_url(CLEAN).replace("image/png", "application/octet-stream"), CLEAN),
    "with base64 in lines": (in_lines(as_url(CLEAN)), CLEAN),
    "16 bits of grey": (as_url(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY),
    "an animation": (as_url(GREY, "GIF", save_all=True, append_images=[noise(1, 40, 24)]), GREY),
    "transparent": (as_url(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), Image.new("RGB", (4, 4), "white")),
    "a transparent colour": (as_url(Image.new("P", (4, 4)), transparency=0), Image.new("RGB", (4, 4), "white")),
    "CMYK": (as_url(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), Image.new("RGB", (8, 8), "red")),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_pixels_that_they_see(name):
    url, seen = SAVED[name]
    assert np.array_equal(decode(url, LIMITS), seen.convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("odd", ["XResolution as text", "Make as a number", "Orientation as text"])
def test_a_jpeg_with_a_tag_of_the_wrong_type_is_turned_upright(orientation, odd):
    def jpeg(*tags):
        entries = b"".join(struct.pack("<HHI4s", *tag) for tag in sorted(tags))
        head = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags))
        return as_url(CLEAN, "JPEG", exif=head + entries + bytes(4))

    sound = (0x0112, 3, 1, bytes([orientation]))
    tags = {
        "XResolution as text": [sound, (0x011A, 2, 3, b"72")],
        "Make as a number": [sound, (0x010F, 11, 1, struct.pack("<f", 1.5))],
        "Orientation as text": [(0x0112, 2, 2, str(orientation).encode())],
    }
    assert np.array_equal(decode(jpeg(*tags[odd]), LIMITS), ImageOps.exif_transpose(opened(jpeg(sound))))


@pytest.mark.parametrize(
    ("url", "limits", "says"),
    [
        (as_url(CLEAN)[:2002], {}, "cannot be read"),
        ("data:image/png;base64,", {}, "0 bytes are none of PNG"),
        ("data:image/png;base64,A", {}, "cannot be read"),
        (as_url(CLEAN, "EPS"), {}, "none of PNG"),
        ("data:image/svg+xml;base64," + base64.b64encode(b"<svg/>").decode(), {}, "none of PNG"),
        ("data:image/svg+xml,<svg/>", {}, "must be a base64"),
        (as_url(CLEAN), {"max_pixels": 959}, "40 x 24 pixels, and vision.max_pixels is 959"),
        (as_url(CLEAN), {"max_bytes": 1000}, "vision.max_bytes is 1,000"),
        (claiming(10_000, 10_000), {}, "10,000 x 10,000 pixels"),
        (claiming(10**6, 10**6), {}, "1000000000000 pixels"),
    ],
    ids=lambda value: str(value)[-20:],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_says_what_is_wrong(url, limits, says):
    with pytest.raises(BadImage, match=says):
        decode(url, VisionConfig(**limits))


@given(width=st.integers(3, 600), height=st.integers(3, 600), cap=st.sampled_from([None, 4, 9, 50]))
def test_a_server_has_no_resizing_left_to_do(width, height, cap):
    model = stub_model(vision=True)
    processor = ImageEncoder(model, VisionConfig(image_tokens=cap)).processor()
    url = as_url(noise(0, width, height))
    expansion = processor.expansion(url)
    served = opened(expansion.served_url)
    stock = transformers.Qwen2VLImageProcessorPil.from_pretrained(model)([served], return_tensors="np")
    _, rows, columns = stock["image_grid_thw"][0]
    assert served.size == (columns * 16, rows * 16)
    assert (len(expansion.ids), expansion.width) == (rows * columns // 4, columns // 2)
    assert np.array_equal(stock["pixel_values"], processor.pixels(url).arrays["pixel_values"])
    if cap == 50 and max(width, height) < 40 * min(width, height):
        assert len(expansion.ids) <= cap


@pytest.mark.slow
@pytest.mark.parametrize(("size", "cap", "tiles"), [((640, 200), None, 9), ((300, 900), 400, 3), ((500, 500), 64, 1)])
def test_smolvlm_gets_the_ids_of_its_own_processor(size, cap, tiles):
    edge = {None: 2048, 400: 1024, 64: 512}[cap]
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(model_folder(SMOLVLM), size={"longest_edge": edge})
    stock = transformers.Idefics3Processor(images, load_tokenizer(SMOLVLM), image_seq_len=64)
    shown = [noise(0, *size), noise(1, *size)]
    messages = [
        {"role": "user", "content": [part(as_url(shown[0])), text("What?")]},
        {"role": "assistant", "content": "Noise"},
        {"role": "user", "content": [text("And "), part(as_url(shown[1]))]},
    ]
    prompt = ChatFormat(SMOLVLM, RendererConfig(), VisionConfig(image_tokens=cap)).prompt_now(messages, None)
    for message in messages[::2]:
        message["content"] = [{"type": "image"} if "image_url" in each else each for each in message["content"]]
    written = load_tokenizer(SMOLVLM).apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert list(prompt.ids) == list(stock(text=written, images=[shown], add_special_tokens=False)["input_ids"][0])
    assert prompt.ids.count(49190) == 2 * tiles * 64


def test_an_image_that_many_ask_for_at_once_is_decoded_once(monkeypatch):
    decoded = []
    monkeypatch.setattr(processing, "decode", lambda *args: decoded.append(1) or decode(*args))
    processor = ImageEncoder(stub_model(vision=True), LIMITS).processor()
    url = as_url(noise(0, 900, 900))
    with ThreadPoolExecutor(8) as threads:
        assert len({each.digest for each in threads.map(processor.expansion, [url] * 16)}) == 1
    assert len(decoded) == 1
