"""The calls that Python makes on one QuPath image, open or saved.

ImageGateway.groovy executes them. They reach it through paquo for a closed project, and as
callbacks of the backend protocol for a project that QuPath has open.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import shapely

from qulymph.data.annotations import Annotation


class Message(msgspec.Struct, tag=True, rename="camel", frozen=True):
    """A JSON object with its class name under `type`. Protocol.groovy has a matching record."""


class Callback(Message, frozen=True):
    """A call on the image of one project entry. `entry_id` is empty outside a project."""

    entry_id: str


class ScanEditsCallback(Callback, frozen=True):
    """See `ImageGateway.scan_edits`."""


class MarkSyncedCallback(Callback, frozen=True):
    """See `ImageGateway.mark_synced`."""


class GetAnnotationsCallback(Callback, frozen=True):
    """See `ImageGateway.get_annotations`."""


class GetAnalysisKeyCallback(Callback, frozen=True):
    """See `ImageGateway.get_analysis_key`."""


class GetMaxCellCountCallback(Callback, frozen=True):
    """See `ImageGateway.get_max_cell_count`."""


class HasResultsCallback(Callback, frozen=True):
    """See `ImageGateway.has_results`."""


class ExportNucleiCallback(Callback, frozen=True):
    """See `ImageGateway.export_nuclei`."""

    path: str


class ImportResultsCallback(Callback, frozen=True):
    """See `ImageGateway.import_results`."""

    directory: str
    import_cells: bool
    z_index: int
    region_wkb_hex: str | None


class SetMetadataCallback(Callback, frozen=True):
    """See `ImageGateway.set_metadata`."""

    metadata: dict[str, str]


class CallbackResult(Message, frozen=True):
    """The value of a callback that succeeded."""

    value: Any = None


class CallbackError(Message, frozen=True):
    """The user's message for a callback that failed."""

    error: str


type SendCallback = Callable[[Callback], Any]
"""Executes a callback in QuPath and returns its value. Raises `QulymphError` if it fails."""


@dataclass(frozen=True)
class ImageGateway:
    """A proxy for the objects of one image in QuPath."""

    entry_id: str
    send_callback: SendCallback

    def scan_edits(self) -> list[dict[str, Any]]:
        """Return the user's edits that may be missing from the correction store."""
        return list(self.send_callback(ScanEditsCallback(self.entry_id)))

    def mark_synced(self) -> str:
        """Record in the image that the edits of the last `scan_edits` are stored.

        Returns a warning about objects that were not taken as corrections, or an empty string.
        """
        return str(self.send_callback(MarkSyncedCallback(self.entry_id)))

    def get_annotations(self) -> list[Annotation]:
        """Return the image's TMA cores and user-created areas, in full-resolution pixels."""
        records = self.send_callback(GetAnnotationsCallback(self.entry_id))
        return [
            Annotation(
                area_px=shapely.from_wkb(record["area"]),
                class_name=record["kind"],
                name=record["name"],
                is_core=record["core"],
                case=record["case"],
            )
            for record in records
        ]

    def get_analysis_key(self) -> str:
        """Return the key of the whole-image results that the image holds, or an empty string."""
        return str(self.send_callback(GetAnalysisKeyCallback(self.entry_id)))

    def get_max_cell_count(self) -> int:
        """Return how many cells QuPath's heap can hold as objects of one image."""
        return int(self.send_callback(GetMaxCellCountCallback(self.entry_id)))

    def has_results(self) -> bool:
        """Return whether the image holds results. The user may have removed them."""
        return bool(self.send_callback(HasResultsCallback(self.entry_id)))

    def export_nuclei(self, path: Path) -> None:
        """Write other tools' detections to `path`, for `read_nucleus_polygons`."""
        self.send_callback(ExportNucleiCallback(self.entry_id, str(path.absolute())))

    def import_results(
        self, directory: Path, import_cells: bool, z_index: int, region_px: shapely.Geometry | None
    ) -> str:
        """Replace the image's results in `region_px` (None: everywhere) with those in `directory`.

        Without `import_cells`, the image's existing detections are classified instead. Returns a
        note about the user's edits that were kept, or an empty string.
        """
        region_wkb_hex = region_px.wkb_hex if region_px else None
        callback = ImportResultsCallback(
            self.entry_id, str(directory.absolute()), import_cells, z_index, region_wkb_hex
        )
        return str(self.send_callback(callback))

    def set_metadata(self, metadata: dict[str, str]) -> None:
        """Replace qulymph's keys in the entry's metadata. The project must be open in QuPath."""
        self.send_callback(SetMetadataCallback(self.entry_id, metadata))
