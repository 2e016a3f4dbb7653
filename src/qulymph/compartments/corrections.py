"""The interpretation of area corrections, shared by prediction and training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.compartments.classes import AreaCorrection, is_follicle_class
from qulymph.compartments.polygons import get_polygons

_MIN_REMAINDER_WIDTH_UM = 4


def resolve_corrections(corrections: Sequence[AreaCorrection]) -> list[AreaCorrection]:
    """Return valid corrections without the parts that later ones override, oldest first.

    The labelled areas of the result are disjoint. A rejection overrides only the classes that
    it rejects, so rejections may overlap.
    """
    resolved: list[AreaCorrection] = []
    for correction in corrections:
        valid_um = shapely.make_valid(correction.polygon_um, method="structure")
        polygon_um = shapely.union_all(get_polygons(valid_um))
        if polygon_um.is_empty:
            continue
        overlaps = shapely.intersects(polygon_um, [earlier.polygon_um for earlier in resolved])
        for index in np.flatnonzero(overlaps):
            earlier = resolved[index]
            if correction.is_rejection and (
                earlier.is_rejection or not find_rejected_classes(correction, [earlier.class_name])
            ):
                continue
            # Rounded coordinates leave slivers along an outline that was corrected twice.
            parts = get_polygons(earlier.polygon_um.difference(polygon_um))
            parts = [part for part in parts if part.buffer(-_MIN_REMAINDER_WIDTH_UM / 2).area]
            resolved[index] = replace(earlier, polygon_um=shapely.MultiPolygon(parts))
        resolved.append(replace(correction, polygon_um=polygon_um))
    return [correction for correction in resolved if not correction.polygon_um.is_empty]


def find_rejected_classes(rejection: AreaCorrection, names: Sequence[str]) -> NDArray[np.bool_]:
    """Return a mask of `names`. An area that is not one class of follicle is no follicle at all."""
    if is_follicle_class(rejection.class_name):
        return np.array([is_follicle_class(name) for name in names])
    return np.array([name == rejection.class_name for name in names])
