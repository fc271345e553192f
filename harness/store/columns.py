"""Reads a few columns of a step's file, for readers that need no whole samples."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.errors import UsageError
from harness.runtime.error_text import describe


def read_columns(path: Path, names: list[str]) -> dict[str, pa.ChunkedArray]:
    """Leaves out those that the file's format lacks, and all if the file is gone, as older steps' tokens go."""
    try:
        file = pq.ParquetFile(path)
        table = file.read([name for name in names if name in file.schema_arrow.names], use_threads=False)
    except FileNotFoundError:
        return {}
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"{path} is damaged: restore it, or move it away ({describe(error)})") from None
    return dict(zip(table.column_names, table.columns, strict=True))
