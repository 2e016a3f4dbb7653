"""Converting the user's edits in QuPath into corrections."""

from pathlib import Path
from typing import Any

import numpy as np
import shapely

from qulymph.cells.classifier import CellClassifier
from qulymph.cells.corrections import CORRECTION_RADIUS_UM
from qulymph.cells.segmenters.imported import NUCLEUS_AREA_RANGE_UM2
from qulymph.slides.slide import Slide
from qulymph.storage.corrections import (
    DEFAULT_CLASSES,
    MANUAL_POLYGON_SOURCE,
    Correction,
    CorrectionStore,
    stack_positions_px,
)
from qulymph.storage.identity import record_fingerprint, resolve_slide_identity
from qulymph.workspace.area_edits import (
    CELLS_IN_AREA_SOURCE,
    AreaEdit,
    AreaRecorder,
    ClassifiedArea,
    withdraw_areas_within,
)
from qulymph.workspace.label_sources import SOURCES_REPORT, synchronise_label_sources

type Edit = dict[str, Any]
"""One JSON record from ImageEdits.groovy.

`x`, `y`, `label` and `colour` are the fields of a `Correction`; `how`, `outline` and `origin` are
its `source`, `polygon_px` and `object_id`. `asked` is true for an explicit edit, which the user
has just requested with a command. `unasked` is true for an implicit edit, read from an annotation
that may have another purpose.

A record whose `how` is in `_AREA_EDIT_TYPES` has no position. Its `area` and `label` are the
current state, and `originalArea` and `originalLabel` are those with which a compartment was
imported. Areas are hexadecimal WKB.
"""

_TISSUE_CLASSES = {"Tumor", "Stroma", "Immune cells", "Necrosis", "Other", "Positive", "Negative"}
"""QuPath's default classes. An annotation with one marks tissue, even if cells use the name too."""
_AREA_EDIT_TYPES = "area annotation", "compartment"
_MAX_IMPLICIT_NUCLEUS_AREA_UM2 = 300
"""A larger polygon is accepted as a nucleus only if the user requests it."""


def _normalise_nucleus_polygon(
    vertices_px: list[list[float]], slide: Slide, is_implicit: bool
) -> list[list[float]] | None:
    """Return the vertices of a valid, simplified polygon; None if its area is not a nucleus's."""
    min_area_um2, max_area_um2 = NUCLEUS_AREA_RANGE_UM2
    if is_implicit:
        max_area_um2 = _MAX_IMPLICIT_NUCLEUS_AREA_UM2
    polygon = shapely.Polygon(vertices_px)
    if not min_area_um2 <= polygon.convex_hull.area * slide.mpp.prod() <= max_area_um2:
        return None
    if not polygon.is_valid:
        polygon = polygon.convex_hull
    vertices = shapely.get_coordinates(polygon.simplify(0.1).exterior)[:-1]
    return list(vertices.round(2).tolist())


def _collect_cell_class_names(
    store: CorrectionStore, edits: list[Edit], cell_classifier: CellClassifier
) -> set[str]:
    """Return the class names that make an implicit edit a cell label."""
    learned_types = cell_classifier.cell_types[len(cell_classifier.rules.cell_types) :]
    names = {cell_type.name for cell_type in (*DEFAULT_CLASSES, *learned_types)}
    names |= {correction.label for correction in store.list_active() if correction.label}
    names |= {edit.get("label", "") for edit in edits if not edit.get("unasked")}
    return names - _TISSUE_CLASSES


def _convert_edit(
    edit: Edit, slide: Slide, identity: str, slide_name: str, cell_class_names: set[str]
) -> Correction | None:
    """Return the correction that `edit` describes; None if it does not refer to a cell."""
    is_implicit = bool(edit.get("unasked"))
    if is_implicit and edit["label"] not in cell_class_names:
        return None
    polygon_px = edit.get("outline")
    if edit["how"] == MANUAL_POLYGON_SOURCE:
        polygon_px = _normalise_nucleus_polygon(edit["outline"], slide, is_implicit)
        if not polygon_px:
            return None
    return Correction(
        slide_identity=identity,
        slide_name=slide_name,
        x=edit["x"],
        y=edit["y"],
        label=edit.get("label"),
        source=edit["how"],
        polygon_px=polygon_px,
        colour=edit.get("colour"),
        object_id=edit.get("origin"),
    )


