"""The cell classifier's output for a map's cells, which follows the workspace's current model."""

from pathlib import Path

from qulymph.cellmap.sample import compute_input_key
from qulymph.cells.table import CellTable
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.storage.settings import get_current_model

_UNREADABLE_MODEL = Path()
"""Equals no model's directory, so loading is attempted again at the next request."""


class MapPredictions:
    """The (N,) `type_indices` and `confidences` of N cells under `classifier`. Not thread-safe."""

    def __init__(self, cells: CellTable, pipeline: Pipeline, workspace_directory: Path) -> None:
        self.warning = ""
        """Why the predictions are not those of the current model; empty if they are."""
        self._cells = cells
        self._workspace_directory = workspace_directory
        self._input_key = compute_input_key(pipeline.cell_models)
        self._device = pipeline.cell_models.segmenter.device
        # `pipeline` may have a model that the user named. It applies until the current one changes.
        self._current_model = get_current_model(workspace_directory)
        self._predict_types(pipeline)

    def follow_current_model(self) -> None:
        """Predict again if the workspace's current model has changed, and update `warning`."""
        try:
            current_model = get_current_model(self._workspace_directory)
            if current_model == self._current_model:
                return
            pipeline = Pipeline.load(
                device=self._device, workspace_directory=self._workspace_directory
            )
        except QulymphError as error:
            self.warning = f"The types shown may be outdated. {error}"
            self._current_model = _UNREADABLE_MODEL
            return
        self._current_model = current_model
        if compute_input_key(pipeline.cell_models) == self._input_key:
            self.warning = ""
            self._predict_types(pipeline)
        else:
            self.warning = (
                "The types shown are outdated: the current model has another segmenter or other "
                "features. Open the map again."
            )

    def _predict_types(self, pipeline: Pipeline) -> None:
        self.classifier = pipeline.cell_models.cell_classifier
        self.model_name = pipeline.model.folder.name if pipeline.model else None
        self.model_key = self.model_name, pipeline.cell_models.key
        self.type_indices, self.confidences = self.classifier.predict_with_confidences(self._cells)
