"""Stored images, for a browser."""

import base64
import binascii

from harness.store import parquet
from harness.store.image_file import REFERENCE
from harness.view.query import BadRequest, Query
from harness.view.run import Run

_KINDS = ("image/png", "image/jpeg", "image/webp", "image/gif")
"""None of them can hold a script. Whatever else a URL claims is sent as the first: a browser goes by the bytes."""


def image_of(run: Run, query: Query) -> tuple[bytes, str]:
    """Returns its bytes and its type."""
    if query.step is None or query.mode is None or query.digest is None:
        raise BadRequest(400, "An image's address needs its step, mode and digest.")
    url = parquet.open_images(run.part(query.step, query.mode)).url(REFERENCE + query.digest)
    head, _, encoded = url.partition(",")
    if url.startswith(REFERENCE):
        raise BadRequest(404, f"Step {query.step} has no such image.")
    try:
        return base64.b64decode(encoded), next((kind for kind in _KINDS if kind in head), _KINDS[0])
    except binascii.Error:
        raise BadRequest(404, "This image's base64 is broken.") from None
