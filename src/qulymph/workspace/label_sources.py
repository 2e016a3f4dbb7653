"""Keeps a label active exactly as long as the annotation that created it exists.

A label source is a correction's object ID together with its label. LabelSources.groovy reports the
sources that an image has, and those that were removed from it. Only a reported removal suspends a
label, so labels from a merge, from another entry or from an unsaved image are not affected.
"""

import logging
from pathlib import Path
from typing import Any

from qulymph.filesystem import remove_file, write_atomically
from qulymph.qupath.entries import read_entries
from qulymph.storage.corrections import Correction, CorrectionStore

SOURCES_REPORT = "sources"
"""The edit type (`how`) of the report, which is sent among the edits."""
_SOURCES_FILE = "label-sources.txt"
_SCAN_CACHE_FILE = "settled.txt"
"""Written by StoredImage.groovy, which does not rescan an image while this file is current."""
logger = logging.getLogger(__name__)


def _format_source(correction: Correction) -> str:
    return f"{correction.object_id}\t{correction.label or ''}"


def _parse_annotation_id(object_id: str) -> str:
    """Strip the coordinates that follow the annotation's ID in the object ID of a point."""
    return object_id.split(" ")[0]


def _read_sources_of_other_entries(
    results_directory: Path, store: CorrectionStore, slide_identity: str
) -> set[str]:
    """Return the sources in the project's other entries of the same slide.

    QuPath's "Duplicate image" copies annotations with their IDs. Removed entries are ignored.
    """
    entry_id = results_directory.parent.name
    sources: set[str] = set()
    for project_path in results_directory.parents[2].glob("*.qpproj"):
        for entry in read_entries(project_path):
            path = entry.get_results_directory(project_path) / _SOURCES_FILE
            if entry.entry_id != entry_id and path.exists():
                other_identity, *other_sources = path.read_text("utf-8", "replace").split("\n")
                if store.resolve_alias(other_identity) == slide_identity:
                    sources.update(other_sources)
    return sources


def _find_untracked_removed_points(
    corrections: list[Correction], existing_sources: set[str]
) -> set[str]:
    """Return the points that were removed from an existing annotation, in an image saved by 0.4."""
    annotation_ids = {_parse_annotation_id(source) for source in existing_sources}
    point_sources = {
        _format_source(correction)
        for correction in corrections
        if correction.source == "point"
        and _parse_annotation_id(str(correction.object_id)) in annotation_ids
    }
    return point_sources - existing_sources


def synchronise_label_sources(
    store: CorrectionStore,
    slide_identity: str,
    image_name: str,
    report: dict[str, Any],
    results_directory: Path | None,
) -> None:
    """Suspend the labels of the sources that `report` lists as removed, and restore the others."""
    existing_sources = set(report["present"])
    removed_sources = set(report["removed"])
    active_corrections = [
        *store.list_active(slide_identity),
        *store.list_active_areas(slide_identity),
    ]
    if report["isFirstReport"]:
        removed_sources |= _find_untracked_removed_points(active_corrections, existing_sources)
    if results_directory:
        lines = [slide_identity, *sorted(existing_sources)]
        write_atomically(results_directory / _SOURCES_FILE, "\n".join(lines).encode())
        if removed_sources:
            removed_sources -= _read_sources_of_other_entries(
                results_directory, store, slide_identity
            )
    orphan_ids = [
        correction.id
        for correction in active_corrections
        if _format_source(correction) in removed_sources
    ]
    if orphan_ids:
        if results_directory:
            # If the open image is closed unsaved, a rescan of the saved one must restore them.
            remove_file(results_directory / _SCAN_CACHE_FILE)
        store.suspend(orphan_ids)
        logger.warning(
            "%s: withdrew %d labels whose annotation was deleted, moved or given another class.",
            image_name,
            len(orphan_ids),
        )
    store.restore(
        correction
        for correction in store.list_all(slide_identity)
        if _format_source(correction) in existing_sources
    )
