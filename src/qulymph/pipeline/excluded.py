"""Polygons of the tissue that is excluded from the analysis as artefacts."""

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.features.regions import Region
from qulymph.slides.artefacts import ARTEFACT_TYPES, BLOCK_UM


def build_excluded_regions(runs: NDArray[np.int32], region_um: shapely.Geometry) -> list[Region]:
    """Return one region for each artefact type that occurs inside `region_um`.

    `runs` holds the (N, 4) rows of `encode_artefact_runs`: block row, start column, end column
    and 1-based artefact type.
    """
    regions = []
    for artefact_type, name in enumerate(ARTEFACT_TYPES, 1):
        top_um, left_um, right_um = runs[runs[:, 3] == artefact_type, :3].T * BLOCK_UM
        boxes = shapely.box(left_um, top_um, right_um, top_um + BLOCK_UM)
        parts = shapely.get_parts(shapely.union_all(boxes).simplify(0).intersection(region_um))
        polygon_um = shapely.multipolygons(parts[shapely.area(parts) > 0])
        if polygon_um:
            measurements = {"Excluded mm^2": polygon_um.area / 1e6}
            regions.append(Region(name, f"Excluded ({name})", polygon_um, measurements))
    return regions
