"""A streaming writer of a directory of Parquet tables, in which `cells` is GeoParquet."""

import json
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

# A null CRS declares the coordinates undefined; without the key they would be degrees.
_GEOPARQUET_METADATA = {
    "version": "1.1.0",
    "primary_column": "outline_px",
    "columns": {"outline_px": {"encoding": "WKB", "geometry_types": ["Polygon"], "crs": None}},
}

type ConstantColumns = Mapping[str, str | int | None]
"""Values that apply to all rows of a slide. None is a missing string."""


def add_constant_columns(
    table: pa.Table, leading_columns: ConstantColumns, trailing_columns: ConstantColumns
) -> pa.Table:
    """Return `table` between these columns. A name that is taken gets the prefix `cohort_`."""
    for index, (name, value) in enumerate([*leading_columns.items(), *trailing_columns.items()]):
        while name in table.column_names:
            name = f"cohort_{name}"
        column = pa.repeat(pa.scalar(value, pa.string() if value is None else None), len(table))
        column_index = index if index < len(leading_columns) else table.num_columns
        table = table.add_column(column_index, name, column)
    return table


class ParquetDirectoryWriter:
    """Appends rows to `directory`/NAME.parquet. Call `close` to complete the files."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._writers: dict[str, parquet.ParquetWriter] = {}

    def append_table(self, name: str, table: pa.Table) -> None:
        """Add the rows of `table`, which must have the schema of earlier rows of `name`."""
        if name not in self._writers:
            schema = table.schema
            if name == "cells":
                schema = schema.with_metadata({"geo": json.dumps(_GEOPARQUET_METADATA)})
            self._writers[name] = parquet.ParquetWriter(self._directory / f"{name}.parquet", schema)
        self._writers[name].write_table(table)

    def close(self) -> None:
        """Write the footer of each file."""
        for writer in self._writers.values():
            writer.close()
