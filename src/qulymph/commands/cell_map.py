"""The `map` command: a browser page for labelling cells on their t-SNE embedding."""

from pathlib import Path

from qulymph.cellmap.server import MapServer
from qulymph.cellmap.session import MapSession
from qulymph.config import DEFAULT_RESULTS_DIRECTORY
from qulymph.data.targets import Targets
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress, ignore_progress
from qulymph.workspace.loading import open_workspace


def cell_map(
    targets: Targets,
    *,
    results: str | Path = DEFAULT_RESULTS_DIRECTORY,
    model: str | Path | None = None,
    mpp: float | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> MapServer:
    """Serve the cell map of a closed project or of slides, at the returned server's `url`.

    Use the server as a context manager, which stops it on exit. Labels are stored in the project,
    or for slides in the directory `results`.
    """
    workspace = open_workspace(targets, results, mpp)
    pipeline = Pipeline.load(model, device=device, workspace_directory=workspace.directory)
    with workspace.lock_and_collect_edits(pipeline.cell_models.cell_classifier):
        return MapSession.from_workspace(workspace, pipeline, progress).start_server()
