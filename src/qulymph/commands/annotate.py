"""The `annotate` command: analysis of slides, images, directories and projects."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from qulymph.cells.segmenters.registry import DEFAULT_SEGMENTER
from qulymph.config import DEFAULT_RESULTS_DIRECTORY
from qulymph.data.annotations import read_annotations
from qulymph.data.targets import Targets, resolve_targets
from qulymph.errors import QulymphError
from qulymph.features.encoders.weights import register_local_encoder
from qulymph.features.imported.files import is_feature_file
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result, SlidesFailed
from qulymph.progress import Progress, Stage, ignore_progress
from qulymph.runtime.executors import WorkerPool
from qulymph.storage.feature_directory import set_feature_directory
from qulymph.workspace.base import BatchWorkspace
from qulymph.workspace.batch import annotate_batch
from qulymph.workspace.directory import DirectoryWorkspace
from qulymph.workspace.project import ClosedProjectWorkspace, select_entries
from qulymph.workspace.region_types import resolve_region_types

logger = logging.getLogger(__name__)


def annotate(
    targets: Targets,
    *,
    model: str | Path | None = None,
    out: str | Path = DEFAULT_RESULTS_DIRECTORY,
    mpp: float | None = None,
    redo: bool = False,
    names: Sequence[str] = (),
    where: Mapping[str, str] | None = None,
    nuclei: Literal["find", "existing"] = "find",
    regions: str | Path | None = None,
    regions_for: Sequence[str] = (),
    encoder: str | Path | None = None,
    features: str | Path | None = None,
    segmenter: str = DEFAULT_SEGMENTER,
    weights: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> list[Result]:
    """Detect and classify the cells of slides and, given a model, predict their subtypes.

    A project is modified in place; other results go to `out`/<file stem>/. The corrections stored
    there are applied, and `model` defaults to the current model there. `mpp`, in µm per pixel,
    overrides the files' pixel size. `names`, `where` and `nuclei` apply only to projects.
    `regions_for` names cell types that get proposed regions besides the default ones. `features` is
    the directory of the slides' feature files, for a model of imported features; it is recorded for
    later runs. If any slide fails, the others are completed and then `SlidesFailed` is raised.
    """
    rows, project_paths = resolve_targets(targets)
    if feature_path := next((row.file for row in rows if is_feature_file(row.file)), None):
        raise QulymphError(
            f"{feature_path} is a feature file; annotate its slide with --features, or give the "
            "file to 'qulymph predict'."
        )
    if regions and (project_paths or len(rows) > 1):
        raise QulymphError("--regions belongs to one slide; in a project, draw them in QuPath.")
    annotations = read_annotations(Path(regions)) if regions else []
    if encoder:
        register_local_encoder(Path(encoder))
    use_existing_nuclei = nuclei != "find"
    if rows and (names or where or use_existing_nuclei):
        raise QulymphError(
            f"{rows[0].file} is no QuPath project; leave out --name, --where and --nuclei for it."
        )
    if isinstance(names, str):
        names = [names]

    workspaces: list[BatchWorkspace] = []
    if rows:
        workspaces.append(DirectoryWorkspace.from_rows(Path(out), rows, mpp))
    for project_path in project_paths:
        entries = select_entries(project_path, names, where or {})
        workspaces.append(ClosedProjectWorkspace.from_entries(project_path, entries, mpp))
    worker_pool = WorkerPool(device, workers, scheduler)
    # All pipelines are loaded first, so that an invalid model fails before any slide is analysed.
    pipelines = [
        Pipeline.load(
            model,
            device=device,
            segmenter=segmenter,
            weights=weights,
            features=features,
            workspace_directory=workspace.directory,
        )
        for workspace in workspaces
    ]
    region_types = [
        resolve_region_types(regions_for, pipeline, workspace.corrections) if regions_for else ()
        for workspace, pipeline in zip(workspaces, pipelines, strict=True)
    ]

    results: list[Result] = []
    slide_count = sum(len(workspace.slides) for workspace in workspaces)
    report_slides = progress if slide_count > 1 else ignore_progress
    report_slides(Stage.SLIDES, 0, slide_count)
    for workspace, pipeline, type_names in zip(workspaces, pipelines, region_types, strict=True):
        if pipeline.has_legacy_cell_types and not model:
            logger.warning(
                "%s keeps the segmenter and cell types of qulymph 0.5; 'qulymph retrain --upgrade' "
                "moves it to the new ones.",
                workspace.directory,
            )
        results_by_index = {}
        for index, result in annotate_batch(
            workspace,
            pipeline,
            worker_pool,
            annotations=annotations,
            use_existing_nuclei=use_existing_nuclei,
            region_types=type_names,
            redo=redo,
            progress=progress,
        ):
            results_by_index[index] = result
            report_slides(Stage.SLIDES, len(results) + len(results_by_index), slide_count)
        # Only after a success, so that a wrong directory does not replace the recorded one.
        if features and not all(result.error for result in results_by_index.values()):
            set_feature_directory(workspace.directory, Path(features))
        results += [results_by_index[index] for index in sorted(results_by_index)]
    if any(result.error for result in results):
        raise SlidesFailed(results)
    return results
