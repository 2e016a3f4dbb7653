"""Converting the areas that a user drew or edited into area corrections."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import shapely

from qulymph.compartments.classes import INTERFOLLICULAR, is_follicle_class
from qulymph.data.geojson import read_geojson
from qulymph.slides.slide import Slide
from qulymph.storage.area_ids import compute_area_id
from qulymph.storage.area_labels import (
    is_standard_area_class,
    normalise_area_class,
    sort_by_precedence,
)
from qulymph.storage.corrections import (
    REJECTED_AREA_SOURCE,
    AreaLabel,
    Correction,
    CorrectionStore,
    stack_positions_px,
)
from qulymph.workspace.slide import SELECTION_DIRECTORY

CELLS_IN_AREA_SOURCE = "area"
"""The `source` of a cell label that an area gave."""
_DRAWN_SOURCE = "drawn area"
_EDITED_SOURCE = "edited area"
_OUTPUT_FILES = "compartments.geojson", "fields.geojson", "regions.geojson", "excluded.geojson"
_MIN_AREA_UM2 = 300
"""A smaller polygon may be the outline of a nucleus, and is below the compartments' resolution."""
_MIN_CHANGE_WIDTH_UM = 6
"""A narrower difference between two outlines is not a correction of its own."""
_MAX_DELETION_COUNT = 20
"""Deleting more compartments at once clears the view, and corrects nothing."""
_ENCLOSED_FRACTION = 0.9
"""A selection encloses an area if it covers at least this fraction of it."""
logger = logging.getLogger(__name__)


class ClassifiedArea(NamedTuple):
    """An area in full-resolution pixels, and the name of its class."""

    area_px: shapely.Geometry
    class_name: str


@dataclass(frozen=True)
class AreaEdit:
    """A user's annotation, which has no `original`, or a change to one of qulymph's areas."""

    current: ClassifiedArea | None
    """None for a deleted compartment."""
    original: ClassifiedArea | None = None
    colour: list[int] | None = None
    object_id: str | None = None
    """The ID of the user's annotation."""
    is_explicit: bool = False
    """Whether the user requested the correction with a command."""


def read_areas(paths: Iterable[Path]) -> dict[str, ClassifiedArea]:
    """Return the areas in those GeoJSON files of `paths` that exist, by area ID."""
    areas = [
        ClassifiedArea(geojson_object.geometry_px, geojson_object.class_name)
        for path in paths
        if path.exists()
        for geojson_object in read_geojson(path)
    ]
    return {compute_area_id(area.class_name, area.area_px): area for area in areas}


def read_output_areas(results_directory: Path) -> dict[str, ClassifiedArea]:
    """Return qulymph's latest annotations of a slide and of its selection, by area ID."""
    directories = results_directory, results_directory / SELECTION_DIRECTORY
    return read_areas(directory / name for directory in directories for name in _OUTPUT_FILES)


def _is_same_class(class_name: str, other_class_name: str) -> bool:
    return normalise_area_class(class_name) == normalise_area_class(other_class_name)


def _make_valid(area: ClassifiedArea | None) -> ClassifiedArea | None:
    if area is None:
        return None
    area_px = shapely.make_valid(area.area_px, method="structure", keep_collapsed=False)
    return area._replace(area_px=area_px)


def _get_content(area: AreaLabel) -> tuple[str, str | None, bool]:
    """Return the values that are equal if two corrections are duplicates."""
    return compute_area_id(area.label, area.area_px), area.object_id, area.is_rejection


def _select_new_areas(candidates: list[AreaLabel], active: list[AreaLabel]) -> list[AreaLabel]:
    """Return the `candidates` that duplicate no `active` correction, or one that is overridden."""
    if not candidates:
        return []
    candidate_contents = [_get_content(area) for area in candidates]
    active_contents = [_get_content(area) for area in active]
    index_by_content = {content: index for index, content in enumerate(active_contents)}
    new_areas: list[AreaLabel] = []
    for area, content in zip(candidates, candidate_contents, strict=True):
        if content in index_by_content:
            later_areas = [
                active[index]
                for index in range(index_by_content[content], len(active))
                if active_contents[index] not in candidate_contents
            ]
            if not any(other.area_px.intersects(area.area_px) for other in later_areas + new_areas):
                continue
        new_areas.append(area)
    return new_areas


