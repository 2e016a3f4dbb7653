"""A streaming writer of AnnData's HDF5 format, with the keys that squidpy and scanpy expect.

The anndata package can only write a table that is entirely in memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from qulymph.cells.table import MEASUREMENTS
from qulymph.features.graphs import RADIUS_UM
from qulymph.interop.arrow_tables import build_empty_cell_table, get_pixel_size
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.pipeline.analysis import SlideAnalysis

_NUMERIC_COLUMNS = "cell", "corrected", "x_px", "y_px", "column", "row"
_INDEX_NAME = "_index"
_VALUES_PER_CHUNK = 2**15
_ENCODING_VERSIONS = {"anndata": "0.1.0", "dict": "0.1.0", "csr_matrix": "0.1.0"}
_DEFAULT_ENCODING_VERSION = "0.2.0"


def _set_encoding(element: Any, encoding: str, attributes: Mapping[str, Any] | None = None) -> Any:
    """Tag an HDF5 group or dataset with its AnnData `encoding`, and return it."""
    version = _ENCODING_VERSIONS.get(encoding, _DEFAULT_ENCODING_VERSION)
    element.attrs.update({"encoding-type": encoding, "encoding-version": version})
    element.attrs.update(attributes or {})
    return element


def _to_strings(values: Sequence[str]) -> NDArray[Any]:
    return np.array(values, h5py.string_dtype())


def _append_rows(group: h5py.Group, name: str, rows: NDArray[Any]) -> None:
    """Extend the dataset `name` along its first axis, creating it if necessary."""
    row_shape = rows.shape[1:]
    if name not in group:
        chunk_shape = _VALUES_PER_CHUNK // max(row_shape, default=1) + 1, *row_shape
        dataset = group.create_dataset(
            name, (0, *row_shape), rows.dtype, maxshape=(None, *row_shape), chunks=chunk_shape
        )
        _set_encoding(dataset, "string-array" if rows.dtype == object else "array")
    dataset = group[name]
    start = len(dataset)
    dataset.resize(start + len(rows), 0)
    dataset[start:] = rows


def _write_value(group: h5py.Group, name: str, value: Any) -> None:
    """Write a dictionary, a list of strings, a string or a number."""
    if isinstance(value, dict):
        subgroup = _set_encoding(group.create_group(name), "dict")
        for key, item in value.items():
            _write_value(subgroup, key, item)
    elif isinstance(value, list):
        _set_encoding(group.create_dataset(name, data=_to_strings(value)), "string-array")
    else:
        encoding = "string" if isinstance(value, str) else "numeric-scalar"
        _set_encoding(group.create_dataset(name, data=value), encoding)


class H5adWriter:
    """Writes one slide to an empty HDF5 file: call `append_table` repeatedly, then `finish`."""

    def __init__(self, file: h5py.File, analysis: SlideAnalysis, index_prefix: str = "") -> None:
        """`index_prefix` precedes the cell IDs in the index, to make them unique in a cohort."""
        self._file = _set_encoding(file, "anndata")
        self._analysis = analysis
        self._index_prefix = index_prefix
        self._obs = file.create_group("obs", track_order=True)
        self._obsm = _set_encoding(file.create_group("obsm"), "dict")
        self._obsp = _set_encoding(file.create_group("obsp"), "dict")
        self._distances = self._obsp.create_group("spatial_distances")
        _append_rows(self._distances, "indices", np.zeros(0, np.int32))
        _append_rows(self._distances, "data", np.zeros(0, np.float32))
        self._degrees: list[tuple[int, NDArray[np.int32]]] = []
        self._colours = {
            "type": dict(analysis.cell_types),
            "compartment": dict(analysis.compartments.classes),
        }
        self._categories = {column: list(colours) for column, colours in self._colours.items()}
        self._categories["coarse_type"] = list(COARSE_TYPES)
        self._codes: dict[str, list[NDArray[np.int16]]] = {}

    def append_table(self, name: str, table: pa.Table) -> None:
        """Add the next chunk from `iterate_cell_tables`, if it is of `cells` or `neighbours`."""
        if name == "cells":
            self._append_cells(table)
        elif name == "neighbours" and len(table):
            self._append_neighbours(table)

    def _append_cells(self, cells: pa.Table) -> None:
        cell_ids = cells["cell"].to_pylist()
        index = _to_strings([f"{self._index_prefix}{cell_id}" for cell_id in cell_ids])
        _append_rows(self._obs, _INDEX_NAME, index)
        for name in _NUMERIC_COLUMNS:
            _append_rows(self._obs, name, cells[name].to_numpy())
        for name, categories in self._categories.items():
            if name in cells.column_names:
                codes = compute.index_in(cells[name], pa.array(categories)).fill_null(-1)
                self._codes.setdefault(name, []).append(codes.to_numpy().astype(np.int16))
        _append_rows(self._file, "X", np.column_stack([cells[name] for name in MEASUREMENTS]))
        _append_rows(self._obsm, "spatial", np.column_stack([cells["x_um"], cells["y_um"]]))
        if len(cells):
            features = compute.list_flatten(cells["features"]).to_numpy()
            _append_rows(self._obsm, "features", features.reshape(len(cells), -1))

    def _append_neighbours(self, neighbours: pa.Table) -> None:
        cell_ids = neighbours["cell"].to_numpy()
        self._degrees.append((cell_ids[0], np.bincount(cell_ids - cell_ids[0]).astype(np.int32)))
        _append_rows(self._distances, "indices", neighbours["neighbour"].to_numpy())
        _append_rows(self._distances, "data", neighbours["distance_um"].to_numpy())

    def finish(
        self, constant_columns: Mapping[str, str | int | None], metadata: Mapping[str, str]
    ) -> None:
        """Complete the file, with `constant_columns` in `obs` and `metadata` in `uns`."""
        if "X" not in self._file:
            self._append_cells(build_empty_cell_table(self._analysis))
        cell_count = len(self._file["X"])
        self._finish_graph(cell_count)
        unstructured: dict[str, Any] = {**metadata, **get_pixel_size(self._analysis)}
        unstructured["spatial_neighbors"] = {
            "connectivities_key": "spatial_connectivities",
            "distances_key": "spatial_distances",
            "params": {"coord_type": "generic", "radius": RADIUS_UM},
        }
        for name, chunks in self._codes.items():
            codes = np.concatenate(chunks)
            # An unused category would give squidpy's statistics rows of NaN.
            used_codes = np.unique(codes[codes >= 0])
            categories = [self._categories[name][code] for code in used_codes]
            new_codes = np.where(codes < 0, -1, used_codes.searchsorted(codes))
            self._write_categorical(name, categories, new_codes.astype(np.int16))
            if colours := self._colours.get(name):
                hex_colours = [f"#{bytes(colours[category]).hex()}" for category in categories]
                unstructured[f"{name}_colors"] = hex_colours
        for name, value in constant_columns.items():
            key = name.replace("/", "_")  # HDF5's path separator.
            while key in self._obs or key == ".":
                key = f"cohort_{key}"
            if isinstance(value, int):
                _append_rows(self._obs, key, np.full(cell_count, value))
            else:
                codes = np.full(cell_count, 0 if value else -1, np.int8)
                self._write_categorical(key, [value] if value else [], codes)
        _write_value(self._file, "uns", unstructured)
        _write_value(self._file.create_group("var"), _INDEX_NAME, list(MEASUREMENTS))
        for frame in self._obs, self._file["var"]:
            column_names = _to_strings([name for name in frame if name != _INDEX_NAME])
            _set_encoding(frame, "dataframe", {"_index": _INDEX_NAME, "column-order": column_names})

    def _write_categorical(self, name: str, categories: list[str], codes: NDArray[Any]) -> None:
        group = _set_encoding(self._obs.create_group(name), "categorical", {"ordered": False})
        _write_value(group, "categories", categories)
        _append_rows(group, "codes", codes)

    def _finish_graph(self, cell_count: int) -> None:
        row_offsets = np.zeros(cell_count + 1, np.int64)
        for first_id, degrees in self._degrees:
            row_offsets[first_id + 1 : first_id + 1 + len(degrees)] = degrees
        _append_rows(self._distances, "indptr", row_offsets.cumsum())
        # The two matrices share their structure through hard links, and fill values take no space.
        connectivities = self._obsp.create_group("spatial_connectivities")
        for name in "indices", "indptr":
            connectivities[name] = self._distances[name]
        connectivities.create_dataset("data", (row_offsets.sum(),), np.float32, fillvalue=1)
        for matrix in self._distances, connectivities:
            _set_encoding(matrix, "csr_matrix", {"shape": (cell_count, cell_count)})
