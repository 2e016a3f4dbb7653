"""The size and staining of a slide's small lymphocytes, to which cell types are relative."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.table import CellTable, compute_equivalent_diameter
from qulymph.models.coarse_types import COARSE_TYPES

DEFAULT_AREA_UM2 = 20.0
"""The nuclear area that is assumed if a slide has no small lymphocytes."""
MAX_AREA_UM2 = 60.0
"""Larger nuclei are not small lymphocytes, even if the pixel size is overstated."""
_MIN_CANDIDATE_COUNT = 20
_MIN_MINORITY_COUNT = 5
_MAX_VESICULAR_AREA_UM2 = 35.0
_MIN_VESICULAR_VARIATION = 0.23
"""The SD of haematoxylin in a nucleus over its mean. A small nucleus exceeds this at its edge."""
_DEFAULT_HAEMATOXYLIN = 0.7
_MIN_HAEMATOXYLIN = 0.01
_MAX_ELONGATION = 1.5
_MIN_SOLIDITY = 0.96
_DARK_FRACTION = 0.25
_LOG_AREA_WINDOW = 0.4
_MEAN_SHIFT_STEP_COUNT = 10
_MINORITY_AREA_RATIO = 0.6
_MIN_MINORITY_FRACTION = 0.05


@dataclass(frozen=True)
class LymphocyteReference:
    """The typical small lymphocyte of one slide."""

    area_um2: float = DEFAULT_AREA_UM2
    haematoxylin: float = _DEFAULT_HAEMATOXYLIN
    """The mean optical density in the nucleus. If not `is_measured`, the median of all nuclei."""
    cell_count: int = 0
    """The number of sampled lymphocytes; 0 if too few were found."""

    @property
    def is_measured(self) -> bool:
        """Whether small lymphocytes were found. Otherwise `area_um2` is DEFAULT_AREA_UM2."""
        return self.cell_count > 0

    @property
    def diameter_um(self) -> float:
        """The diameter of a circle of `area_um2`."""
        return compute_equivalent_diameter(self.area_um2)

    def describe(self) -> str:
        """Return a sentence that states what cell sizes are compared with."""
        size = f"{self.diameter_um:.1f} µm across ({self.area_um2:.0f} µm²)"
        if self.is_measured:
            return (
                "Cell sizes are relative to this slide's small lymphocytes, whose nuclei are "
                f"{size} in a sample of {self.cell_count:,}."
            )
        return (
            "Too few small lymphocytes were found on this slide, so cell sizes are absolute: they "
            f"assume a lymphocyte nucleus {size}, and depend on the pixel size."
        )


def _find_modal_cells(log_areas: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return the indices of the `log_areas` around their mode, by mean shift from the median."""
    centre = np.quantile(log_areas, 0.5, method="lower")
    for _ in range(_MEAN_SHIFT_STEP_COUNT):
        indices = np.flatnonzero(np.abs(log_areas - centre) < _LOG_AREA_WINDOW)
        centre = log_areas[indices].mean()
    return indices


def estimate_reference(cells: CellTable) -> LymphocyteReference:
    """Estimate the reference from a sample of a slide's `cells`.

    Small lymphocytes have the most condensed chromatin, so they are the darkest round nuclei even
    where they are a minority. Smaller profiles are tangential sections, which are paler.
    """
    if not len(cells):
        return LymphocyteReference()
    haematoxylin = cells.get_measurement("Haematoxylin mean").clip(_MIN_HAEMATOXYLIN)
    log_areas = np.log(cells.get_measurement("Area µm^2"))
    absolute_reference = LymphocyteReference(haematoxylin=float(np.median(haematoxylin)))

    is_candidate = cells.get_measurement("Elongation") < _MAX_ELONGATION
    is_candidate &= cells.get_measurement("Solidity") > _MIN_SOLIDITY
    if cells.coarse_probabilities is not None:
        is_candidate &= cells.coarse_probabilities.argmax(1) == COARSE_TYPES.index("lymphoid")
    candidates = np.flatnonzero(is_candidate)
    if len(candidates) < _MIN_CANDIDATE_COUNT:
        return absolute_reference
    dark_count = max(_MIN_CANDIDATE_COUNT, round(_DARK_FRACTION * len(candidates)))
    dark = candidates[np.argsort(-haematoxylin[candidates], kind="stable")[:dark_count]]
    lymphocytes = dark[_find_modal_cells(log_areas[dark])]

    # In a sheet of large cells, even most of the dark nuclei can be large.
    is_smaller = log_areas[dark] < np.median(log_areas[lymphocytes]) + np.log(_MINORITY_AREA_RATIO)
    minority = dark[is_smaller & (haematoxylin[dark] > np.median(haematoxylin[lymphocytes]))]
    if len(minority) >= max(_MIN_MINORITY_COUNT, _MIN_MINORITY_FRACTION * len(dark)):
        lymphocytes = minority[_find_modal_cells(log_areas[minority])]

    area_um2 = float(np.exp(np.median(log_areas[lymphocytes])))
    variation = np.median((cells.get_measurement("Haematoxylin SD") / haematoxylin)[lymphocytes])
    max_area_um2 = _MAX_VESICULAR_AREA_UM2 if variation > _MIN_VESICULAR_VARIATION else MAX_AREA_UM2
    if area_um2 > max_area_um2:
        return absolute_reference
    return LymphocyteReference(
        area_um2, float(np.median(haematoxylin[lymphocytes])), len(lymphocytes)
    )
