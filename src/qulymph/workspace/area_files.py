"""Area corrections from a GeoJSON file, for slides that are not in a QuPath project."""

import json
from pathlib import Path

from qulymph.data.geojson import read_geojson
from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest, write_atomically
from qulymph.storage.area_ids import compute_area_id
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.identity import record_fingerprint, resolve_slide_identity
from qulymph.workspace.area_edits import (
    AreaEdit,
    AreaRecorder,
    ClassifiedArea,
    read_areas,
    read_output_areas,
)
from qulymph.workspace.slide import WorkspaceSlide

_ORIGINALS_DIRECTORY = "original_areas"
"""In the correction store: by slide identity, the unedited areas behind each imported file."""


def _write_originals(directory: Path, originals: dict[str, ClassifiedArea]) -> None:
    """Add `originals`, which are by area ID, to `directory` as a new GeoJSON file."""
    features = [
        {
            "type": "Feature",
            "geometry": area.area_px.__geo_interface__,
            "properties": {"classification": {"name": area.class_name}},
        }
        for area in originals.values()
    ]
    text = json.dumps({"type": "FeatureCollection", "features": features})
    path = directory / f"{compute_digest(sorted(originals))}.geojson"
    write_atomically(path, text.encode(), durable=True)


def _read_area_edits(
    path: Path, output_areas: dict[str, ClassifiedArea]
) -> tuple[list[AreaEdit], dict[str, ClassifiedArea]]:
    """Return the edits in `path`, and the unedited state of qulymph's areas in it by area ID."""
    edits = []
    originals = {}
    for annotation in read_geojson(path):
        area = ClassifiedArea(annotation.geometry_px, annotation.class_name)
        if annotation.object_type != "annotation" or not (area.class_name and area.area_px.area):
            continue
        area_id = compute_area_id(area.class_name, area.area_px)
        original = output_areas.get(annotation.object_id)
        if original and area_id != annotation.object_id:
            edits.append(AreaEdit(area, original))
            originals[annotation.object_id] = original
        elif area_id == annotation.object_id or area_id in output_areas:
            originals[area_id] = area
        else:
            edits.append(AreaEdit(area, object_id=annotation.object_id or None, is_explicit=True))
    if not edits:
        raise QulymphError(
            f"{path} has no classified area besides qulymph's own unedited ones; add an area, or "
            "change the class or outline of one."
        )
    return edits, originals


def import_area_file(store: CorrectionStore, slide: WorkspaceSlide, path: Path) -> int:
    """Store the areas in the GeoJSON file `path` as corrections, and return how many are new."""
    with slide.open_slide() as opened_slide:
        identity = resolve_slide_identity(store, opened_slide)
        # A new analysis replaces the output from which the file was copied.
        originals_directory = store.path / _ORIGINALS_DIRECTORY
        stored_originals = read_areas(
            file
            for file in originals_directory.glob("*/[!.]*.geojson")
            if store.resolve_alias(file.parent.name) == identity
        )
        output_areas = stored_originals | read_output_areas(slide.results_directory)
        edits, originals = _read_area_edits(path, output_areas)
        width, height = opened_slide.frame.width, opened_slide.frame.height
        for edit in edits:
            assert edit.current
            left, top, right, bottom = edit.current.area_px.bounds
            if right <= 0 or bottom <= 0 or left >= width or top >= height:
                raise QulymphError(
                    f"{path} has an area outside the {width} x {height} pixels of {slide.name}; "
                    "give that slide's areas, in full-resolution pixels."
                )
        if new_ids := originals.keys() - stored_originals.keys():
            _write_originals(
                originals_directory / identity, {key: originals[key] for key in new_ids}
            )
        recorder = AreaRecorder(store, opened_slide, identity, slide.name, slide.results_directory)
        added_count = recorder.record_edits(edits)
        record_fingerprint(store, opened_slide)
    return added_count
