"""The retraining sequence, shared by the command line and the plugin.

The new model is staged outside the workspace and becomes current only after the slides have been
reclassified with it. So a retraining that fails changes neither the model nor the results.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from qulymph.cells.segmenters.registry import DEFAULT_SEGMENTER
from qulymph.commands.retraining_journal import RetrainingJournal, RetrainingState, TaskRecord
from qulymph.commands.segmenter_upgrade import configure_cell_models, count_unmatched_corrections
from qulymph.commands.staged_models import (
    commit_model,
    find_project_cohort,
    read_explicit_cohort,
    stage_retrained_model,
    stage_subtype_classifier,
)
from qulymph.config import DEFAULT_RESULTS_DIRECTORY, SegmenterConfig
from qulymph.data.targets import Targets
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result, SlidesFailed, capture_error
from qulymph.progress import Progress, Stage, ignore_progress
from qulymph.storage.models import Model
from qulymph.storage.results import read_summary
from qulymph.storage.settings import restore_previous_model
from qulymph.subtyping.prediction import CaseResult
from qulymph.training.classifier_scores import CellClassifierScores
from qulymph.workspace.base import SlideTask, TaskResult, Workspace
from qulymph.workspace.batch import annotate_slides
from qulymph.workspace.loading import open_workspace
from qulymph.workspace.slide import WorkspaceSlide

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetrainingConfig:
    """The options of `retrain_model`."""

    base_model: str | Path | None = None
    """The model to start from; by default the workspace's current one."""
    cohort: Path | None = None
    """The cohort for the subtype classifier; by default the project, if it fits the model."""
    recall_classes: Sequence[str] | None = None
    """The classes to favour; by default those of the base model."""
    features: str | None = None
    """The cell classifier's inputs, "segmenter" or "resnet34"; by default the base model's."""
    segmenter: SegmenterConfig = field(default_factory=SegmenterConfig)
    upgrade: bool = False
    """Whether to move to this release's cell type rules, and to `segmenter` even if it is the
    default one."""
    default_mpp: float | None = None
    """For cohort slides that declare no pixel size."""
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.features not in (None, "segmenter", "resnet34"):
            raise QulymphError(
                f"There are no features '{self.features}'; choose segmenter or resnet34."
            )


@dataclass(frozen=True)
class RetrainingResult:
    """The workspace's new current model, and the results of reclassifying its slides."""

    model: Model | None
    """None after reverting to no model."""
    scores: CellClassifierScores | None
    """None if no classifier was fitted."""
    results: list[Result]
    cases: list[CaseResult]
    """The updated cases of a project."""
    unmatched_count: int | None = None
    """After a change of segmenter, the number of cell corrections with no detected nucleus at
    their position; otherwise None."""

    def describe_matching(self) -> str:
        """Return a sentence about the corrections after a change of segmenter, or else ""."""
        if self.unmatched_count is None:
            return ""
        sentence = "The segmenter has changed, and every correction is kept."
        if self.unmatched_count:
            sentence += (
                f" It finds no nucleus for {self.unmatched_count:,} of them; a label among these "
                "keeps its cell if it has a stored outline."
            )
        return sentence


def _get_model_id(pipeline: Pipeline) -> tuple[str, str] | None:
    """Return the key and name by which a summary identifies the pipeline's model."""
    return (pipeline.model.key, pipeline.model.folder.name) if pipeline.model else None


def _run_task(
    workspace: Workspace,
    task: SlideTask,
    pipeline: Pipeline,
    journal: RetrainingJournal,
    progress: Progress,
) -> Result:
    """Annotate one slide, unless the journal has its result from before a crash."""
    model_id = _get_model_id(pipeline)
    record = journal.read_record(task.slide)
    if record and (record.has_crashed or (record.is_finished and record.model_id == model_id)):
        return Result(task.slide.name, error=record.error)
    journal.record_start(task, model_id)
    ((_, result),) = annotate_slides(workspace, [task], pipeline, progress=progress)
    journal.record_finish(task.slide, result.error)
    return result


