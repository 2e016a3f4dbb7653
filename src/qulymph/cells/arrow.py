"""Conversion of cells to Arrow tables. It is a separate module so that pyarrow loads on demand."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from qulymph.cells.table import MEASUREMENTS
from qulymph.slides.tiling import PATCH_UM

if TYPE_CHECKING:
    from qulymph.cells.table import CellTable


def to_vector_array(rows: NDArray[np.floating]) -> pa.Array:
    """Convert (N, F) `rows` to N fixed-size lists of float32."""
    row_count, width = rows.shape
    if not row_count:
        return pa.array([], pa.list_(pa.float32(), width))
    return pa.FixedSizeListArray.from_arrays(rows.astype(np.float32).ravel(), width)


def build_arrow_table(cells: CellTable, mpp: NDArray[np.float64] | float | None) -> pa.Table:
    """Return the table that `CellTable.to_arrow` describes."""
    columns: dict[str, Any] = {}
    if cells.type_names is not None:
        columns["type"] = cells.type_names
    if mpp is not None:
        columns["x_px"], columns["y_px"] = (cells.centres_um / mpp).T
    columns["x_um"], columns["y_um"] = cells.centres_um.T
    columns["column"], columns["row"] = (cells.centres_um // PATCH_UM).astype(np.int64).T
    columns |= zip(MEASUREMENTS, cells.measurements.T, strict=True)
    polygons_um = cells.to_polygons_um()
    if mpp is None:
        columns["outline_um"] = pa.array(shapely.to_wkb(polygons_um), pa.binary())
    else:
        polygons_px = shapely.transform(polygons_um, lambda points_um: points_um / mpp)
        columns["outline_px"] = pa.array(shapely.to_wkb(polygons_px), pa.binary())
    columns["features"] = to_vector_array(cells.features)
    return pa.table(columns)
