"""Asking QuPath to show a cell.

The backend can send the plugin a message only during a request, so the target is written to a file
that CellMapNavigator.groovy polls. The plugin acknowledges it by deleting the file.
"""

import json
import threading
import time
from pathlib import Path

from qulymph.errors import QulymphError
from qulymph.filesystem import write_atomically
from qulymph.qupath.entries import get_analysed_plane
from qulymph.workspace.slide import WorkspaceSlide

_ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 2.0
_POLL_INTERVAL_SECONDS = 0.05


class QuPathNavigator:
    """Sends one target at a time through `target_file`, whose path the plugin chose."""

    def __init__(self, target_file: Path) -> None:
        self._target_file = target_file
        self._lock = threading.Lock()

    def show_position(self, slide: WorkspaceSlide, x_px: float, y_px: float, mpp: float) -> None:
        """Centre QuPath's viewer on a position. Raises QulymphError without an acknowledgement."""
        target = {
            "entryId": slide.entry.entry_id,
            "x": x_px,
            "y": y_px,
            "zIndex": get_analysed_plane(slide.summary) or 0,
            "mpp": mpp,
        }
        with self._lock:
            write_atomically(self._target_file, json.dumps(target).encode())
            deadline = time.monotonic() + _ACKNOWLEDGEMENT_TIMEOUT_SECONDS
            while self._target_file.exists():
                if time.monotonic() > deadline:
                    # Otherwise the viewer would move later, when the user does not expect it.
                    self._target_file.unlink(missing_ok=True)
                    raise QulymphError(
                        "QuPath did not show the cell: it is busy, has a dialog open, or has no "
                        f"{slide.name} in its open project."
                    )
                time.sleep(_POLL_INTERVAL_SECONDS)