@dataclass(frozen=True)
class AreaRecorder:
    """Adds the area edits of one slide to `store`."""

    store: CorrectionStore
    slide: Slide
    slide_identity: str
    slide_name: str
    results_directory: Path | None

    def record_edits(self, edits: Sequence[AreaEdit]) -> int:
        """Store the corrections in `edits` that are new, and return their number."""
        edits = [
            replace(edit, current=_make_valid(edit.current), original=_make_valid(edit.original))
            for edit in edits
        ]
        compartment_edits = self._drop_bulk_deletions([edit for edit in edits if edit.original])
        history = self.store.list_area_history(self.slide_identity)
        active = self.store.list_active_areas(self.slide_identity)
        # For each annotation, the correction that is active or was withdrawn last.
        history.sort(key=lambda area: self.store.withdrawn.get(area.id, float("inf")))
        latest_by_object = {area.object_id: area for area in history if area.object_id}

        # A later correction overrides an earlier one: labels follow rejections, and an area
        # follows any larger one that may contain it.
        labels = [area for edit in compartment_edits for area in self._convert_label(edit)]
        for edit in edits:
            if not edit.original:
                labels += self._convert_annotation(edit, latest_by_object.get(edit.object_id or ""))
        labels.sort(key=lambda area: -area.area_px.area)
        rejections = [
            area for edit in compartment_edits for area in self._convert_rejection(edit, active)
        ]
        added = _select_new_areas(rejections + labels, active)
        self.store.add(added)
        self.store.withdraw(
            latest_by_object[area.object_id].id
            for area in added
            if area.object_id and area.object_id in latest_by_object
        )
        return len(added)

    @cached_property
    def _output_ids(self) -> Collection[str]:
        return read_output_areas(self.results_directory) if self.results_directory else ()

    @cached_property
    def _cell_labels(self) -> list[Correction]:
        return self.store.list_active(self.slide_identity)

    @cached_property
    def _cell_label_object_ids(self) -> set[str | None]:
        return {label.object_id for label in self._cell_labels}

    @cached_property
    def _cell_label_sources(self) -> set[tuple[str | None, str | None]]:
        """The object ID and class of every cell label, including withdrawn ones."""
        history = self.store.list_history(self.slide_identity)
        return {(label.object_id, label.label) for label in history}

    def _drop_bulk_deletions(self, edits: list[AreaEdit]) -> list[AreaEdit]:
        deletion_count = sum(edit.current is None for edit in edits)
        if deletion_count <= _MAX_DELETION_COUNT:
            return edits
        logger.warning(
            "%s: deleting %d compartments at once is not taken as a correction; the limit is %d.",
            self.slide_name,
            deletion_count,
            _MAX_DELETION_COUNT,
        )
        return [edit for edit in edits if edit.current]

    def _create_label(
        self, area_px: shapely.Geometry, class_name: str, source: str, edit: AreaEdit | None = None
    ) -> Iterator[AreaLabel]:
        """Yield the correction for `area_px`, unless its area is below the minimum."""
        if area_px.area * self.slide.mpp.prod() >= _MIN_AREA_UM2:
            position = area_px.representative_point()
            yield AreaLabel(
                slide_identity=self.slide_identity,
                slide_name=self.slide_name,
                x=position.x,
                y=position.y,
                label=class_name,
                source=source,
                colour=edit.colour if edit else None,
                object_id=edit.object_id if edit else None,
                area_px=area_px,
            )

    def _subtract(
        self, area_px: shapely.Geometry, others_px: Sequence[shapely.Geometry]
    ) -> shapely.Geometry:
        """Return `area_px` without `others_px`, and without the slivers that this leaves."""
        radius_px = _MIN_CHANGE_WIDTH_UM / 2 / self.slide.mpp.mean()
        difference_px = area_px.difference(shapely.union_all(others_px))
        return difference_px.buffer(-radius_px, quad_segs=2).buffer(radius_px, quad_segs=2)

    def _has_labelled_cells(self, compartment: ClassifiedArea) -> bool:
        """Return whether cell labels that an area gave span half of `compartment`, in its class.

        The edit of a compartment has no object ID by which to find its labels.
        """
        area_px, class_name = compartment
        positions_px = stack_positions_px(
            label
            for label in self._cell_labels
            if label.source == CELLS_IN_AREA_SOURCE and label.label == class_name
        )
        inner_px = positions_px[shapely.contains_xy(area_px, positions_px)]
        hull_px = shapely.MultiPoint(inner_px).convex_hull
        return bool(2 * hull_px.intersection(area_px).area >= area_px.area)

    def _convert_annotation(self, edit: AreaEdit, previous: AreaLabel | None) -> list[AreaLabel]:
        """Return the correction that a user's annotation gives, if it is one and is new."""
        assert edit.current
        area_px, class_name = edit.current
        if not edit.is_explicit:
            has_active_correction = (
                previous is not None
                and previous.label == class_name
                and previous.id not in self.store.withdrawn
            )
            is_cell_label = (
                edit.object_id in self._cell_label_object_ids
                or (edit.object_id, class_name) in self._cell_label_sources
            )
            if not has_active_correction and (
                is_cell_label or not is_standard_area_class(class_name)
            ):
                return []
        labels = list(self._create_label(area_px, class_name, _DRAWN_SOURCE, edit))
        if edit.is_explicit:
            return labels
        area_id = compute_area_id(class_name, area_px)
        # An annotation is sent at every run, and must not undo a withdrawal.
        is_known = previous and compute_area_id(previous.label, previous.area_px) == area_id
        if is_known or area_id == edit.object_id:
            return []
        if area_id in self._output_ids:
            # A copy of a compartment is stored as withdrawn, so that it is still recognised after
            # the results have changed.
            self.store.withdraw(label.id for label in labels)
            self.store.add(labels)
            return []
        return labels

    def _convert_label(self, edit: AreaEdit) -> Iterator[AreaLabel]:
        """Yield the area that the edit of a compartment assigns to its current class."""
        assert edit.original
        if edit.current is None:
            return
        area_px, class_name = edit.current
        is_reclassified = not _is_same_class(class_name, edit.original.class_name)
        if is_reclassified and not edit.is_explicit and self._has_labelled_cells(edit.current):
            return
        # The rest of a reshaped area may span the slide, and is still only a prediction.
        if not (is_reclassified or edit.is_explicit or is_follicle_class(class_name)):
            area_px = self._subtract(area_px, [edit.original.area_px])
        yield from self._create_label(area_px, class_name, _EDITED_SOURCE, edit)

    def _convert_rejection(self, edit: AreaEdit, active: list[AreaLabel]) -> Iterator[AreaLabel]:
        """Yield the part of a compartment that the edit removed."""
        assert edit.original
        area_px, class_name = edit.original
        # This class is removed to uncover or make room for other areas.
        if _is_same_class(class_name, INTERFOLLICULAR):
            return
        # Deleting the compartment under an annotation of its class only removes a duplicate.
        retained_px = [
            area.area_px
            for area in active
            if area.object_id and _is_same_class(area.label, class_name)
        ]
        if edit.current:
            retained_px.append(edit.current.area_px)
        removed_px = self._subtract(area_px, retained_px) if retained_px else area_px
        yield from self._create_label(removed_px, class_name, REJECTED_AREA_SOURCE)


