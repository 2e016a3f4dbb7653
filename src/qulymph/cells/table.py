"""Columnar storage of segmented nuclei."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow

MEASUREMENTS = (
    "Area µm^2",
    "Perimeter µm",
    "Circularity",
    "Solidity",
    "Elongation",
    "Haematoxylin mean",
    "Haematoxylin SD",
    "Eosin mean",
    "Chromatin texture",
)

_STORED_NAMES = {
    "centres_um": "centres_um",
    "vertices_um": "vertices_um",
    "offsets": "starts",
    "measurements": "measurements",
    "features": "features",
}
"""The key of each required `CellTable` field in cache entries."""
_OPTIONAL_ARRAYS = "coarse_probabilities", "rule_types"
_OPTIONAL_COLUMNS = "type_names", *_OPTIONAL_ARRAYS


class CellType(NamedTuple):
    """A cell class and its RGB display colour."""

    name: str
    colour: tuple[int, int, int]


@dataclass
class CellTable:
    """N nuclei. Positions are (x, y) in microns in the slide's frame.

    The polygon of cell i is `vertices_um[offsets[i]:offsets[i + 1]]`; its first vertex is not
    repeated at the end.
    """

    centres_um: NDArray[np.float64]
    """(N, 2)."""
    vertices_um: NDArray[np.float32]
    """(V, 2), relative to the cell's centre, so that float32 suffices anywhere on a large slide."""
    offsets: NDArray[np.int64]
    """(N + 1,) indices into `vertices_um`."""
    measurements: NDArray[np.float32]
    """(N, len(MEASUREMENTS))."""
    features: NDArray[np.float16]
    """(N, F) network features, from which a cell classifier is trained without reading pixels."""
    type_names: NDArray[np.str_] | None = None
    """(N,) cell type names; None until `with_types` sets them."""
    coarse_probabilities: NDArray[np.float16] | None = None
    """(N, len(COARSE_TYPES)); None if the segmenter predicts no coarse types."""
    rule_types: NDArray[np.uint8] | None = None
    """(N,) indices into RULE_BASED_TYPES, before any training or correction.

    They depend on the slide's lymphocyte reference, so `SlideAnalysis` sets them.
    """

    def __len__(self) -> int:
        return len(self.centres_um)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Build a table from the output of `to_arrays`. Other keys of `arrays` are ignored."""
        columns = {field: arrays[key] for field, key in _STORED_NAMES.items()}
        return cls(**columns, **{name: arrays[name] for name in _OPTIONAL_ARRAYS if name in arrays})

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the columns under their cache keys, without `type_names`."""
        arrays = {key: getattr(self, field) for field, key in _STORED_NAMES.items()}
        return arrays | self._get_columns(_OPTIONAL_ARRAYS)

    def _get_columns(self, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Return those of the optional columns `names` that are set."""
        return {name: column for name in names if (column := getattr(self, name)) is not None}

    def to_arrow(self, mpp: NDArray[np.float64] | float | None = None) -> pyarrow.Table:
        """Return an Arrow table with one row per cell.

        The columns are `type` (if `type_names` is set), `x_um`, `y_um`, the patch's `column` and
        `row`, MEASUREMENTS, `outline_um` (WKB) and `features`. If the slide's pixel size `mpp` is
        given, `x_px` and `y_px` are added and `outline_px` replaces `outline_um`.
        """
        from qulymph.cells.arrow import build_arrow_table

        return build_arrow_table(self, mpp)

    def to_polygons_um(self) -> NDArray[np.object_]:
        """Return (N,) shapely polygons in microns in the slide's frame."""
        return build_polygons(self.get_slide_vertices_um(), self.offsets)

    def with_types(self, type_names: NDArray[np.str_]) -> Self:
        """Return a table that shares this one's columns and has the (N,) `type_names`."""
        return replace(self, type_names=type_names)

    def get_measurement(self, name: str) -> NDArray[np.float32]:
        """Return the (N,) column of `name`, which is one of MEASUREMENTS."""
        return self.measurements[:, MEASUREMENTS.index(name)]

    def get_rule_types(self) -> NDArray[np.uint8]:
        """Return `rule_types`. Raises ValueError if the cells are not from a `SlideAnalysis`."""
        if self.rule_types is None:
            raise ValueError("rule_types is None; load the cells from a SlideAnalysis.")
        return self.rule_types

    def get_slide_vertices_um(self) -> NDArray[np.float64]:
        """Return the (V, 2) vertices in microns in the slide's frame."""
        centres_um = np.repeat(self.centres_um, np.diff(self.offsets), axis=0)
        return np.asarray(centres_um + self.vertices_um, np.float64)

    def select(self, mask: NDArray[np.bool_]) -> CellTable:
        """Return the cells at which the (N,) `mask` is true."""
        if mask.all():
            return self
        vertex_counts = np.diff(self.offsets)
        optional_columns = self._get_columns(_OPTIONAL_COLUMNS)
        # `compress` is several times as fast as boolean indexing of rows.
        return CellTable(
            self.centres_um.compress(mask, 0),
            self.vertices_um.compress(mask.repeat(vertex_counts), 0),
            np.r_[0, vertex_counts[mask].cumsum()],
            self.measurements.compress(mask, 0),
            self.features.compress(mask, 0),
            **{name: column.compress(mask, 0) for name, column in optional_columns.items()},
        )


def compute_equivalent_diameter(area: float) -> float:
    """Return the diameter of the circle that has `area`, in the corresponding unit of length."""
    return 2 * math.sqrt(area / math.pi)


def build_polygons(
    vertices: NDArray[np.float64], offsets: NDArray[np.int64]
) -> NDArray[np.object_]:
    """Return (N,) shapely polygons from (V, 2) `vertices` and (N + 1,) `offsets` into them."""
    polygon_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    boundaries = shapely.linearrings(vertices, indices=polygon_indices)
    return np.asarray(shapely.polygons(boundaries) if len(polygon_indices) else [], object)


def concatenate_cells(tables: Sequence[CellTable]) -> CellTable:
    """Return the rows of all `tables` in order. An optional column is kept if all have it."""
    if not tables:
        return CellTable(
            np.empty((0, 2)),
            np.empty((0, 2), np.float32),
            np.zeros(1, np.int64),
            np.empty((0, len(MEASUREMENTS)), np.float32),
            np.empty((0, 0), np.float16),
            type_names=np.empty(0, np.str_),
            rule_types=np.empty(0, np.uint8),
        )
    vertex_counts = np.concatenate([np.diff(table.offsets) for table in tables])
    optional_columns = {
        name: np.concatenate([getattr(table, name) for table in tables])
        for name in _OPTIONAL_COLUMNS
        if all(getattr(table, name) is not None for table in tables)
    }
    return CellTable(
        np.concatenate([table.centres_um for table in tables]),
        np.concatenate([table.vertices_um for table in tables]),
        np.r_[0, vertex_counts.cumsum()],
        np.concatenate([table.measurements for table in tables]),
        np.concatenate([table.features for table in tables]),
        **optional_columns,
    )
