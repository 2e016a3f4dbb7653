"""Measurements of each follicle and of a slide's follicles together. None of them is a grade."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.table import compute_equivalent_diameter
from qulymph.compartments.areas import CompartmentMap
from qulymph.compartments.classes import (
    MANTLE_INDEX,
    is_follicle_class,
    is_follicle_or_mantle_class,
)
from qulymph.compartments.grid import GRID_UM

FIELD_AREA_MM2 = 0.159
"""A high-power field: a 40x objective with an eyepiece of field number 18."""
MAX_COUNTED_FOLLICLES = 10
_FIELD_RADIUS_UM = math.sqrt(FIELD_AREA_MM2 * 1e6 / math.pi)
_MIN_POLARITY_CELL_COUNT = 10
_RAY_COUNT = 72
_RAY_STEP_UM = 4.0
_RAY_LENGTH_UM = 320.0
_MAX_MANTLE_GAP_UM = 1.5 * GRID_UM
_NON_LYMPHOID_CLASS_PATTERN = re.compile(
    r"non.?lymph|necro|carcinoma|metasta|epitheli|fibro|strom|capsul|vessel|\bfat|adipo|art[ei]fact",
    re.IGNORECASE,
)

type CellChunk = tuple[NDArray[np.float64], NDArray[np.uint8]]
"""The (N, 2) centres in µm and (N,) type indices of some cells."""


def _drop_missing(measurements: dict[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in measurements.items() if math.isfinite(value)}


@dataclass
class CountedField:
    """The part of a follicle that lies in a high-power field at its centre."""

    centre_um: tuple[float, float]
    polygon_um: shapely.Polygon | shapely.MultiPolygon
    cell_count: int = 0
    """The number of cells of the counted types whose centres lie in `polygon_um`."""

    @property
    def area_mm2(self) -> float:
        """The area of `polygon_um`, which is at most FIELD_AREA_MM2."""
        return float(self.polygon_um.area) / 1e6

    @property
    def count_per_field(self) -> float:
        """`cell_count`, scaled to FIELD_AREA_MM2."""
        return self.cell_count * FIELD_AREA_MM2 / self.area_mm2


@dataclass
class Follicle:
    """An area of a follicle class, without its mantle. If `is_cut`, its floats are NaN."""

    number: int
    area_index: int
    """The index into `CompartmentMap.areas`."""
    class_name: str
    polygon_um: shapely.Polygon
    is_cut: bool
    area_um2: float
    mantle_thickness_um: float
    """The median over the part of the outline that has a mantle; 0 without one."""
    mantle_completeness: float
    """The fraction of the outline that has a mantle."""
    polarity: float
    """0 if the counted cells are distributed like all cells, and 1 if they fill one half."""
    type_counts: dict[str, int]
    field: CountedField
    is_counted: bool
    """Whether `field` contributes to the slide's mean."""

    @property
    def diameter_um(self) -> float:
        """The diameter of a circle of `area_um2`."""
        return compute_equivalent_diameter(self.area_um2)

    def get_measurements(self) -> dict[str, float]:
        """Return the defined measurements by display name."""
        return _drop_missing(
            {
                "Area µm^2": self.area_um2,
                "Diameter µm": self.diameter_um,
                "Mantle thickness µm": self.mantle_thickness_um,
                "Mantle completeness %": 100 * self.mantle_completeness,
                "Polarity": self.polarity,
                "Cells": math.nan if self.is_cut else sum(self.type_counts.values()),
                "Large cells per field": math.nan if self.is_cut else self.field.count_per_field,
            }
        )


