"""Writers of the GeoJSON files that QuPath imports, in full-resolution pixels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import shapely
from isal import igzip
from numpy.typing import NDArray

from qulymph.cells.table import CellTable, CellType
from qulymph.features.regions import Region
from qulymph.reporting.architecture import Architecture
from qulymph.reporting.classes import FIELD_CLASS
from qulymph.reporting.geojson_cells import encode_cell_features
from qulymph.reporting.heatmap import Heatmap
from qulymph.runtime.threads import map_in_threads
from qulymph.storage.area_ids import compute_area_id

MAX_CELLS_PER_FILE = 50_000
"""QuPath parses an entire file in memory, at about 40 kB per cell."""
SCORED_MEASUREMENT = "Scored"

type Feature = dict[str, Any]


def _compress_member(data: bytes | memoryview) -> bytes:
    """Return `data` as one gzip member. A gzip file is any concatenation of members."""
    return igzip.compress(data, compresslevel=1, mtime=0)


def write_cells(
    output_directory: Path,
    typed_tiles: Iterable[tuple[CellTable, NDArray[np.uint8]]],
    cell_types: tuple[CellType, ...],
    mpp: NDArray[np.float64],
) -> None:
    """Write cells-001.geojson.gz, and further files if the cells exceed `MAX_CELLS_PER_FILE`.

    `typed_tiles` yields cells with their (N,) indices into `cell_types`. A tile is never split
    between files. `mpp` is the slide's (x, y) pixel size in µm.
    """

    def encode_tile(typed_tile: tuple[CellTable, NDArray[np.uint8]]) -> tuple[int, bytes]:
        cells, type_indices = typed_tile
        text = memoryview(encode_cell_features(cells, type_indices, cell_types, mpp))
        return len(cells), _compress_member(text[1:])  # Without the leading comma.

    # Each thread compresses its own tile.
    chunks = (chunk for chunk in map_in_threads(encode_tile, typed_tiles) if chunk[0] > 0)
    chunk = next(chunks, None)
    file_number = 1
    while chunk or file_number == 1:
        with (output_directory / f"cells-{file_number:03}.geojson.gz").open("wb") as file:
            file.write(_compress_member(b'{"type":"FeatureCollection","features":['))
            written_count = 0
            while chunk:
                cell_count, member = chunk
                if written_count and written_count + cell_count > MAX_CELLS_PER_FILE:
                    break
                file.write(_compress_member(b"," if written_count else b""))
                file.write(member)
                written_count += cell_count
                chunk = next(chunks, None)
            file.write(_compress_member(b"\n]}\n"))
        file_number += 1


def _write_features(path: Path, features: Iterable[Feature]) -> None:
    with path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection","features":[')
        for index, feature in enumerate(features):
            file.write((b"," if index else b"") + msgspec.json.encode(feature))
        file.write(b"]}\n")


def write_heatmap(
    path: Path, heatmap: Heatmap, slide_size_um: NDArray[np.float64], mpp: NDArray[np.float64]
) -> None:
    """Write each square as a tile object, clipped to the slide, with its layers as measurements."""
    top_left_um = heatmap.coordinates * heatmap.square_um
    bottom_right_um = np.minimum((heatmap.coordinates + 1) * heatmap.square_um, slide_size_um)
    boxes_px = np.hstack([top_left_um / mpp, bottom_right_um / mpp]).round(2)
    layers = dict(heatmap.layers)
    if heatmap.is_scored is not None:
        layers[SCORED_MEASUREMENT] = heatmap.is_scored.astype(np.float64)

    def build_feature(box_px: NDArray[np.float64], values: NDArray[np.float64]) -> Feature:
        left, top, right, bottom = box_px.tolist()
        vertices = (left, top), (right, top), (right, bottom), (left, bottom), (left, top)
        measurements = {
            name: value
            for name, value in zip(layers, values.tolist(), strict=True)
            if not math.isnan(value)
        }
        return {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [vertices]},
            "properties": {"objectType": "tile", "measurements": measurements},
        }

    _write_features(
        path, map(build_feature, boxes_px, np.array(list(layers.values())).T, strict=True)
    )


def _to_pixels(polygon_um: shapely.Geometry, mpp: NDArray[np.float64]) -> shapely.Geometry:
    # Snapping, unlike rounding, cannot make a boundary intersect itself.
    polygon_px = shapely.transform(polygon_um, lambda points_um: points_um / mpp)
    return shapely.set_precision(polygon_px, 0.01)


def _build_annotation(
    polygon_px: shapely.Geometry, class_name: str, colour: Sequence[int], **properties: Any
) -> Feature:
    classification = {"name": class_name, "color": colour}
    return {
        "type": "Feature",
        "geometry": polygon_px.__geo_interface__,
        "properties": {"objectType": "annotation", "classification": classification, **properties},
    }


def write_regions(
    path: Path,
    regions: Sequence[Region],
    classes: list[CellType],
    mpp: NDArray[np.float64],
    is_numbered: bool = True,
) -> None:
    """Write `regions` as locked annotations, in the colours of `classes`.

    An annotation's name is its rank and title if `is_numbered`, and otherwise its class name.
    """
    colours = dict(classes)
    features = [
        _build_annotation(
            polygon_px,
            region.class_name,
            colours[region.class_name],
            name=f"{rank}. {region.title}" if is_numbered else region.class_name,
            isLocked=True,  # Otherwise panning across a selected region would drag it.
            measurements=region.measurements,
        )
        for rank, region in enumerate(regions, 1)
        if (polygon_px := _to_pixels(region.polygon_um, mpp))
    ]
    _write_features(path, features)


def _iterate_compartments(
    architecture: Architecture, mpp: NDArray[np.float64]
) -> Iterator[Feature]:
    colours = dict(architecture.compartments.classes)
    follicle_properties = {
        follicle.area_index: {
            "name": f"Follicle {follicle.number}",
            "measurements": follicle.get_measurements(),
        }
        for follicle in architecture.follicle_summary.follicles
    }
    for index, area in enumerate(architecture.compartments.areas):
        if polygon_px := _to_pixels(area.polygon_um, mpp):
            name = area.class_name
            properties = follicle_properties.get(index, {})
            feature = _build_annotation(polygon_px, name, colours[name], **properties)
            yield feature | {"id": compute_area_id(name, polygon_px)}


def write_compartments(
    path: Path, architecture: Architecture | None, mpp: NDArray[np.float64]
) -> None:
    """Write each connected area as an editable annotation. Follicles have their measurements."""
    _write_features(path, _iterate_compartments(architecture, mpp) if architecture else ())


def write_fields(path: Path, architecture: Architecture | None, mpp: NDArray[np.float64]) -> None:
    """Write the counted high-power fields as locked annotations."""
    features = [
        _build_annotation(
            _to_pixels(follicle.field.polygon_um, mpp),
            *FIELD_CLASS,
            name=f"Field {follicle.number}",
            isLocked=True,
            measurements={
                "Counted cells": follicle.field.cell_count,
                "Area mm^2": follicle.field.area_mm2,
                "Cells per field": follicle.field.count_per_field,
            },
        )
        for follicle in (architecture.follicle_summary.counted_follicles if architecture else ())
    ]
    _write_features(path, features)
