"""A reader for the GeoJSON that QuPath 0.2 to 0.7 exports."""

import gzip
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.errors import ShapelyError

from qulymph.errors import QulymphError
from qulymph.filesystem import require_file

MAX_UNCOMPRESSED_BYTES = 500_000_000
MAX_NESTING_DEPTH = 50
"""The limit on levels of `childObjects`."""
GEOJSON_SUFFIXES = ".geojson", ".geojson.gz", ".geojson.zip"
_OBJECT_TYPE_BY_SPELLING = {
    spelling.casefold(): object_type
    for object_type in ("detection", "cell", "tile", "root", "tmaCore")
    for spelling in (
        object_type,
        f"Path{object_type}Object",
        f"{object_type}Object",
        object_type.replace("Core", "_core"),
    )
}
_PARSE_ERRORS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, ShapelyError
_DECOMPRESSION_ERRORS = OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error


class GeoJsonObject(NamedTuple):
    """One QuPath object from a GeoJSON file."""

    geometry_px: shapely.Geometry
    """In full-resolution pixels. For a cell, this is its nucleus."""
    object_type: str
    class_name: str
    """Empty for an unclassified object."""
    is_locked: bool
    object_id: str
    """The feature's ID; empty if it has none."""


def _read_documents(path: Path) -> list[bytes]:
    """Return the uncompressed JSON documents in `path`; a ZIP archive may have several."""
    with ExitStack() as stack:
        streams: list[Any]
        if path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
            streams = [archive.open(name) for name in names if name.lower().endswith("json")]
        else:
            open_file = gzip.open if path.suffix.lower() == ".gz" else open
            streams = [stack.enter_context(open_file(path, "rb"))]
        documents = []
        remaining_bytes = MAX_UNCOMPRESSED_BYTES
        for stream in streams:
            document = stream.read(remaining_bytes + 1)
            remaining_bytes -= len(document)
            if remaining_bytes < 0:
                raise QulymphError(
                    f"{path} holds over {MAX_UNCOMPRESSED_BYTES // 10**6} MB, the limit for "
                    "GeoJSON; export only the objects that are needed."
                )
            documents.append(document)
        return documents


def _parse_class_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification") or {}
    if isinstance(classification, dict):
        return str(classification.get("name") or ": ".join(classification.get("names", [])))
    return str(classification)


def _parse_object_type(feature: dict[str, Any], properties: dict[str, Any]) -> str:
    """Return the object type; as in QuPath, an unrecognised type is an annotation."""
    # QuPath 0.2 wrote the type as the feature's ID.
    spelling = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return _OBJECT_TYPE_BY_SPELLING.get(str(spelling).casefold(), "annotation")


def _parse_object_id(feature: dict[str, Any]) -> str:
    object_id = str(feature.get("id") or "")
    # QuPath 0.2 wrote the type as the feature's ID.
    return "" if re.fullmatch("Path[A-Za-z]+Object", object_id) else object_id


def _parse_geometry(geometry_json: dict[str, Any]) -> shapely.Geometry:
    if "type" not in geometry_json:
        raise ValueError("an object has no geometry")
    with np.errstate(invalid="ignore"):
        geometry = shapely.geometry.shape(geometry_json)
    if not np.isfinite(shapely.get_coordinates(geometry)).all():
        raise ValueError("a coordinate is not a finite number")
    return shapely.make_valid(geometry)


def _parse_objects(document: Any, depth: int = 0) -> Iterator[GeoJsonObject]:
    """Yield the objects of a decoded JSON `document`, each followed by its children."""
    if depth > MAX_NESTING_DEPTH:
        raise RecursionError
    features = document if isinstance(document, list) else document.get("features", [document])
    for feature in features:
        properties = feature.get("properties") or {}
        class_name = _parse_class_name(properties)
        object_type = _parse_object_type(feature, properties)
        geometry_json = feature.get("nucleusGeometry") or feature.get("geometry", feature)
        if object_type != "root" and geometry_json:
            is_locked = bool(properties.get("isLocked"))
            geometry_px = _parse_geometry(geometry_json)
            yield GeoJsonObject(
                geometry_px, object_type, class_name, is_locked, _parse_object_id(feature)
            )
        if children := properties.get("childObjects"):
            yield from _parse_objects(children, depth + 1)


def read_geojson(path: Path) -> list[GeoJsonObject]:
    """Read a feature collection, list, feature or geometry from a plain, gzip or ZIP file."""
    require_file(path)
    try:
        objects: list[GeoJsonObject] = []
        for document in _read_documents(path):
            objects.extend(_parse_objects(json.loads(document)))
        return objects
    except RecursionError:
        raise QulymphError(
            f"{path} is nested more than {MAX_NESTING_DEPTH} objects deep, the limit for GeoJSON; "
            "export it from QuPath again."
        ) from None
    except (*_PARSE_ERRORS, *_DECOMPRESSION_ERRORS) as error:
        raise QulymphError(
            f"{path} cannot be read as GeoJSON ({error}); export it from QuPath again."
        ) from error