def _is_selected(
    area: AreaLabel, later_areas: Sequence[AreaLabel], selection_px: shapely.Geometry
) -> bool:
    """Return whether `selection_px` encloses `area`, or half of what `later_areas` leave of it."""
    overlap_px = area.area_px.intersection(selection_px)
    if not overlap_px.area:
        return False
    if overlap_px.area >= _ENCLOSED_FRACTION * area.area_px.area:
        return True
    overriding_px = [
        other.area_px
        for other in later_areas
        if not other.is_rejection and other.area_px.intersects(area.area_px)
    ]
    effective_px = area.area_px.difference(shapely.union_all(overriding_px))
    return bool(2 * effective_px.intersection(selection_px).area >= effective_px.area > 0)


def withdraw_areas_within(
    store: CorrectionStore, slide: Slide, slide_identity: str, selection_px: shapely.Geometry | None
) -> int:
    """Withdraw the areas that lie mostly in `selection_px` (None: all), and return their number.

    Parts of `selection_px` below the minimum area are cells, and select no area.
    """
    areas = sort_by_precedence(store.list_active_areas(slide_identity))
    if areas and selection_px is not None:
        parts_px = shapely.get_parts(shapely.make_valid(selection_px))
        is_large = shapely.area(parts_px) * slide.mpp.prod() >= _MIN_AREA_UM2
        selection_px = shapely.union_all(parts_px[is_large])
        areas = [
            area
            for index, area in enumerate(areas)
            if _is_selected(area, areas[index + 1 :], selection_px)
        ]
    return store.withdraw(area.id for area in areas)
