"""A step's images, as Parquet with one row group for each. In the token file, a reference stands for its data URL."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from harness.models.vision.urls import digest_of, is_data_url
from harness.runtime.strings import map_strings
from harness.store.files import atomically

T = TypeVar("T")

REFERENCE = "data:sha256,"
"""And then the digest of the URL."""
_SCHEMA = pa.schema({"digest": pa.string(), "url": pa.large_string()})


class ImageWriter:
    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        """By URL."""

    def add(self, url: str) -> str:
        """Returns its digest."""
        if url not in self.digests:
            self.digests[url] = digest_of(url)
        return self.digests[url]

    def take_from(self, value: T) -> T:
        """`value`, with references."""
        return map_strings(value, lambda text: REFERENCE + self.add(text) if is_data_url(text) else text)

    def write(self, path: Path) -> None:
        if self.digests:
            path.parent.mkdir(exist_ok=True)
            options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
            with atomically(path) as partial, pq.ParquetWriter(partial, _SCHEMA, **options) as file:
                for url, digest in self.digests.items():
                    file.write_table(pa.table([[digest], [url]], schema=_SCHEMA))


class ImageReader:
    """This puts stored images in the place of their references. Those that it does not have stay as they are."""

    def __init__(self, digests: Sequence[str] = (), url_at: Callable[[int], str] = str) -> None:
        self._rows = {REFERENCE + digest: row for row, digest in enumerate(digests)}
        self._url_at = functools.lru_cache(1024)(url_at)  # So that a group's samples share one copy.

    def url(self, reference: str) -> str:
        return self._url_at(self._rows[reference]) if reference in self._rows else reference

    def put_back(self, value: T) -> T:
        return map_strings(value, self.url) if self._rows else value
