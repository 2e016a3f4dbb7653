"""The files that transfer results to the plugin: the import manifest, and cells in binary columns.

QuPath takes ten times as long to parse the same cells from GeoJSON. A cell file is a sequence of
big-endian blocks. Each has three integers (cell count N, vertex count V, measurement count K), then
centres (N, 2), types (N), polygon offsets (N + 1), measurements (N, K) and vertices (V, 2), in
QuPath's full-resolution pixels. Cells that are counted but not loaded as objects are in blocks with
V = 0, which end after the types.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qulymph.cells.corrections import SAME_CELL_UM
from qulymph.cells.segmenters.imported import ImportedPolygons
from qulymph.cells.table import MEASUREMENTS, CellTable, CellType, build_polygons
from qulymph.storage.area_labels import NEOPLASTIC_FOLLICLE
from qulymph.storage.corrections import DEFAULT_CLASSES
from qulymph.storage.summary import SlideSummary
from qulymph.subtyping.no_call import TOO_CLOSE

CELLS_FILE = "cells.bin"
MANIFEST_FILE = "placement.json"
NUCLEI_FILE = "nuclei.bin"
"""Another tool's nuclei, kept with an entry's results for the cell map and the tables."""
_NAME_PREFIX = "qulymph "
"""Of measurement and metadata names. Add a new name to AnalysisResults.MANAGED_NAMES as well."""
_INT32 = ">i4"
_FLOAT32 = ">f4"


def _write_column(file: BinaryIO, values: ArrayLike, dtype: str) -> None:
    file.write(np.asarray(values, dtype).tobytes())


def write_cell_columns(
    path: Path,
    tiles: Iterable[tuple[CellTable, NDArray[np.uint8]]],
    mpp: NDArray[np.float64],
    select_loaded: Callable[[CellTable], NDArray[np.bool_]] | None = None,
) -> None:
    """Write each tile's cells and (N,) type indices. `mpp` is the slide's (x, y) pixel size.

    `select_loaded` returns the mask of the cells that become objects in QuPath; by default, all.
    """
    with path.open("wb") as file:
        for cells, types in tiles:
            is_loaded = select_loaded(cells) if select_loaded else np.ones(len(cells), bool)
            loaded = cells.select(is_loaded)
            if len(loaded):
                header = len(loaded), len(loaded.vertices_um), len(MEASUREMENTS)
                _write_column(file, header, _INT32)
                _write_column(file, loaded.centres_um / mpp, _FLOAT32)
                _write_column(file, types[is_loaded], _INT32)
                _write_column(file, loaded.offsets, _INT32)
                _write_column(file, loaded.measurements, _FLOAT32)
                _write_column(file, np.maximum(loaded.get_slide_vertices_um() / mpp, 0), _FLOAT32)
            if unloaded_count := len(cells) - len(loaded):
                _write_column(file, (unloaded_count, 0, 0), _INT32)
                _write_column(file, cells.centres_um[~is_loaded] / mpp, _FLOAT32)
                _write_column(file, types[~is_loaded], _INT32)


def read_nucleus_polygons(path: Path, mpp: NDArray[np.float64]) -> ImportedPolygons:
    """Return the polygons, in microns, of a cell file with one block, as the plugin exports it."""
    words = np.fromfile(path, _INT32)
    cell_count, _, measurement_count = words[:3].tolist()
    column_sizes = [3, 2 * cell_count, cell_count, cell_count + 1, cell_count * measurement_count]
    _, centres, _, offsets, _, vertices = np.split(words, np.cumsum(column_sizes))
    centres_um = centres.view(_FLOAT32).reshape(-1, 2) * mpp
    vertices_um = vertices.view(_FLOAT32).reshape(-1, 2) * mpp
    polygons_um = build_polygons(vertices_um, offsets.astype(np.int64))
    return ImportedPolygons.from_polygons(polygons_um, centres_um)


def _get_probabilities(summary: SlideSummary) -> dict[str, float]:
    probabilities = summary.get("probabilities", {})
    return {f"probability: {name}": value for name, value in probabilities.items()}


def _build_measurements(summary: SlideSummary) -> dict[str, float | None]:
    """Return the measurements of the image or selection, for QuPath's measurement exports."""
    measurements: dict[str, float | None] = {}
    if "no_cells" not in summary:
        measurements["cells"] = summary["cells"]
        measurements["tissue mm^2"] = summary["tissue_mm2"]
        measurements |= {f"count: {name}": count for name, count in summary["cell_types"].items()}
    if summary["warnings"]:
        # Measurement exports omit metadata, and a selection has none.
        measurements["counts unreliable"] = 1
    if summary.get("model_notes") or summary.get("no_call") not in (None, TOO_CLOSE.message):
        measurements["probabilities unreliable"] = 1
    if architecture := summary.get("architecture"):
        areas_mm2 = architecture["compartments_mm2"]
        values = {f"{name} mm^2": area_mm2 for name, area_mm2 in areas_mm2.items()}
        values |= architecture["measurements"]
        measurements |= {f"architecture: {name}": value for name, value in values.items()}
    return measurements | _get_probabilities(summary)


def _build_metadata(summary: SlideSummary) -> dict[str, str]:
    """Return the metadata of the project entry."""
    metadata = {name: f"{value:.4f}" for name, value in _get_probabilities(summary).items()}
    if "subtype" in summary:
        model_description = summary["made_by"]["model"]
        assert model_description
        metadata["subtype"] = summary["subtype"] or "No call"
        metadata["model"] = model_description["name"]
        if no_call := summary["no_call"]:
            metadata["no call"] = no_call
        if model_notes := summary.get("model_notes"):
            metadata["model note"] = " ".join(model_notes)
    if summary["warnings"]:
        metadata["warning"] = " ".join(["The counts are unreliable.", *summary["warnings"]])
    return metadata


def _add_name_prefix[Value](values: dict[str, Value]) -> dict[str, Value]:
    return {_NAME_PREFIX + name: value for name, value in values.items()}


def write_import_manifest(
    path: Path,
    summary: SlideSummary,
    mpp: NDArray[np.float64],
    cell_types: Iterable[CellType],
    other_classes: Iterable[CellType],
    corrected_cells: list[dict[str, Any]],
) -> None:
    """Write the classes, constants, measurements and metadata that AnalysisResults.groovy reads."""
    offered_classes = *DEFAULT_CLASSES, CellType(*NEOPLASTIC_FOLLICLE)
    manifest = {
        "key": summary["made_by"]["key"],
        "cellTypes": [cell_type._asdict() for cell_type in cell_types],
        "otherClasses": [other._asdict() for other in (*other_classes, *offered_classes)],
        "cellMeasurements": MEASUREMENTS,
        "sameCellPx": SAME_CELL_UM / mpp[0],
        "pixelMm2": 0 if "no_cells" in summary else float(mpp.prod()) / 1e6,
        "corrected": corrected_cells,
        "deleted": summary["corrections"]["deleted"],
        "measurements": _add_name_prefix(_build_measurements(summary)),
        "metadata": _add_name_prefix(_build_metadata(summary)),
    }
    path.write_text(json.dumps(manifest), encoding="utf-8")


def read_import_manifest(results_directory: Path) -> dict[str, Any]:
    """Return what `write_import_manifest` wrote to `results_directory`."""
    manifest: dict[str, Any] = json.loads((results_directory / MANIFEST_FILE).read_bytes())
    return manifest
