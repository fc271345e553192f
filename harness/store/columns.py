"""Reads a few columns of a step's file, for readers that need no whole samples."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.store.parquet import naming_damage


def read_columns(path: Path, names: list[str]) -> dict[str, pa.ChunkedArray]:
    """Leaves out those that the file's format lacks, and all if the file is gone, as older steps' tokens go."""
    try:
        with naming_damage(path):
            file = pq.ParquetFile(path)
            table = file.read([name for name in names if name in file.schema_arrow.names], use_threads=False)
    except FileNotFoundError:
        return {}
    return dict(zip(table.column_names, table.columns, strict=True))