@dataclass
class FollicleSummary:
    """The follicles of a slide or selection: whole ones first, each by descending area."""

    follicles: list[Follicle]
    counted_type_names: tuple[str, ...]
    lymphoid_area_mm2: float
    follicular_area_mm2: float
    """The area of all follicles and mantles."""

    @property
    def cut_count(self) -> int:
        """The number of follicles that reach the edge of the analysed region or the tissue."""
        return sum(follicle.is_cut for follicle in self.follicles)

    @property
    def whole_count(self) -> int:
        """The number of follicles that are not cut."""
        return len(self.follicles) - self.cut_count

    @property
    def follicles_per_mm2(self) -> float:
        """Per area of lymphoid tissue. A cut follicle counts as a half."""
        return (self.whole_count + self.cut_count / 2) / (self.lymphoid_area_mm2 or math.nan)

    @property
    def follicular_fraction(self) -> float:
        """The fraction of the lymphoid area in follicles and mantles."""
        return self.follicular_area_mm2 / (self.lymphoid_area_mm2 or math.nan)

    @property
    def diffuse_fraction(self) -> float:
        """The fraction of the lymphoid area outside follicles and mantles."""
        return 1 - self.follicular_fraction

    @property
    def counted_follicles(self) -> list[Follicle]:
        """The MAX_COUNTED_FOLLICLES largest whole follicles."""
        return [follicle for follicle in self.follicles if follicle.is_counted]

    @property
    def mean_count_per_field(self) -> float:
        """The count in all counted fields, per FIELD_AREA_MM2 of their area; NaN without any."""
        fields = [follicle.field for follicle in self.counted_follicles]
        field_count = sum(field.area_mm2 for field in fields) / FIELD_AREA_MM2
        return sum(field.cell_count for field in fields) / (field_count or math.nan)

    def get_measurements(self) -> dict[str, float]:
        """Return the defined measurements by display name."""
        return _drop_missing(
            {
                "Whole follicles": self.whole_count,
                "Cut follicles": self.cut_count,
                "Follicles per mm^2": self.follicles_per_mm2,
                "Follicular %": 100 * self.follicular_fraction,
                "Diffuse %": 100 * self.diffuse_fraction,
                "Counted fields": len(self.counted_follicles),
                "Mean large cells per field": self.mean_count_per_field,
            }
        )


def _create_field(polygon_um: shapely.Polygon) -> CountedField:
    """Centre a field on the follicle. Its position does not depend on the cells."""
    centre = polygon_um.centroid
    if not polygon_um.contains(centre):
        centre = polygon_um.point_on_surface()
    circle_um = centre.buffer(_FIELD_RADIUS_UM, quad_segs=32)
    return CountedField((centre.x, centre.y), polygon_um.intersection(circle_um))


def _measure_mantle(
    polygon_um: shapely.Polygon, compartments: CompartmentMap
) -> tuple[float, float]:
    """Return the mantle's thickness and completeness along rays normal to the outline."""
    outline = shapely.orient_polygons(polygon_um).exterior
    fractions = np.arange(_RAY_COUNT) / _RAY_COUNT
    starts_um = shapely.get_coordinates(outline.interpolate(fractions, normalized=True))
    tangents = np.roll(starts_um, -3, 0) - np.roll(starts_um, 3, 0)
    normals = tangents[:, ::-1] * (1, -1) / np.hypot(*tangents.T).clip(1e-9)[:, None]
    distances_um = np.arange(_RAY_STEP_UM / 2, _RAY_LENGTH_UM, _RAY_STEP_UM)
    points_um = starts_um[:, None] + normals[:, None] * distances_um[:, None]
    is_mantle = compartments.get_class_indices(points_um) == MANTLE_INDEX
    has_ended = np.logical_or.accumulate(~is_mantle & (distances_um > _MAX_MANTLE_GAP_UM), 1)
    thicknesses_um = (is_mantle & ~has_ended).sum(1) * _RAY_STEP_UM
    # A ray that leaves the analysed region gives only a lower bound.
    ends_um = starts_um + normals * (thicknesses_um[:, None] + GRID_UM)
    is_complete = shapely.contains_xy(compartments.analysed_um, ends_um)
    has_mantle = thicknesses_um > 0
    measured_um = thicknesses_um[has_mantle & is_complete]
    if not has_mantle.any():
        return 0.0, 0.0
    return float(np.median(measured_um)) if len(measured_um) else math.nan, float(has_mantle.mean())


def _compute_polarity(
    counts: NDArray[np.int64], position_sums_um: NDArray[np.float64], area_um2: float
) -> float:
    """Compare the centroids of all and of the counted cells, from (2,) counts and (2, 2) sums."""
    if counts[1] < _MIN_POLARITY_CELL_COUNT:
        return math.nan
    radius_um = compute_equivalent_diameter(area_um2) / 2
    centroids_um = position_sums_um / counts[:, None]
    squared_offset = ((centroids_um[1] - centroids_um[0]) ** 2).sum()
    # The expected squared offset of a random sample, so that few cells do not appear polarised.
    chance_offset = radius_um**2 / 2 * (1 / counts[1] - 1 / counts[0])
    half_disc_offset_um = 4 * radius_um / (3 * math.pi)
    return min(math.sqrt(max(squared_offset - chance_offset, 0)) / half_disc_offset_um, 1.0)


