"""Finding the cells and areas that two correction stores label differently."""

import numpy as np
import shapely

from qulymph.storage.area_labels import normalise_area_class
from qulymph.storage.corrections import AreaLabel, Correction, CorrectionStore, stack_positions_px

_POINT_RADIUS_PX = 12
"""Corrections without a polygon that are this close refer to the same nucleus."""


def _build_nucleus_polygon(correction: Correction) -> shapely.Geometry:
    if correction.polygon_px:
        return shapely.Polygon(correction.polygon_px)
    return shapely.Point(correction.x, correction.y).buffer(_POINT_RADIUS_PX)


def _match_latest(
    local: list[Correction], incoming: list[Correction]
) -> list[tuple[Correction, Correction]]:
    """Pair the latest local and the latest incoming correction of each nucleus that has both."""
    corrections = local + incoming
    tree = shapely.STRtree([_build_nucleus_polygon(correction) for correction in corrections])
    centres = shapely.points(stack_positions_px(corrections))
    index_pairs = np.sort(tree.query(centres, "within"), axis=0).T.tolist()
    # Both lists are in chronological order, so the last pair for a key is its latest.
    local_by_incoming = {
        incoming_index: local_index
        for local_index, incoming_index in sorted(index_pairs)
        if local_index < len(local) <= incoming_index
    }
    incoming_by_local = {
        local_index: incoming_index
        for incoming_index, local_index in sorted(local_by_incoming.items())
    }
    return [
        (corrections[local_index], corrections[incoming_index])
        for local_index, incoming_index in incoming_by_local.items()
    ]


def _are_areas_in_conflict(first: AreaLabel, second: AreaLabel) -> bool:
    """Return whether the two contradict each other on at least half of the smaller one."""
    has_same_class = normalise_area_class(first.label) == normalise_area_class(second.label)
    if first.is_rejection or second.is_rejection:
        is_contradictory = has_same_class and first.is_rejection != second.is_rejection
    else:
        is_contradictory = not has_same_class
    min_area = min(first.area_px.area, second.area_px.area)
    return is_contradictory and 2 * first.area_px.intersection(second.area_px).area >= min_area


def _find_area_conflicts(
    local_store: CorrectionStore, other_store: CorrectionStore
) -> list[tuple[Correction, Correction]]:
    conflicts: list[tuple[Correction, Correction]] = []
    for incoming in other_store.list_active_areas():
        if incoming.id not in local_store:
            conflicts += [
                (local, incoming)
                for local in local_store.list_active_areas(incoming.slide_identity)
                if local.id not in other_store and _are_areas_in_conflict(local, incoming)
            ]
    return conflicts


def find_conflicts(
    local_store: CorrectionStore, other_store: CorrectionStore
) -> list[tuple[Correction, Correction]]:
    """Return the (local, other) pairs of active corrections that disagree on a cell or area."""
    conflicts = _find_area_conflicts(local_store, other_store)
    for identity in sorted({correction.slide_identity for correction in other_store.list_active()}):
        local = [
            correction
            for correction in local_store.list_active(identity)
            if correction.id not in other_store.withdrawn
        ]
        incoming = [
            correction
            for correction in other_store.list_active(identity)
            if correction.id not in local_store
        ]
        for local_correction, incoming_correction in _match_latest(local, incoming):
            if local_correction.label != incoming_correction.label:
                conflicts.append((local_correction, incoming_correction))
    return conflicts
