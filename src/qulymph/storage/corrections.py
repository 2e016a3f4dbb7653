"""A pathologist's corrections, with their history.

The store is append-only: each change is a new JSON file. QuPath, the cell map and a batch can
therefore write to one store without a lock, and a crash loses no earlier change.
"""

import json
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, override

import msgspec
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.errors import ShapelyError

from qulymph.cells.colours import choose_class_colour
from qulymph.cells.table import CellType
from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest, write_atomically
from qulymph.storage.schemas import (
    CELL_CORRECTIONS_FORMAT,
    CORRECTIONS_FORMAT,
    DECODE_ERRORS,
    AreaLabelSchema,
    CorrectionSchema,
    CorrectionsFile,
    Fingerprint,
    encode_struct,
    generate_correction_id,
    read_versioned_json,
)

MAX_LABEL_LENGTH = 100
MAX_CLASS_COUNT = 60
MANUAL_POLYGON_SOURCE = "drawn"
"""The `source` of a nucleus that the user outlined."""
REJECTED_AREA_SOURCE = "rejected area"
"""The `source` of an area that does not have the class in its `label`."""
DEFAULT_CLASSES = (
    CellType("LBC", (221, 68, 85)),
    CellType("CC", (110, 220, 0)),
    CellType("RM", (0, 153, 255)),
    CellType("Other cell", (255, 255, 221)),
)
"""The paper's large B-cells, centrocytes, round medium-sized cells and other cells."""
_SUSPENDED_PREFIX = "suspended:"
"""In `CorrectionStore.withdrawn`, marks an ID whose withdrawal is reversible."""


def _validate_label(label: str) -> None:
    # QuPath reads a colon as the separator of a subclass.
    has_empty_part = not all(part.strip() for part in label.split(":"))
    if len(label) > MAX_LABEL_LENGTH or "\n" in label or has_empty_part:
        raise QulymphError(
            f"A class needs a name of at most {MAX_LABEL_LENGTH} characters, "
            "with text on both sides of any colon."
        )


def _validate_polygon(polygon_px: list[list[float]]) -> None:
    vertices = np.array(polygon_px, float)
    if vertices.shape[1:] != (2,) or len(vertices) < 3 or not np.isfinite(vertices).all():
        raise ValueError("a correction's polygon needs at least 3 finite (x, y) vertices")


@dataclass(frozen=True)
class Correction:
    """A label, deletion or manual outline of one cell.

    Coordinates are pixels in QuPath's frame, which a new pixel size does not change.
    """

    slide_identity: str
    """The digest of the slide's content and frame."""
    slide_name: str
    x: float
    y: float
    label: str | None
    """None for a deletion, or for a manual outline that has no class."""
    source: str
    """The action that created it, such as "point", "relabelled" or `MANUAL_POLYGON_SOURCE`."""
    polygon_px: list[list[float]] | None = None
    """Used as the nucleus if the segmenter finds none here, and always for a manual outline."""
    colour: list[int] | None = None
    object_id: str | None = None
    """The ID of the user's QuPath object that defines it, which every run reads again."""
    time: float = 0.0
    id: str = field(default_factory=generate_correction_id)

    def __post_init__(self) -> None:
        if self.label is not None:
            _validate_label(self.label)
        if self.polygon_px:
            _validate_polygon(self.polygon_px)
        if not np.isfinite([self.x, self.y, self.time]).all():
            raise ValueError("a correction's x, y and time must be finite")
        # bytes() rejects any value that is not an integer from 0 to 255.
        if self.colour and len(bytes(self.colour)) != 3:
            raise ValueError(f"a correction's colour must have 3 channels, not {len(self.colour)}")

    @property
    def is_deletion(self) -> bool:
        """Whether this removes the cell at its position."""
        return self.label is None and self.source != MANUAL_POLYGON_SOURCE

    def translate(self, offset_px: tuple[float, float]) -> Self:
        """Return a copy whose coordinates are larger by the (x, y) `offset_px`."""
        x, y = np.add((self.x, self.y), offset_px).tolist()
        polygon_px = np.add(self.polygon_px, offset_px).tolist() if self.polygon_px else None
        return replace(self, x=x, y=y, polygon_px=polygon_px)