def _reclassify_slides(
    workspace: Workspace,
    slides: Sequence[WorkspaceSlide],
    pipeline: Pipeline,
    journal: RetrainingJournal,
    progress: Progress,
) -> list[TaskResult]:
    """Repeat each slide's last analysis with `pipeline`, unless the user removed its results."""
    results = []
    tasks = []
    for slide in sorted(slides, key=lambda slide: not slide.is_open):  # Open images first.
        has_results = capture_error(slide.name, partial(workspace.has_results, slide))
        if isinstance(has_results, Result):
            results.append((SlideTask(slide, region_px=slide.analysed_region_px), has_results))
        elif has_results:
            tasks.append(SlideTask.from_last_analysis(slide))
    for finished_count, task in enumerate(tasks, 1):
        results.append((task, _run_task(workspace, task, pipeline, journal, progress)))
        if len(tasks) > 1:
            progress(Stage.SLIDES, finished_count, len(tasks))
    return results


def _was_changed(task: SlideTask, record: TaskRecord) -> bool:
    """Return whether the recorded task replaced the slide's summary, or was killed doing so."""
    try:
        summary = read_summary(task.results_directory)
    except QulymphError:  # An unreadable summary was not written by this retraining.
        return False
    if not summary:
        return not record.is_finished
    model = summary.get("made_by", {}).get("model")
    return model is not None and (model["key"], model["name"]) == record.model_id


def restore_slides(
    workspace: Workspace, journal: RetrainingJournal, load_previous_pipeline: Callable[[], Pipeline]
) -> list[TaskResult]:
    """Reclassify, with the previous pipeline, the slides that got a staged model's results."""
    changed_tasks = []
    for slide in workspace.slides:
        record = journal.read_record(slide)
        if record and not record.has_crashed:
            task = record.to_task(slide)
            if _was_changed(task, record):
                changed_tasks.append((task, record.model_id))
    if not changed_tasks:
        return []
    pipeline = load_previous_pipeline()
    # The IDs are equal if the staged model was committed just before the process was killed.
    tasks = [task for task, model_id in changed_tasks if model_id != _get_model_id(pipeline)]
    if tasks:
        logger.warning("Restoring the previous cell types of %d slides.", len(tasks))
    return [(tasks[index], result) for index, result in annotate_slides(workspace, tasks, pipeline)]


def _require_base_model(workspace: Workspace, current_model: Model | None) -> None:
    """Raise if retraining would drop the subtypes or cell types that the slides' results have.

    Unlike a project, a results directory does not record the model given to `annotate`.
    """
    if workspace.project_path or (current_model and current_model.metadata.method):
        return
    for slide in workspace.slides:
        last_model = slide.last_model
        if last_model.get("method"):
            action = "subtyped"
        elif last_model.get("lessons") and not current_model:
            action = "typed"
        else:
            continue
        raise QulymphError(
            f"{slide.name} was {action} by the model {last_model['name']}; give that with --model."
        )


def _stage_model(
    workspace: Workspace,
    pipeline: Pipeline,
    config: RetrainingConfig,
    staging_directory: Path,
    progress: Progress,
) -> RetrainingState:
    """Stage the model with the new cell models, and return the state that records it."""
    store = workspace.corrections
    assert store
    cell_models = configure_cell_models(
        pipeline.cell_models, config.segmenter, config.features, config.upgrade, store
    )
    slides = workspace.analysed_slides
    is_new_segmenter = cell_models.segmenter.identity != pipeline.cell_models.segmenter.identity
    for slide in slides:
        slide.is_changing_models = is_new_segmenter
    model, scores = stage_retrained_model(
        workspace,
        pipeline,
        cell_models,
        config.recall_classes,
        staging_directory,
        progress,
        requires_corrections=not config.upgrade,
    )
    state = RetrainingState(str(model.folder), scores)
    has_same_cells = model.load_cell_models(config.device).key == pipeline.cell_models.key
    state.needs_refit = bool(scores or config.cohort or not has_same_cells)
    if is_new_segmenter:
        new_pipeline = replace(pipeline, cell_models=cell_models)
        state.unmatched_count = count_unmatched_corrections(slides, new_pipeline, store, progress)
    return state


