"""Areas that the user marked in QuPath: annotations, and the cores of a tissue microarray."""

from pathlib import Path
from typing import NamedTuple

import shapely

from qulymph.data.geojson import read_geojson
from qulymph.errors import QulymphError


class Annotation(NamedTuple):
    """An annotation or a TMA core, in QuPath's full-resolution pixels."""

    area_px: shapely.Geometry
    class_name: str = ""
    """The annotation's class, or the core's diagnosis."""
    name: str = ""
    is_core: bool = False
    case: str = ""
    """The core's case ID; empty for an annotation."""


def read_annotations(path: Path) -> list[Annotation]:
    """Return the annotations with a non-zero area in a GeoJSON file. Raises if there are none."""
    annotations = [
        Annotation(geojson_object.geometry_px, geojson_object.class_name)
        for geojson_object in read_geojson(path)
        if geojson_object.object_type == "annotation" and geojson_object.geometry_px.area
    ]
    if not annotations:
        raise QulymphError(f"{path} holds no annotation with an area; export some from QuPath.")
    return annotations
