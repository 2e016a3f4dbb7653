"""Selection of a slide's largest and most unusual cells."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.reference import LymphocyteReference
from qulymph.cells.rule_based import predict_coarse_types
from qulymph.cells.table import CellTable, compute_equivalent_diameter
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.reporting.cell_bins import CellBins

MAX_CELL_COUNT = 30
MIN_RELATIVE_AREA = 2.5
"""In nuclear areas of the reference lymphocyte."""
_CANDIDATES_PER_TILE = 2 * MAX_CELL_COUNT
_MIN_SOLIDITY = 0.92
_MAX_ELONGATION = 2.0
# Stain densities are relative to the mean haematoxylin of the reference lymphocyte.
_MIN_HAEMATOXYLIN = 0.2
"""Anything paler is a vacuole, fluid or red cells."""
_MAX_HAEMATOXYLIN = 0.75
"""Anything darker is a clump of lymphocytes, a fold or pigment."""
_MAX_HAEMATOXYLIN_WITHOUT_REFERENCE = 1.5
"""Relative to the median nucleus, which is then itself a large cell."""
_CONTRAST_RANGE = 0.06, 0.18
"""Of the haematoxylin's SD: from no chromatin pattern, to a nucleolus in a clear nucleus."""
_MAX_COEFFICIENT_OF_VARIATION = 0.7
"""Of the haematoxylin. A higher one is that of debris in an empty space."""
_SOLIDITY_EXPONENT = 4
_MIN_DISTANCE_UM = 25.0
"""From a higher-ranked cell, and from excluded tissue."""


@dataclass(frozen=True)
class GalleryCell:
    """A cell that merits a look."""

    centre_um: NDArray[np.float64]
    """(2,)."""
    radius_um: float
    """The distance from the centre to the farthest vertex."""
    type_index: int
    area_um2: float
    relative_area: float
    """In nuclear areas of the reference lymphocyte."""
    score: float

    @property
    def diameter_um(self) -> float:
        """The diameter of a circle of the same area."""
        return compute_equivalent_diameter(self.area_um2)


def _compute_scores(cells: CellTable, reference: LymphocyteReference) -> NDArray[np.float32]:
    """Return (N,) scores that rise with size, chromatin contrast and a convex outline.

    The score is 0 for a cell that is small or spindled, or probably not a single nucleus.
    """
    relative_area = cells.get_measurement("Area µm^2") / reference.area_um2
    haematoxylin = cells.get_measurement("Haematoxylin mean") / reference.haematoxylin
    contrast = cells.get_measurement("Haematoxylin SD") / reference.haematoxylin
    solidity = cells.get_measurement("Solidity")
    max_haematoxylin = (
        _MAX_HAEMATOXYLIN if reference.is_measured else _MAX_HAEMATOXYLIN_WITHOUT_REFERENCE
    )
    is_eligible = (
        (relative_area >= MIN_RELATIVE_AREA)
        & (solidity >= _MIN_SOLIDITY)
        & (cells.get_measurement("Elongation") <= _MAX_ELONGATION)
        & (haematoxylin >= _MIN_HAEMATOXYLIN)
        & (haematoxylin <= max_haematoxylin)
        & (contrast >= _CONTRAST_RANGE[0])
        & (contrast <= _MAX_COEFFICIENT_OF_VARIATION * haematoxylin)
        & (predict_coarse_types(cells) != COARSE_TYPES.index("spindle"))
    )
    scores = relative_area * np.sqrt(contrast.clip(*_CONTRAST_RANGE)) * solidity**_SOLIDITY_EXPONENT
    return np.asarray(scores * is_eligible, np.float32)


def find_candidates(
    cells: CellTable, types: NDArray[np.uint8], reference: LymphocyteReference
) -> list[GalleryCell]:
    """Return the best candidates among one tile's `cells`, whose (N,) type indices are `types`."""
    scores = _compute_scores(cells, reference)
    indices = np.flatnonzero(scores > 0)
    areas_um2 = cells.get_measurement("Area µm^2")
    return [
        GalleryCell(
            cells.centres_um[index].copy(),  # A view would keep the tile in memory.
            float(np.hypot(*cells.vertices_um[slice(*cells.offsets[index : index + 2])].T).max()),
            int(types[index]),
            float(areas_um2[index]),
            float(areas_um2[index] / reference.area_um2),
            float(scores[index]),
        )
        for index in indices[np.argsort(-scores[indices], kind="stable")[:_CANDIDATES_PER_TILE]]
    ]


def keep_best_candidates(candidates: Iterable[GalleryCell]) -> list[GalleryCell]:
    """Return a bounded number of `candidates`, by descending score."""
    return sorted(candidates, key=lambda cell: -cell.score)[: 20 * MAX_CELL_COUNT]


def select_gallery(
    candidates: list[GalleryCell],
    bins: CellBins,
    excluded_um: shapely.Geometry,
    slide_size_um: NDArray[np.float64],
) -> list[GalleryCell]:
    """Return the gallery from ranked `candidates`, in cellular tissue away from artefacts."""
    gallery: list[GalleryCell] = []
    for cell in candidates:
        if np.minimum(cell.centre_um, slide_size_um - cell.centre_um).min() < cell.diameter_um:
            continue
        if not bins.is_cellular_at(cell.centre_um):
            continue
        if shapely.dwithin(excluded_um, shapely.Point(cell.centre_um), _MIN_DISTANCE_UM):
            continue
        if all(
            np.hypot(*(cell.centre_um - kept.centre_um)) >= _MIN_DISTANCE_UM for kept in gallery
        ):
            gallery.append(cell)
            if len(gallery) == MAX_CELL_COUNT:
                break
    return gallery
