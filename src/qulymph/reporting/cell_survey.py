"""One pass over a slide's cells, for the fine heatmap, the proposed regions and the gallery."""

import re
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.reference import LymphocyteReference
from qulymph.cells.rule_based import predict_coarse_types
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.reporting.cell_bins import CellBins
from qulymph.reporting.gallery import (
    GalleryCell,
    find_candidates,
    keep_best_candidates,
    select_gallery,
)
from qulymph.slides.tiling import Tile

_STAGE = "Finding regions"
MIN_ATYPICAL_RELATIVE_AREA = 1.25
"""In nuclear areas of the reference lymphocyte."""
_EPITHELIAL_TYPE_PATTERN = re.compile(
    r"epithelial|epithelium|carcin|metasta|tumou?r", re.IGNORECASE
)


@dataclass(frozen=True)
class CellSurvey:
    """What the outputs need of the cells, besides their patches."""

    bins: CellBins
    atypical_centres_um: NDArray[np.float32]
    """(N, 2) of the enlarged nuclei that are epithelial by both coarse and final type."""
    gallery: list[GalleryCell]


def find_epithelial_types(analysis: SlideAnalysis) -> list[int]:
    """Return the indices of the types whose names denote epithelial or carcinoma cells."""
    names = [cell_type.name for cell_type in analysis.cell_types]
    return [index for index, name in enumerate(names) if _EPITHELIAL_TYPE_PATTERN.search(name)]


def survey_cells(analysis: SlideAnalysis) -> CellSurvey:
    """Read the cached cells of `analysis` tile by tile, and summarise them."""
    type_count = len(analysis.cell_types)
    epithelial_types = find_epithelial_types(analysis)
    reference = analysis.lymphocyte_reference if analysis.tiles else LymphocyteReference()

    def survey_tile(tile: Tile) -> CellSurvey:
        cells, types = analysis.load_typed_cells(tile)
        is_atypical = predict_coarse_types(cells) == COARSE_TYPES.index("epithelial")
        areas_um2 = cells.get_measurement("Area µm^2")
        is_atypical &= np.isin(types, epithelial_types)
        is_atypical &= areas_um2 >= MIN_ATYPICAL_RELATIVE_AREA * reference.area_um2
        return CellSurvey(
            CellBins.from_cells(cells.centres_um, types, type_count, areas_um2, is_atypical),
            cells.centres_um[is_atypical].astype(np.float32),
            find_candidates(cells, types, reference),
        )

    tile_bins = []
    atypical_centres_um = [np.zeros((0, 2), np.float32)]
    candidates: list[GalleryCell] = []
    for survey in analysis.map_tiles(_STAGE, survey_tile):
        tile_bins.append(survey.bins)
        atypical_centres_um.append(survey.atypical_centres_um)
        candidates = keep_best_candidates(candidates + survey.gallery)
    shapely.prepare(analysis.excluded_um)
    bins = CellBins.concatenate(tile_bins, type_count)
    gallery = select_gallery(candidates, bins, analysis.excluded_um, analysis.slide.size_um)
    return CellSurvey(bins, np.vstack(atypical_centres_um), gallery)