def retrain_model(
    workspace: Workspace,
    config: RetrainingConfig,
    staging_directory: Path,
    progress: Progress = ignore_progress,
) -> RetrainingResult:
    """Retrain from the workspace's corrections, reclassify its slides and commit the new model.

    The caller creates and deletes `staging_directory`. It is empty, or holds the journal of a
    crashed call, which is then resumed. Raises `SlidesFailed` if every slide fails. After that or
    any other exception, the reclassified slides are restored.
    """
    load_pipeline = partial(
        Pipeline.load, device=config.device, workspace_directory=workspace.directory
    )
    pipeline = load_pipeline(config.base_model)
    base_model = pipeline.model
    if not config.base_model:
        _require_base_model(workspace, base_model)
    cohort = None
    if config.cohort:  # Read before locking, since it may be the workspace's own project.
        cohort = read_explicit_cohort(config.cohort, base_model, config.default_mpp)

    journal = RetrainingJournal(staging_directory)
    state = journal.read_state()
    with workspace.lock_and_collect_edits(pipeline.cell_models.cell_classifier, progress):
        cohort = cohort or find_project_cohort(workspace, base_model, config.default_mpp)
        if not state.model_directory:
            state = _stage_model(workspace, pipeline, config, staging_directory, progress)
            journal.write_state(state)
        slides = workspace.analysed_slides
        previous_model = None  # Stands for the workspace's current model.
        if base_model and base_model.key in {slide.last_model.get("key") for slide in slides}:
            previous_model = base_model.folder
        try:
            pipeline = load_pipeline(state.model_directory)
            if cohort and state.needs_refit:
                # Refitting is slow, so the images on screen get their new cell types first.
                open_slides = [slide for slide in slides if slide.is_open]
                _reclassify_slides(workspace, open_slides, pipeline, journal, progress)
                staged_model = stage_subtype_classifier(
                    workspace, pipeline, cohort, staging_directory, progress
                )
                state.model_directory = str(staged_model.folder)
                state.needs_refit = False
                journal.write_state(state)
                pipeline = load_pipeline(state.model_directory)
            task_results = _reclassify_slides(workspace, slides, pipeline, journal, progress)
            results = [result for _, result in task_results]
            if results and all(result.error for result in results):
                raise SlidesFailed(results)
            assert pipeline.model
            model = commit_model(workspace.directory, pipeline.model, base_model)
        except BaseException:
            restore_slides(workspace, journal, partial(load_pipeline, previous_model))
            raise
        cases = workspace.write_tables(pipeline, task_results)
    return RetrainingResult(model, state.scores, results, cases, state.unmatched_count)


def revert_model(
    workspace: Workspace,
    staging_directory: Path,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> RetrainingResult:
    """Make the workspace's previous model current, and reclassify its analysed slides.

    `staging_directory` is as in `retrain_model`.
    """
    journal = RetrainingJournal(staging_directory)
    with workspace.lock_and_collect_edits(progress=progress):
        slides = workspace.list_analysed_slides()
        if not journal.read_state().is_reverted:
            restore_previous_model(workspace.directory)
            journal.write_state(RetrainingState(is_reverted=True))
        pipeline = Pipeline.load(device=device, workspace_directory=workspace.directory)
        task_results = _reclassify_slides(workspace, slides, pipeline, journal, progress)
        cases = workspace.write_tables(pipeline, task_results)
    return RetrainingResult(pipeline.model, None, [result for _, result in task_results], cases)


def retrain(
    targets: Targets,
    *,
    results: str | Path = DEFAULT_RESULTS_DIRECTORY,
    model: str | Path | None = None,
    cohort: str | Path | None = None,
    recall: Sequence[str] | None = None,
    features: str | None = None,
    segmenter: str = DEFAULT_SEGMENTER,
    weights: str | Path | None = None,
    upgrade: bool = False,
    back: bool = False,
    mpp: float | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> RetrainingResult:
    """Learn cell types and compartments from corrections, refit subtypes, and reclassify slides.

    `targets` is a closed project, or slides whose corrections and models are in `results`. `model`
    is the model to start from, by default the current one. `back` reverts to the model before it.
    `upgrade` moves to this release's segmenter and cell types, and needs no correction. If some
    slides fail, the others are finished and `SlidesFailed` is raised.
    """
    if upgrade and back:
        raise QulymphError("--upgrade and --back exclude each other; give one of them.")
    workspace = open_workspace(targets, results, mpp_override=mpp)
    with TemporaryDirectory(prefix="qulymph-") as staging_directory:
        if back:
            retraining = revert_model(workspace, Path(staging_directory), device, progress)
        else:
            config = RetrainingConfig(
                base_model=model,
                cohort=Path(cohort) if cohort else None,
                recall_classes=recall,
                features=features,
                segmenter=SegmenterConfig(segmenter, weights),
                upgrade=upgrade,
                default_mpp=mpp,
                device=device,
            )
            retraining = retrain_model(workspace, config, Path(staging_directory), progress)
    if any(result.error for result in retraining.results):
        raise SlidesFailed(retraining.results)
    return retraining
