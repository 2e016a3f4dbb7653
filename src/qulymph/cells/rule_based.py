"""The default cell types, from rules on size, shape, chromatin and the segmenter's coarse type."""

from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.reference import LymphocyteReference
from qulymph.cells.table import CellTable, CellType
from qulymph.models.coarse_types import COARSE_TYPES

# The colours differ from H&E and from each other, also with protanopia and deuteranopia.
RULE_BASED_TYPES = (
    CellType("Large (by shape)", (213, 94, 0)),
    CellType("Cleaved (by shape)", (153, 255, 0)),
    CellType("Small round (by shape)", (86, 180, 233)),
    CellType("Other (by shape)", (0, 158, 115)),
    CellType("Stromal (by shape)", (255, 238, 153)),
    CellType("Epithelial (by shape)", (0, 0, 255)),
)
LARGE, CLEAVED, SMALL_ROUND, OTHER, STROMAL, EPITHELIAL = range(len(RULE_BASED_TYPES))
LYMPHOID_TYPES = LARGE, CLEAVED, SMALL_ROUND


class CellRules(StrEnum):
    """A set of rules. Models store the value, and keep the rules that they were trained with."""

    ABSOLUTE = "absolute"
    """`classify_by_shape`, which has no stromal or epithelial type."""
    RELATIVE = "relative"
    """`classify_by_reference`."""

    @property
    def cell_types(self) -> tuple[CellType, ...]:
        """The types that these rules assign, which are a prefix of RULE_BASED_TYPES."""
        return RULE_BASED_TYPES[:STROMAL] if self is CellRules.ABSOLUTE else RULE_BASED_TYPES


def classify_by_shape(cells: CellTable) -> NDArray[np.uint8]:
    """Return (N,) indices into RULE_BASED_TYPES, from fixed thresholds on size and shape.

    Stored models depend on these thresholds.
    """
    area_um2 = cells.get_measurement("Area µm^2")
    elongation = cells.get_measurement("Elongation")
    solidity = cells.get_measurement("Solidity")
    is_fragment_or_spindle = (area_um2 < 8) | (elongation > 2.4)
    is_large = area_um2 >= 40
    is_irregular = (elongation > 1.55) | (solidity < 0.94)
    conditions = [is_fragment_or_spindle, is_large, is_irregular]
    return np.select(conditions, [OTHER, LARGE, CLEAVED], SMALL_ROUND).astype(np.uint8)


def predict_coarse_types(cells: CellTable) -> NDArray[np.intp]:
    """Return (N,) indices into COARSE_TYPES; all lymphoid if the segmenter predicts none."""
    if cells.coarse_probabilities is None:
        return np.full(len(cells), COARSE_TYPES.index("lymphoid"))
    return np.asarray(cells.coarse_probabilities.argmax(1))


def classify_by_reference(cells: CellTable, reference: LymphocyteReference) -> NDArray[np.uint8]:
    """Return (N,) indices into RULE_BASED_TYPES, with size and chromatin relative to `reference`.

    Stored models depend on these thresholds, which docs/cell-types.md lists.
    """
    relative_area = cells.get_measurement("Area µm^2") / reference.area_um2
    relative_haematoxylin = cells.get_measurement("Haematoxylin mean") / reference.haematoxylin
    if not reference.is_measured:  # Without lymphocytes, no chromatin is known to be condensed.
        relative_haematoxylin[:] = 0
    elongation = cells.get_measurement("Elongation")
    coarse_types = predict_coarse_types(cells)

    is_irregular = (elongation > 1.55) | (cells.get_measurement("Solidity") < 0.94)
    is_condensed = relative_haematoxylin >= 0.85
    # Touching lymphocytes in one outline are irregular and large, but still nearly as dark as one.
    is_merged = is_irregular & (relative_area >= 1.5) & (relative_haematoxylin >= 0.78)
    is_large = relative_area >= np.where(is_condensed, 3, 2)
    # The first rule that matches a cell applies.
    rules = (
        (EPITHELIAL, coarse_types == COARSE_TYPES.index("epithelial")),
        (STROMAL, coarse_types == COARSE_TYPES.index("spindle")),
        (OTHER, (coarse_types == COARSE_TYPES.index("other")) | (relative_area < 0.35)),
        (SMALL_ROUND, is_merged & (elongation < 2.8)),
        (STROMAL, elongation > 2.4),
        (LARGE, is_large),
        (CLEAVED, is_irregular & ~is_condensed & (relative_area >= 0.8)),
    )
    types, conditions = zip(*rules, strict=True)
    return np.asarray(np.select(conditions, types, SMALL_ROUND), np.uint8)
