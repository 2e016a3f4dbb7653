"""The class names of stored area corrections, and their conversion for the compartment model."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.compartments.classes import (
    DEFAULT_CLASSES,
    GERMINAL_CENTRE,
    AreaCorrection,
    CompartmentClass,
)
from qulymph.storage.corrections import AreaLabel

NEOPLASTIC_FOLLICLE = CompartmentClass("Neoplastic follicle", (200, 30, 140))
"""Offered in QuPath's class list, although the default model does not predict it."""
_NESTED_FRACTION = 0.9
"""An area is nested in another if at least this fraction of it lies inside."""
_NAME_BY_SPELLING = {
    "germinal center": GERMINAL_CENTRE,
    **{name.casefold(): name for name, _ in (*DEFAULT_CLASSES, NEOPLASTIC_FOLLICLE)},
}


def is_standard_area_class(class_name: str) -> bool:
    """Return whether an annotation of `class_name` is an area correction without any command."""
    return class_name.casefold() in _NAME_BY_SPELLING


def normalise_area_class(class_name: str) -> str:
    """Return the standard spelling of `class_name`, or the name itself if it has none."""
    return _NAME_BY_SPELLING.get(class_name.casefold(), class_name)


def sort_by_precedence(areas: Sequence[AreaLabel]) -> list[AreaLabel]:
    """Keep the order of `areas`, but move an annotation after any later area that surrounds it.

    A germinal centre thereby survives when its mantle is drawn or reshaped as a solid disc.
    """
    tree = shapely.STRtree([area.area_px for area in areas])

    def get_sort_key(index: int) -> tuple[int, float]:
        area_px = areas[index].area_px
        surrounding_indices = [
            other_index
            for other_index in (tree.query(area_px).tolist() if areas[index].object_id else [])
            if areas[other_index].area_px.area > area_px.area / _NESTED_FRACTION
            and area_px.intersection(areas[other_index].area_px).area
            > _NESTED_FRACTION * area_px.area
        ]
        return max([index, *surrounding_indices]), -area_px.area

    return [areas[index] for index in sorted(range(len(areas)), key=get_sort_key)]


def convert_area_labels(
    areas: Sequence[AreaLabel], mpp: NDArray[np.float64]
) -> list[AreaCorrection]:
    """Return `areas` in µm for the (x, y) pixel size `mpp`, ordered so that a later one wins."""
    return [
        AreaCorrection(
            shapely.make_valid(shapely.transform(area.area_px, lambda vertices: vertices * mpp)),
            normalise_area_class(area.label),
            (area.colour[0], area.colour[1], area.colour[2]) if area.colour else None,
            area.is_rejection,
        )
        for area in sort_by_precedence(areas)
    ]
