"""The compartments of a slide as connected areas, with the user's corrections applied."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.compartments.classes import (
    INTERFOLLICULAR_INDEX,
    NO_CLASS,
    AreaCorrection,
    CompartmentClass,
    extend_classes,
    is_follicle_class,
)
from qulymph.compartments.corrections import find_rejected_classes, resolve_corrections
from qulymph.compartments.grid import GRID_UM, SQUARES_PER_PATCH, CellGrid
from qulymph.compartments.model import CompartmentModel
from qulymph.compartments.polygons import get_polygons, trace_polygons
from qulymph.compartments.regions import Regions, find_regions, predict_scores

_MIN_FRAGMENT_AREA_UM2 = 2 * GRID_UM**2
_CUT_DISTANCE_UM = 1.5 * GRID_UM
"""An area this near the edge of the analysed region may continue beyond it."""
_MAX_EXPOSED_FRACTION = 0.25
"""A follicle with more of its border against glass is cut by the edge of the tissue."""

type ClassifiedPolygon = tuple[str, shapely.Polygon]


@dataclass
class CompartmentArea:
    """One connected area of one class."""

    class_name: str
    polygon_um: shapely.Polygon
    is_cut: bool
    """Whether it reaches the edge of the analysed region or, for a follicle, of the tissue."""
    is_corrected: bool
    """Whether most of it lies in a correction of its class."""


@dataclass
class CompartmentMap:
    """The compartments of a slide, as polygons that do not overlap and as a raster."""

    classes: tuple[CompartmentClass, ...]
    areas: list[CompartmentArea]
    labels: NDArray[np.uint8]
    """(rows, columns) indices into `classes`, or NO_CLASS."""
    origin: NDArray[np.int64]
    """The column and row of `labels[0, 0]` in the slide's grid of GRID_UM squares."""
    analysed_um: shapely.Geometry

    def get_class_indices(self, positions_um: NDArray[np.float64]) -> NDArray[np.uint8]:
        """Return the value of `labels` at (..., 2) x, y positions; NO_CLASS outside the raster."""
        coordinates = (positions_um // GRID_UM).astype(np.int64) - self.origin
        is_inside = ((coordinates >= 0) & (coordinates < self.labels.shape[::-1])).all(-1)
        indices = np.full(is_inside.shape, NO_CLASS, np.uint8)
        columns, rows = coordinates[is_inside].T
        indices[is_inside] = self.labels[rows, columns]
        return indices

    def get_patch_fractions(self, patch_coordinates: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the (P, len(classes)) fraction in each class of (P, 2) patch columns and rows."""
        counts = np.zeros((len(patch_coordinates), len(self.classes)))
        for offset in np.ndindex(SQUARES_PER_PATCH, SQUARES_PER_PATCH):
            centres_um = (patch_coordinates * SQUARES_PER_PATCH + offset + 0.5) * GRID_UM
            counts += self.get_class_indices(centres_um)[:, None] == np.arange(len(self.classes))
        return counts / SQUARES_PER_PATCH**2

    def get_area_mm2_by_class(self) -> dict[str, float]:
        """Return the total area of each of `classes`."""
        totals = {compartment.name: 0.0 for compartment in self.classes}
        for area in self.areas:
            totals[area.class_name] += area.polygon_um.area / 1e6
        return totals


def _apply_rejection(
    scores: NDArray[np.uint8], mask: NDArray[np.bool_], rejected: NDArray[np.bool_]
) -> None:
    """Set the scores of the (C,) `rejected` classes to 0 in `mask`, and normalise the others."""
    remaining = scores[mask] * ~rejected * 1.0
    if not rejected[INTERFOLLICULAR_INDEX]:
        remaining[:, INTERFOLLICULAR_INDEX] += scores[mask].any(1)
    scores[mask] = 255 * remaining / remaining.sum(1, keepdims=True).clip(1)


def _trace_regions(regions: Regions, grid: CellGrid, names: list[str]) -> list[ClassifiedPolygon]:
    # The low byte is 0 for NO_CLASS, and otherwise the class index plus 1.
    ids = regions.follicle_ids << 8 | regions.labels + np.uint8(1)
    polygons, polygon_ids = trace_polygons(ids)
    polygons_um = shapely.transform(polygons, lambda points: (points + grid.origin) * GRID_UM)
    return [
        (names[(polygon_id & 255) - 1], polygon)
        for polygon_id, polygon in zip(polygon_ids, polygons_um, strict=True)
    ]


def _overlay_corrections(
    predicted: list[ClassifiedPolygon], corrections: Sequence[AreaCorrection]
) -> list[ClassifiedPolygon]:
    """Cut the exact polygons of the disjoint `corrections` into the `predicted` areas."""
    corrected_um = shapely.union_all([correction.polygon_um for correction in corrections])
    shapely.prepare(corrected_um)
    result = []
    pieces_by_class: dict[str, list[shapely.Geometry]] = {}
    for correction in corrections:
        if is_follicle_class(correction.class_name):
            result += [
                (correction.class_name, part) for part in get_polygons(correction.polygon_um)
            ]
        else:
            pieces_by_class.setdefault(correction.class_name, []).append(correction.polygon_um)
    for name, polygon in predicted:
        if not corrected_um.intersects(polygon):
            result.append((name, polygon))
        elif name in pieces_by_class:
            others = [other.polygon_um for other in corrections if other.class_name != name]
            remainder = polygon.difference(shapely.union_all(others))
            pieces_by_class[name] += get_polygons(remainder, _MIN_FRAGMENT_AREA_UM2)
        else:
            parts = get_polygons(polygon.difference(corrected_um), _MIN_FRAGMENT_AREA_UM2)
            result += [(name, part) for part in parts]
    for name, pieces in pieces_by_class.items():
        result += [(name, part) for part in get_polygons(shapely.union_all(pieces))]
    return result


def _is_exposed(polygon_um: shapely.Polygon, compartments: CompartmentMap) -> bool:
    border_um = polygon_um.buffer(GRID_UM, quad_segs=2).exterior.segmentize(GRID_UM)
    is_glass = compartments.get_class_indices(shapely.get_coordinates(border_um)) == NO_CLASS
    return bool(is_glass.mean() > _MAX_EXPOSED_FRACTION)


def _build_areas(
    polygons: list[ClassifiedPolygon],
    compartments: CompartmentMap,
    corrections: Sequence[AreaCorrection],
) -> list[CompartmentArea]:
    """Clip `polygons` to the analysed region, and sort them by class and descending area."""
    analysed_um = compartments.analysed_um
    interior_um = analysed_um.buffer(-_CUT_DISTANCE_UM)
    shapely.prepare(interior_um)
    correction_tree = shapely.STRtree([correction.polygon_um for correction in corrections])
    areas = []
    for name, polygon in polygons:
        is_cut = not interior_um.contains(polygon)
        parts = [polygon]
        if is_cut:
            parts = get_polygons(polygon.intersection(analysed_um), _MIN_FRAGMENT_AREA_UM2)
        elif is_follicle_class(name):
            is_cut = _is_exposed(polygon, compartments)
        for part in parts:
            nearby = [corrections[index] for index in correction_tree.query(part)]
            matching_um = [other.polygon_um for other in nearby if other.class_name == name]
            is_corrected = shapely.area(matching_um).sum() > part.area / 2 and (
                shapely.area(shapely.intersection(matching_um, part)).sum() > part.area / 2
            )
            areas.append(CompartmentArea(name, part, is_cut, bool(is_corrected)))
    names = [compartment.name for compartment in compartments.classes]
    return sorted(areas, key=lambda area: (names.index(area.class_name), -area.polygon_um.area))


def find_compartments(
    grid: CellGrid,
    model: CompartmentModel,
    analysed_um: shapely.Geometry,
    corrections: Sequence[AreaCorrection] = (),
) -> CompartmentMap:
    """Classify the tissue in `analysed_um`. `corrections` override `model` in their polygons."""
    resolved = resolve_corrections(corrections)
    labelled = [correction for correction in resolved if not correction.is_rejection]
    classes = extend_classes(model.classes, [(area.class_name, area.colour) for area in labelled])
    names = [compartment.name for compartment in classes]
    is_follicle = np.array([is_follicle_class(name) for name in names])
    scores = predict_scores(grid, model, len(classes))
    for correction in resolved:
        if correction.is_rejection:
            window, mask = grid.rasterise(correction.polygon_um.buffer(GRID_UM / 2))
            _apply_rejection(scores[window], mask, find_rejected_classes(correction, names))
    is_corrected = np.zeros(grid.shape, bool)
    is_corrected_follicle = np.zeros(grid.shape, bool)
    rasters = [grid.rasterise(correction.polygon_um) for correction in labelled]
    for correction, (window, mask) in zip(labelled, rasters, strict=True):
        is_corrected[window] |= mask
        is_corrected_follicle[window] |= mask & is_follicle_class(correction.class_name)
    regions = find_regions(grid, model, scores, is_follicle, is_corrected, is_corrected_follicle)
    polygons = _trace_regions(regions, grid, names)
    if labelled:
        polygons = _overlay_corrections(polygons, labelled)
    labels = np.full(grid.shape, NO_CLASS, np.uint8)
    for correction, (window, mask) in zip(labelled, rasters, strict=True):
        regions.labels[window][mask] = names.index(correction.class_name)
    window, mask = grid.rasterise(analysed_um)
    labels[window][mask] = regions.labels[window][mask]
    compartments = CompartmentMap(classes, [], labels, grid.origin, analysed_um)
    compartments.areas = _build_areas(polygons, compartments, labelled)
    return compartments