@dataclass(frozen=True, kw_only=True)
class AreaLabel(Correction):
    """A correction of the compartments: `area_px` has the class `label`. (x, y) lies inside it."""

    label: str
    area_px: shapely.Geometry

    def __post_init__(self) -> None:
        super().__post_init__()
        is_polygonal = isinstance(self.area_px, shapely.Polygon | shapely.MultiPolygon)
        if not (self.label and is_polygonal and self.area_px.is_valid and self.area_px.area):
            raise ValueError("an area correction needs a label and a valid, non-empty polygon")

    @property
    def is_rejection(self) -> bool:
        """Whether the area has any class but `label`."""
        return self.source == REJECTED_AREA_SOURCE

    @override
    def translate(self, offset_px: tuple[float, float]) -> Self:
        """Return a copy whose coordinates are larger by the (x, y) `offset_px`."""
        area_px = shapely.make_valid(shapely.affinity.translate(self.area_px, *offset_px))
        return replace(super().translate(offset_px), area_px=area_px)


def compute_corrections_digest(corrections: Iterable[Correction]) -> str:
    """Return a digest of the IDs of `corrections`, in order. Results and models store it."""
    return compute_digest([correction.id for correction in corrections])


def stack_positions_px(corrections: Iterable[Correction]) -> NDArray[np.float64]:
    """Return the (N, 2) x and y of `corrections`, in pixels of QuPath's frame."""
    positions = [(correction.x, correction.y) for correction in corrections]
    return np.array(positions, float).reshape(-1, 2)


def collect_cell_types(
    corrections: Iterable[Correction], initial_types: Iterable[CellType] = ()
) -> tuple[CellType, ...]:
    """Return `initial_types`, followed by the other classes of `corrections` with their colours."""
    colours = dict(initial_types)
    for correction in corrections:
        if (label := correction.label) and label not in colours:
            fallback = choose_class_colour(label, list(colours.values()))
            red, green, blue = correction.colour or dict(DEFAULT_CLASSES).get(label, fallback)
            colours[label] = red, green, blue
    return tuple(CellType(name, colour) for name, colour in colours.items())


