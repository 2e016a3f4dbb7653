"""Content-derived IDs of the areas that qulymph writes, by which unedited ones are recognised."""

import uuid

import numpy as np
import shapely

from qulymph.filesystem import compute_digest


def compute_area_id(class_name: str, polygon_px: shapely.Geometry) -> str:
    """Return a UUID that depends only on `class_name` and the vertices of `polygon_px`.

    QuPath stores vertices as float32 and may reorder them, so the digest covers the set of
    vertices, rounded to whole pixels.
    """
    vertices = np.unique(np.rint(shapely.get_coordinates(polygon_px)).astype(int), axis=0)
    return str(uuid.UUID(compute_digest(class_name, vertices.tolist()), version=4))