def _count_cells(
    polygons_um: list[shapely.Polygon],
    fields: list[CountedField],
    cell_chunks: Iterable[CellChunk],
    is_counted_type: NDArray[np.bool_],
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Set each field's count. Return each polygon's count and sum of positions by cell type."""
    type_count = len(is_counted_type)
    counts = np.zeros((len(polygons_um), type_count), np.int64)
    position_sums_um = np.zeros((len(polygons_um), type_count, 2))
    tree = shapely.STRtree(polygons_um)
    for centres_um, types in cell_chunks if polygons_um else ():
        if not len(types):
            continue
        for index in tree.query(shapely.box(*centres_um.min(0), *centres_um.max(0))):
            left, top, right, bottom = polygons_um[index].bounds
            x, y = centres_um.T
            inside = np.flatnonzero((x >= left) & (x <= right) & (y >= top) & (y <= bottom))
            inside = inside[shapely.contains_xy(polygons_um[index], centres_um[inside])]
            counts[index] += np.bincount(types[inside], minlength=type_count)
            np.add.at(position_sums_um[index], types[inside], centres_um[inside])
            counted_um = centres_um[inside[is_counted_type[types[inside]]]]
            field = fields[index]
            field.cell_count += int(shapely.contains_xy(field.polygon_um, counted_um).sum())
    return counts, position_sums_um


def measure_follicles(
    compartments: CompartmentMap,
    cell_chunks: Iterable[CellChunk],
    type_names: Sequence[str],
    counted_names: tuple[str, ...],
) -> FollicleSummary:
    """Measure the areas of all follicle classes, in one pass over `cell_chunks`.

    `counted_names` are those of `type_names` that are counted in the high-power fields.
    """
    areas = compartments.areas
    area_indices = sorted(
        (index for index, area in enumerate(areas) if is_follicle_class(area.class_name)),
        key=lambda index: (areas[index].is_cut, -areas[index].polygon_um.area),
    )
    polygons_um = [areas[index].polygon_um for index in area_indices]
    fields = [_create_field(polygon_um) for polygon_um in polygons_um]
    is_counted_type = np.array([name in counted_names for name in type_names], bool)
    counts, position_sums_um = _count_cells(polygons_um, fields, cell_chunks, is_counted_type)
    all_and_counted = np.stack([np.ones_like(is_counted_type), is_counted_type])
    follicles = []
    for index, area_index in enumerate(area_indices):
        area = areas[area_index]
        area_um2 = thickness_um = completeness = polarity = math.nan
        if not area.is_cut:
            area_um2 = area.polygon_um.area
            thickness_um, completeness = _measure_mantle(area.polygon_um, compartments)
            polarity = _compute_polarity(
                all_and_counted @ counts[index], all_and_counted @ position_sums_um[index], area_um2
            )
        follicles.append(
            Follicle(
                number=index + 1,
                area_index=area_index,
                class_name=area.class_name,
                polygon_um=area.polygon_um,
                is_cut=area.is_cut,
                area_um2=area_um2,
                mantle_thickness_um=thickness_um,
                mantle_completeness=completeness,
                polarity=polarity,
                type_counts=dict(zip(type_names, counts[index].tolist(), strict=True)),
                field=fields[index],
                is_counted=not area.is_cut and index < MAX_COUNTED_FOLLICLES,
            )
        )
    follicular_mm2 = diffuse_mm2 = 0.0
    for name, area_mm2 in compartments.get_area_mm2_by_class().items():
        if is_follicle_or_mantle_class(name):
            follicular_mm2 += area_mm2
        elif not _NON_LYMPHOID_CLASS_PATTERN.search(name):
            diffuse_mm2 += area_mm2
    return FollicleSummary(follicles, counted_names, follicular_mm2 + diffuse_mm2, follicular_mm2)
