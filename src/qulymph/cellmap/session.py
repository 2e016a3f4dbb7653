"""The endpoints that the cell map's page calls."""

import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, Self

import numpy as np

from qulymph.cellmap.history import Labelling, PageHistory
from qulymph.cellmap.navigation import QuPathNavigator
from qulymph.cellmap.predictions import MapPredictions
from qulymph.cellmap.sample import MapSample
from qulymph.cellmap.server import MapServer
from qulymph.cellmap.thumbnails import render_thumbnails
from qulymph.cells.table import CellType
from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress, ignore_progress
from qulymph.storage.corrections import DEFAULT_CLASSES, CorrectionStore, collect_cell_types
from qulymph.storage.settings import load_corrections
from qulymph.workspace.base import Workspace

type Json = dict[str, Any]

_THUMBNAIL_UM = 18.0
_THUMBNAIL_PX = 96
_CONTEXT_UM = 80.0
_CONTEXT_PX = 320
_NO_CONFIDENCE = -1


class MapSession:
    """A map of a fixed sample of cells. Corrections and retraining change only its colours.

    Each endpoint reloads the corrections, since QuPath may add to them while the page is open.
    `page_id` identifies a browser tab, which has its own undo history.
    """

    def __init__(self, workspace_directory: Path, sample: MapSample, pipeline: Pipeline) -> None:
        self._corrections_directory = load_corrections(workspace_directory).path
        self._sample = sample
        self._predictions = MapPredictions(sample.cells, pipeline, workspace_directory)
        self._histories: dict[str, PageHistory] = defaultdict(lambda: PageHistory(sample))
        self._navigator: QuPathNavigator | None = None
        self._lock = threading.RLock()

    @classmethod
    def from_workspace(
        cls, workspace: Workspace, pipeline: Pipeline, progress: Progress = ignore_progress
    ) -> Self:
        """Return the session of the workspace's analysed slides."""
        sample = MapSample.from_workspace(workspace, pipeline, progress)
        return cls(workspace.directory, sample, pipeline)

    def start_server(self, navigation_file: Path | None = None) -> MapServer:
        """Serve the page on a free loopback port. `navigation_file` is polled by QuPath."""
        self._navigator = QuPathNavigator(navigation_file) if navigation_file else None
        return MapServer(
            {
                "layout": self.get_layout,
                "revision": self.get_revision,
                "state": self.get_state,
                "label": self.label_cells,
                "undo": self.undo_labelling,
                "redo": self.redo_labelling,
                "gallery": self.render_gallery,
                "context": self.render_context,
                "navigate": self.show_in_qupath,
            },
            polled_routes={"revision"},
        )

    def get_layout(self) -> Json:
        """Return what never changes: each cell's position on the map and on its slide."""
        sample = self._sample
        x, y = sample.positions.T.astype(float).round(5).tolist()
        x_um, y_um = sample.cells.centres_um.T.round(1).tolist()
        return {
            "x": x,
            "y": y,
            "xUm": x_um,
            "yUm": y_um,
            "slideIndices": sample.slide_indices.tolist(),
            "slides": [
                {"name": slide.source.name, "mpp": slide.mpp.tolist()} for slide in sample.slides
            ],
            "canNavigate": self._navigator is not None,
        }

    def get_revision(self) -> Json:
        """Return a `revision` that changes with the corrections and the current model."""
        with self._lock:
            predictions = self._predictions
            predictions.follow_current_model()
            # The store is append-only, so the file count identifies its content.
            file_count = len(list(self._corrections_directory.glob("[!.]*.json")))
            revision = compute_digest(file_count, predictions.model_key, predictions.warning)
        return {"revision": revision}

    def get_state(self, page_id: str = "") -> Json:
        """Return each cell's label and prediction, and the next undo and redo of `page_id`."""
        with self._lock:
            # Read first, so that a concurrent write makes the page request the state again.
            revision = self.get_revision()
            store = self._load_store()
            predictions = self._predictions
            cell_types = collect_cell_types(store.list_active(), predictions.classifier.cell_types)
            index_by_label: dict[str | None, int | None] = {None: None, "": -1}
            index_by_label |= {cell_type.name: index for index, cell_type in enumerate(cell_types)}
            confidences = np.nan_to_num(predictions.confidences.astype(float), nan=_NO_CONFIDENCE)
            history = self._histories[page_id]
            return {
                **revision,
                "modelName": predictions.model_name,
                "warning": predictions.warning,
                "cellTypes": [cell_type._asdict() for cell_type in cell_types],
                "labelClasses": [item._asdict() for item in self._list_label_classes(store)],
                "labelIndices": [index_by_label[item] for item in self._sample.find_labels(store)],
                "predictedIndices": predictions.type_indices.tolist(),
                "confidences": confidences.round(2).tolist(),
                "undo": _describe_last_labelling(history.undo_stack),
                "redo": _describe_last_labelling(history.redo_stack),
            }

    def label_cells(self, page_id: str, cell_indices: list[int], class_name: str) -> Json:
        """Label `cell_indices`, and return the state with the `storedCount` of new labels.

        A cell that already has the label is skipped, so a repeated request stores nothing.
        `class_name` matches an existing class regardless of letter case.
        """
        class_name = class_name.strip()
        if not class_name:
            raise QulymphError("A cell class needs a name.")
        mask = self._sample.build_mask(cell_indices)
        with self._lock:
            store = self._load_store()
            cell_types = *self._predictions.classifier.cell_types, *self._list_label_classes(store)
            names = {cell_type.name.casefold(): cell_type.name for cell_type in cell_types}
            class_name = names.get(class_name.casefold(), class_name)
            mask &= [label not in (class_name, None) for label in self._sample.find_labels(store)]
            if mask.any():
                labelling = Labelling(np.flatnonzero(mask).tolist(), class_name)
                self._histories[page_id].add_labelling(store, labelling)
            return {**self.get_state(page_id), "storedCount": int(mask.sum())}

    def undo_labelling(self, page_id: str, labelling_id: str) -> Json:
        """Withdraw the page's latest labelling if it has `labelling_id`, and return the state."""
        with self._lock:
            self._histories[page_id].undo_labelling(self._load_store(), labelling_id)
            return self.get_state(page_id)

    def redo_labelling(self, page_id: str, labelling_id: str) -> Json:
        """Reverse the page's latest undo if it was of `labelling_id`, and return the state."""
        with self._lock:
            self._histories[page_id].redo_labelling(self._load_store(), labelling_id)
            return self.get_state(page_id)

    def render_gallery(self, cell_indices: list[int]) -> bytes:
        """Return a JPEG with one row of square thumbnails, in the order of `cell_indices`."""
        return render_thumbnails(self._sample, cell_indices, _THUMBNAIL_UM, _THUMBNAIL_PX)

    def render_context(self, cell_index: int) -> bytes:
        """Return a JPEG of the tissue around one cell."""
        return render_thumbnails(self._sample, [cell_index], _CONTEXT_UM, _CONTEXT_PX)

    def show_in_qupath(self, cell_index: int) -> Json:
        """Centre QuPath's viewer on one cell, after opening its image if necessary."""
        if self._navigator is None:
            raise QulymphError("This map was not opened from QuPath.")
        slide, cell = self._sample.select_cell(cell_index)
        x_px, y_px = (cell.centres_um[0] / slide.mpp).tolist()
        self._navigator.show_position(slide.source, x_px, y_px, float(slide.mpp.mean()))
        return {}

    def _load_store(self) -> CorrectionStore:
        return CorrectionStore(self._corrections_directory)

    def _list_label_classes(self, store: CorrectionStore) -> tuple[CellType, ...]:
        """Return the default classes, the learned ones, and those of the active corrections."""
        stages = self._predictions.classifier.stages
        learned_types = [cell_type for stage in stages for cell_type in stage.classes]
        return collect_cell_types(store.list_active(), (*DEFAULT_CLASSES, *learned_types))


def _describe_last_labelling(stack: list[Labelling]) -> Json | None:
    if not stack:
        return None
    labelling = stack[-1]
    return {
        "id": labelling.id,
        "className": labelling.class_name,
        "cellIndices": labelling.cell_indices,
    }
