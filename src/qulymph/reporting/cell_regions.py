"""The proposed regions that need no subtype model: enriched cell types, and atypical cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from qulymph.cells.large_types import find_large_types
from qulymph.compartments.polygons import get_polygons
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.reporting.cell_survey import CellSurvey, find_epithelial_types
from qulymph.reporting.enrichment import MIN_CELL_COUNT, EnrichedArea, find_enriched_areas
from qulymph.reporting.profiles import count_cells_in_area
from qulymph.reporting.proposed_region import ProposedRegion, format_region_class

ATYPICAL_CLASS = "Atypical non-lymphoid cells"
MAX_REGIONS_PER_SEARCH = 8
ATYPICAL_NULL_FREQUENCY = 0.05
"""Fixed, since the background of a node that is mostly carcinoma is no normal tissue."""
_MIN_LOCATION_FRACTION = 0.5
_CELL_COUNT_MEASUREMENT = "Cells of the type"


@dataclass(frozen=True)
class RegionSearch:
    """The regions in which one kind of cell is enriched. There may be none."""

    subject: str
    """The kind of cell, as the object of a sentence."""
    regions: list[ProposedRegion]


def _describe_location(analysis: SlideAnalysis, polygon_um: shapely.Geometry) -> str:
    """Return a sentence that names the compartment with most of `polygon_um`; '' if none has."""
    areas = analysis.compartments.areas
    polygons_um = np.array([area.polygon_um for area in areas], object)
    overlaps_um2: dict[str, float] = {}
    for index in np.flatnonzero(shapely.intersects(polygon_um, polygons_um)):
        name = areas[index].class_name
        overlap_um2 = polygons_um[index].intersection(polygon_um).area
        overlaps_um2[name] = overlaps_um2.get(name, 0) + overlap_um2
    for name, overlap_um2 in overlaps_um2.items():
        if overlap_um2 > _MIN_LOCATION_FRACTION * polygon_um.area:
            return f" Most of it lies in the compartment {name}."
    return ""


def _clip_areas(analysis: SlideAnalysis, areas: list[EnrichedArea]) -> list[EnrichedArea]:
    clipped_um = [get_polygons(area.polygon_um & analysis.region_um) for area in areas]
    return [
        EnrichedArea(shapely.union_all(polygons_um), area.peak_um)
        for area, polygons_um in zip(areas, clipped_um, strict=True)
        if polygons_um
    ]


def _build_measurements(polygon_um: shapely.Geometry, cell_count: int) -> dict[str, float]:
    return {_CELL_COUNT_MEASUREMENT: float(cell_count), "Area mm^2": polygon_um.area / 1e6}


def _search_types(
    analysis: SlideAnalysis, survey: CellSurvey, type_indices: list[int], subject: str
) -> RegionSearch:
    """Find the regions in which the cells of `type_indices`, counted together, are enriched."""
    type_counts = survey.bins.type_counts[:, type_indices]
    present_indices = np.compress(type_counts.any(0), type_indices).tolist()
    name = analysis.cell_types[present_indices[0]].name if len(present_indices) == 1 else subject
    areas, background = find_enriched_areas(survey.bins, type_counts.sum(1), MAX_REGIONS_PER_SEARCH)
    regions = []
    for polygon_um, peak_um in _clip_areas(analysis, areas):
        counts = count_cells_in_area(analysis.patches, polygon_um)
        selected_count = int(counts[type_indices].sum())
        if selected_count < MIN_CELL_COUNT:
            continue
        description = (
            f"Of its {counts.sum():,} cells, {selected_count:,} are {name}, against "
            f"{background * counts.sum():,.0f} in as many cells of the other cellular tissue: "
            f"{selected_count / counts.sum():.1%} here, and {background:.1%} there."
        )
        regions.append(
            ProposedRegion(
                name.removesuffix(" (by shape)"),
                format_region_class("Hot spot of", name),
                polygon_um,
                _build_measurements(polygon_um, selected_count),
                description + _describe_location(analysis, polygon_um),
                focus_um=peak_um,
                outlined_types=tuple(present_indices),
            )
        )
    return RegionSearch(subject, regions)


def _find_atypical_regions(analysis: SlideAnalysis, survey: CellSurvey) -> list[ProposedRegion]:
    bins = survey.bins
    areas, background = find_enriched_areas(
        bins, bins.atypical_counts, MAX_REGIONS_PER_SEARCH, ATYPICAL_NULL_FREQUENCY
    )
    outlined_types = tuple(find_epithelial_types(analysis))
    regions = []
    for polygon_um, peak_um in _clip_areas(analysis, areas):
        atypical_count = int(shapely.contains_xy(polygon_um, survey.atypical_centres_um).sum())
        if atypical_count < MIN_CELL_COUNT:
            continue
        cell_count = int(count_cells_in_area(analysis.patches, polygon_um).sum())
        description = (
            f"Of its {cell_count:,} cells, {atypical_count:,} have enlarged nuclei that look "
            f"epithelial: {atypical_count / cell_count:.1%} here, and {background:.1%} in the "
            "other cellular tissue. Carcinoma looks so, but so can benign epithelium, vessels, "
            "plump stroma and large lymphoma cells."
        )
        regions.append(
            ProposedRegion(
                "Atypical",
                ATYPICAL_CLASS,
                polygon_um,
                _build_measurements(polygon_um, atypical_count),
                description,
                focus_um=peak_um,
                outlined_types=outlined_types,
            )
        )
    return regions


def search_cell_regions(
    analysis: SlideAnalysis, survey: CellSurvey, requested_types: Sequence[str]
) -> list[RegionSearch]:
    """Search for atypical non-lymphoid cells, large cells and each of `requested_types`."""
    if not len(survey.bins.coordinates):
        return []
    searches = []
    # An empty search is omitted, so that no reader takes it for the exclusion of a metastasis.
    if atypical_regions := _find_atypical_regions(analysis, survey):
        searches.append(RegionSearch(ATYPICAL_CLASS.lower(), atypical_regions))
    type_names = [cell_type.name for cell_type in analysis.cell_types]
    large_indices = find_large_types(type_names, analysis.cell_models.cell_classifier)
    searches.append(_search_types(analysis, survey, large_indices, "large cells"))
    has_cells = survey.bins.type_counts.any(0)
    for index, name in enumerate(type_names):
        is_searched = [other for other in large_indices if has_cells[other]] == [index]
        if name in requested_types and not is_searched:
            searches.append(_search_types(analysis, survey, [index], name))
    return searches