@dataclass
class _Change:
    """The decoded content of one file."""

    corrections: list[Correction] = field(default_factory=list)
    withdrawn: dict[str, float] = field(default_factory=dict)
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    aliases: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of identities of one image."""


def _list_files(path: Path) -> list[Path]:
    """Return the files of a corrections directory, oldest first, or the exported file `path`."""
    return [path] if path.is_file() else sorted(path.glob("[!.]*.json"))


def _decode_area(stored: AreaLabelSchema) -> AreaLabel:
    area_px = shapely.from_geojson(json.dumps(stored.area_px))
    return AreaLabel(**msgspec.structs.asdict(stored) | {"area_px": area_px})


def _encode_area(area: AreaLabel) -> AreaLabelSchema:
    return AreaLabelSchema(**vars(area) | {"area_px": shapely.geometry.mapping(area.area_px)})


def _select_cells(corrections: Iterable[Correction]) -> list[Correction]:
    return [correction for correction in corrections if not isinstance(correction, AreaLabel)]


def _select_areas(corrections: Iterable[Correction]) -> list[AreaLabel]:
    return [correction for correction in corrections if isinstance(correction, AreaLabel)]


def has_legacy_corrections(path: Path) -> bool:
    """Return whether 0.5 or earlier wrote the oldest readable file of the store at `path`."""
    for file in _list_files(path):
        with suppress(*DECODE_ERRORS):  # `CorrectionStore` reports a damaged file.
            stored = msgspec.convert(json.loads(file.read_bytes()), CorrectionsFile)
            return stored.areas is msgspec.UNSET
    return False


def _read_change(path: Path) -> _Change:
    try:
        stored = msgspec.convert(read_versioned_json(path, CORRECTIONS_FORMAT), CorrectionsFile)
        corrections = [Correction(**msgspec.structs.asdict(item)) for item in stored.corrections]
        corrections += map(_decode_area, stored.areas or [])
    except (*DECODE_ERRORS, ShapelyError) as error:
        raise QulymphError(
            f"{path} cannot be read as qulymph's corrections ({error}); restore it from a backup, "
            "or give a file that 'qulymph corrections --export' wrote."
        ) from error
    return _Change(corrections, stored.withdrawal_times, stored.fingerprints, stored.aliases)


def _write_change(path: Path, change: _Change) -> None:
    areas = _select_areas(change.corrections)
    stored = CorrectionsFile(
        CORRECTIONS_FORMAT if areas else CELL_CORRECTIONS_FORMAT,
        [CorrectionSchema(**vars(correction)) for correction in _select_cells(change.corrections)],
        change.withdrawn,
        change.fingerprints,
        change.aliases,
        [_encode_area(area) for area in areas],
    )
    text = json.dumps(stored, ensure_ascii=False, default=encode_struct)
    write_atomically(path, text.encode(), durable=True)


def _select_new_items[T](incoming: dict[str, T], existing: dict[str, T]) -> dict[str, T]:
    return {key: value for key, value in incoming.items() if key not in existing}


class CorrectionStore:
    """A snapshot of a corrections directory or exported file, updated by its own writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.withdrawn: dict[str, float] = {}
        """The withdrawal time of each withdrawn correction, by ID."""
        self.fingerprints: dict[str, Fingerprint] = {}
        """By slide identity."""
        self._corrections: dict[str, Correction] = {}
        self._aliases: dict[str, str] = {}
        """Each identity's link towards the smallest identity of the same image."""
        for file in _list_files(path):
            self._apply_change(_read_change(file))

    def __contains__(self, correction_id: str) -> bool:
        return correction_id in self._corrections

    def resolve_alias(self, identity: str) -> str:
        """Return the canonical identity among all linked identities of an image."""
        while identity in self._aliases:
            identity = self._aliases[identity]
        return identity

    def list_all(self, slide_identity: str | None = None) -> list[Correction]:
        """Return the cell and area corrections of one slide or of all, oldest first.

        This includes withdrawn ones.
        """
        corrections: Iterable[Correction] = self._corrections.values()
        if slide_identity is not None:
            identity = self.resolve_alias(slide_identity)
            corrections = (item for item in corrections if item.slide_identity == identity)
        return sorted(corrections, key=lambda correction: (correction.time, correction.id))

    def list_history(self, slide_identity: str | None = None) -> list[Correction]:
        """Return the cell corrections of `list_all`."""
        return _select_cells(self.list_all(slide_identity))

    def list_area_history(self, slide_identity: str | None = None) -> list[AreaLabel]:
        """Return the area corrections of `list_all`."""
        return _select_areas(self.list_all(slide_identity))

    def list_active_areas(self, slide_identity: str | None = None) -> list[AreaLabel]:
        """Return the active area corrections, oldest first. The last one at a point applies."""
        history = self.list_area_history(slide_identity)
        return [area for area in history if area.id not in self.withdrawn]

    def list_active(self, slide_identity: str | None = None) -> list[Correction]:
        """Return the active cell corrections, oldest first. The last one of a cell applies."""
        history = self.list_history(slide_identity)
        return [correction for correction in history if correction.id not in self.withdrawn]

    def add(self, corrections: Iterable[Correction]) -> None:
        """Store `corrections` as the latest, in order, even if another clock was ahead."""
        latest_time = max([time.time(), *(item.time for item in self._corrections.values())])
        timestamped = [
            replace(correction, time=latest_time + 1e-6 * rank)
            for rank, correction in enumerate(corrections, 1)
        ]
        self._append_change(_Change(timestamped))

    def add_fingerprint(self, identity: str, fingerprint: Fingerprint) -> None:
        """Store the fingerprint of the image that has `identity`."""
        self._append_change(_Change(fingerprints={identity: fingerprint}))

    def add_alias(self, identity: str, other_identity: str) -> None:
        """Record that two identities denote one image in one frame."""
        if self.resolve_alias(identity) != self.resolve_alias(other_identity):
            change = _Change(aliases=[(identity, other_identity)])
            self._apply_change(change)
            with suppress(QulymphError):  # In a read-only project, the link lasts for this run.
                self._append_change(change)

    def withdraw(self, correction_ids: Iterable[str]) -> int:
        """Withdraw corrections, and return how many were not withdrawn before."""
        withdrawn = {
            correction_id: time.time()
            for correction_id in correction_ids
            if correction_id not in self.withdrawn
        }
        self._append_change(_Change(withdrawn=withdrawn))
        return len(withdrawn)

    def suspend(self, correction_ids: list[str]) -> None:
        """Withdraw corrections in a way that `restore` can reverse."""
        markers = [_SUSPENDED_PREFIX + correction_id for correction_id in correction_ids]
        self.withdraw(correction_ids + markers)

    def restore(self, corrections: Iterable[Correction]) -> None:
        """Add a copy of each suspended correction, with its original time and a derived ID."""
        copies = [
            replace(correction, id=compute_digest(correction.id, "restored"))
            for correction in corrections
            if _SUSPENDED_PREFIX + correction.id in self.withdrawn
        ]
        self._append_change(_Change([copy for copy in copies if copy.id not in self]))

    def move(self, old_identity: str, new_identity: str, offset_px: tuple[float, float]) -> None:
        """Move a slide's history to a frame whose coordinates are larger by `offset_px`.

        The new IDs are derived from the old ones, so that two processes agree on them.
        """
        change = _Change()
        for correction in self.list_all(old_identity):
            new_id = compute_digest(correction.id)
            if new_id in self:
                continue
            moved = replace(correction.translate(offset_px), slide_identity=new_identity, id=new_id)
            change.corrections.append(moved)
            # The copy of a withdrawn correction is withdrawn too; otherwise the original is.
            withdrawn_id = new_id if correction.id in self.withdrawn else correction.id
            change.withdrawn[withdrawn_id] = time.time()
        self._append_change(change)

    def export(self, path: Path) -> None:
        """Write the complete history to the JSON file `path`."""
        aliases = list(self._aliases.items())
        _write_change(path, _Change(self.list_all(), self.withdrawn, self.fingerprints, aliases))

    def merge(self, other: CorrectionStore) -> list[Correction]:
        """Add the history of `other`, and return the corrections that were new.

        They keep their times, so the latest correction of a cell still applies.
        """
        change = _Change(
            [correction for correction in other.list_all() if correction.id not in self],
            _select_new_items(other.withdrawn, self.withdrawn),
            _select_new_items(other.fingerprints, self.fingerprints),
            sorted(other._aliases.items() - self._aliases.items()),
        )
        self._append_change(change)
        return change.corrections

    def _apply_change(self, change: _Change) -> None:
        """Update the snapshot in memory."""
        for pair in change.aliases:
            smaller, larger = sorted(map(self.resolve_alias, pair))
            if smaller != larger:
                self._aliases[larger] = smaller
        self._corrections |= {correction.id: correction for correction in change.corrections}
        self.withdrawn |= change.withdrawn
        self.fingerprints |= change.fingerprints
        affected = list(self._corrections.values()) if change.aliases else change.corrections
        for correction in affected:
            if correction.slide_identity in self._aliases:
                identity = self.resolve_alias(correction.slide_identity)
                self._corrections[correction.id] = replace(correction, slide_identity=identity)

    def _append_change(self, change: _Change) -> None:
        """Write `change` to a new file and apply it, unless it is empty."""
        if change == _Change():
            return
        if change.corrections:
            corrections = [*self._corrections.values(), *change.corrections]
            active = [item for item in corrections if item.id not in self.withdrawn]
            for kind, selected in ("cell", _select_cells(active)), ("area", _select_areas(active)):
                if len(collect_cell_types(selected)) > MAX_CLASS_COUNT:
                    raise QulymphError(
                        f"A project can have {MAX_CLASS_COUNT} {kind} classes; use fewer."
                    )
        file_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.json"
        _write_change(self.path / file_name, change)
        self._apply_change(change)