def _parse_area(wkb_hex: str | None, class_name: str | None) -> ClassifiedArea | None:
    return ClassifiedArea(shapely.from_wkb(wkb_hex), class_name) if wkb_hex and class_name else None


def _parse_area_edit(edit: Edit) -> AreaEdit:
    return AreaEdit(
        _parse_area(edit.get("area"), edit.get("label")),
        _parse_area(edit.get("originalArea"), edit.get("originalLabel")),
        edit.get("colour"),
        edit.get("origin"),
        is_explicit=bool(edit.get("asked")),
    )


def _get_content(correction: Correction) -> tuple[str | None, str | None, float, float]:
    """Return the fields that are equal if two corrections are duplicates."""
    return correction.object_id, correction.label, correction.x, correction.y


def record_edits(
    store: CorrectionStore,
    slide: Slide,
    name: str,
    edits: list[Edit],
    cell_classifier: CellClassifier,
    results_directory: Path | None = None,
) -> None:
    """Add the `edits` of the image `name` to `store`, skipping those that it already has.

    `results_directory` is that of the image's project entry.
    """
    identity = resolve_slide_identity(store, slide)
    source_reports = [edit for edit in edits if edit["how"] == SOURCES_REPORT]
    cell_edits = [edit for edit in edits if edit["how"] not in (SOURCES_REPORT, *_AREA_EDIT_TYPES)]
    area_edits = [_parse_area_edit(edit) for edit in edits if edit["how"] in _AREA_EDIT_TYPES]
    cell_class_names = _collect_cell_class_names(store, cell_edits, cell_classifier)
    for report in source_reports:
        synchronise_label_sources(store, identity, name, report, results_directory)

    active = store.list_active(identity)
    active_contents = {_get_content(correction) for correction in active}
    active_positions_px = stack_positions_px(active)
    # For each object, the correction that is active or was withdrawn last.
    history = sorted(
        store.list_history(identity),
        key=lambda correction: store.withdrawn.get(correction.id, np.inf),
    )
    latest_by_object = {
        correction.object_id: correction for correction in history if correction.object_id
    }
    added = []
    superseded_ids = []
    for edit in cell_edits:
        correction = _convert_edit(edit, slide, identity, name, cell_class_names)
        if not correction:
            continue
        same_object = latest_by_object.get(correction.object_id or "")
        if edit.get("asked") or not correction.object_id:
            offsets_um = abs(active_positions_px - (correction.x, correction.y)) * slide.mpp
            nearby_indices = np.flatnonzero((offsets_um < CORRECTION_RADIUS_UM).all(1))
            previous = active[nearby_indices[-1]] if len(nearby_indices) else None
        elif _get_content(correction) in active_contents:
            continue
        else:
            # An object that the user keeps is sent at every run, and must not undo a withdrawal.
            previous = same_object
        if previous and _get_content(previous) == _get_content(correction):
            continue
        added.append(correction)
        # An area gives many labels the same object ID, and none of them supersedes another.
        if same_object and correction.source != CELLS_IN_AREA_SOURCE:
            superseded_ids.append(same_object.id)
    store.add(added)
    store.withdraw(superseded_ids)
    if area_edits:
        recorder = AreaRecorder(store, slide, identity, name, results_directory)
        recorder.record_edits(area_edits)
    record_fingerprint(store, slide)


def withdraw_within(
    store: CorrectionStore, slide: Slide, area_px: shapely.Geometry | None, only_deletions: bool
) -> int:
    """Withdraw the corrections that `area_px` selects, and return their number.

    It selects the cells within 1 µm, and areas as in `withdraw_areas_within`. With no `area_px`,
    this applies to the entire slide.
    """
    identity = resolve_slide_identity(store, slide)
    area_count = 0 if only_deletions else withdraw_areas_within(store, slide, identity, area_px)
    expanded_px = area_px.buffer(1 / slide.mpp[0]) if area_px else None
    return area_count + store.withdraw(
        correction.id
        for correction in store.list_active(identity)
        if (not expanded_px or shapely.contains_xy(expanded_px, correction.x, correction.y))
        and (correction.is_deletion or not only_deletions)
    )
