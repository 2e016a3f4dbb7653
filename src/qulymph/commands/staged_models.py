"""Trains the parts of a retrained model in a staging directory, outside the workspace."""

import logging
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from qulymph.cells.classifier import CellClassifier
from qulymph.commands.compartment_update import update_compartments
from qulymph.commands.train import train_subtype_model
from qulymph.config import DEFAULT_METHOD
from qulymph.errors import QulymphError
from qulymph.features.cell_models import CellModels
from qulymph.features.encoders.encoder import Encoder
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress
from qulymph.runtime.executors import WorkerPool
from qulymph.storage.corrections import Correction, CorrectionStore, compute_corrections_digest
from qulymph.storage.models import (
    CustomCompartments,
    Model,
    copy_model,
    save_model,
    save_with_cell_models,
)
from qulymph.storage.settings import get_next_model_directory, set_current_model
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.training_record import TrainingRecord
from qulymph.training.cell_classifier import MIN_LABEL_COUNT
from qulymph.training.classifier_scores import CellClassifierScores
from qulymph.training.classifier_update import get_inherited_stages, update_cell_classifier
from qulymph.training.labelled_cells import LabelledCells
from qulymph.training.samples import (
    Sample,
    is_project,
    list_classes,
    read_samples,
    resolve_cohort_path,
)
from qulymph.workspace.base import Workspace

_DEFAULT_RECALL_CLASSES = ("LBC",)
_FITTING_STAGE = "Learning the types"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RefitCohort:
    """The samples on which the subtype classifier is trained again."""

    samples: list[Sample]
    bag_type: str
    is_explicit: bool
    """Whether the user gave it with `--cohort`."""


@dataclass(frozen=True)
class _FittedCellClassifier:
    classifier: CellClassifier
    recall_classes: list[str]
    scores: CellClassifierScores | None = None
    label_count: int = 0
    has_synthetic_labels: bool = False


def find_project_cohort(
    workspace: Workspace, base_model: Model | None, default_mpp: float | None
) -> RefitCohort | None:
    """Return the project's diagnosed samples, if `base_model` may have been trained on them."""
    if not (base_model and base_model.metadata.method and workspace.project_path):
        return None
    record = base_model.metadata.training
    annotations_by_entry = {}
    if record.bag_type != "slides":
        for slide in workspace.slides:
            with suppress(QulymphError):  # Collecting the edits has reported unreadable images.
                annotations_by_entry[slide.entry.entry_id] = workspace.get_annotations(slide)
    try:
        samples = read_samples(
            workspace.project_path, default_mpp, record.bag_type, annotations_by_entry
        )
    except QulymphError:
        return None
    diagnoses = sorted({sample.diagnosis for sample in samples})
    if diagnoses != base_model.metadata.classes or len(samples) < (record.slide_count or 0):
        return None
    return RefitCohort(samples, record.bag_type, is_explicit=False)


def read_explicit_cohort(
    path: Path, base_model: Model | None, default_mpp: float | None
) -> RefitCohort:
    """Read `--cohort` with the bag type of `base_model` if it has such bags, else as slides."""
    bag_type = "slides"
    if base_model and is_project(resolve_cohort_path(path)):
        bag_type = base_model.metadata.training.bag_type
    samples = read_samples(path, default_mpp, bag_type)
    if not samples and bag_type != "slides":
        bag_type = "slides"
        samples = read_samples(path, default_mpp)
    list_classes(samples, path, bag_type)  # Raises unless there are at least two.
    return RefitCohort(samples, bag_type, is_explicit=True)


def _resolve_recall_classes(
    requested_classes: Sequence[str] | None, base_model: Model | None, labels: Collection[str]
) -> list[str]:
    """Return the classes to favour, spelled as in `labels`. None keeps those of `base_model`."""
    label_by_folded_name = {label.casefold(): label for label in labels}
    for name in requested_classes or ():
        if name and name.casefold() not in label_by_folded_name:
            raise QulymphError(f"No cell is labelled {name}; check the name given to --recall.")
    names = requested_classes
    if names is None and base_model:
        names = base_model.metadata.training.recall_classes
    if names is None:
        names = _DEFAULT_RECALL_CLASSES
    return [label_by_folded_name.get(name.casefold(), name) for name in names if name]


def _count_labels(corrections: Iterable[Correction]) -> Counter[str]:
    return Counter(correction.label for correction in corrections if correction.label)


def _has_enough_labels(corrections: Iterable[Correction]) -> bool:
    return max(_count_labels(corrections).values(), default=0) >= MIN_LABEL_COUNT


def _fit_cell_classifier(
    workspace: Workspace,
    pipeline: Pipeline,
    requested_classes: Sequence[str] | None,
    requires_labels: bool,
    progress: Progress,
) -> _FittedCellClassifier:
    store = workspace.corrections
    assert store
    classifier = pipeline.cell_models.cell_classifier
    active_corrections = store.list_active()
    inherited_stages = get_inherited_stages(classifier, store)
    has_own_stage = len(inherited_stages) < len(classifier.stages)
    label_counts = _count_labels(active_corrections)
    resolve_recall_classes = partial(_resolve_recall_classes, requested_classes, pipeline.model)
    # Counted in the store, so that an unreachable slide is not mistaken for withdrawn labels.
    if not _has_enough_labels(active_corrections) and (has_own_stage or not requires_labels):
        recall_classes = resolve_recall_classes(label_counts)
        if has_own_stage:
            logger.warning(
                "No class has %d labels any more, so the cell types learned from the withdrawn "
                "labels are removed.",
                MIN_LABEL_COUNT,
            )
        elif label_counts:
            logger.warning("No cell class has the %d labels needed to learn it.", MIN_LABEL_COUNT)
        return _FittedCellClassifier(replace(classifier, stages=inherited_stages), recall_classes)
    labelled = LabelledCells.from_slides(workspace.analysed_slides, pipeline, store, progress)
    if not (
        requires_labels or has_own_stage or (labelled and _has_enough_labels(labelled.corrections))
    ):
        logger.warning("No class has %d labels on the cells of these slides.", MIN_LABEL_COUNT)
        return _FittedCellClassifier(classifier, resolve_recall_classes(label_counts))
    if not labelled:
        raise QulymphError(
            "No cell has a label, and there is no corrected area to learn from; relabel some cells "
            "in QuPath or on the map, or correct a compartment."
        )
    recall_classes = resolve_recall_classes(_count_labels(labelled.corrections))
    progress(_FITTING_STAGE, 0, 1)
    classifier, scores = update_cell_classifier(classifier, labelled, store, recall_classes)
    progress(_FITTING_STAGE, 1, 1)
    return _FittedCellClassifier(
        classifier, recall_classes, scores, len(labelled.cells), labelled.is_synthetic
    )


def _is_classifier_current(
    pipeline: Pipeline, store: CorrectionStore, requested_classes: Sequence[str] | None
) -> bool:
    """Return whether the model's cell classifier was fitted to today's labels and options."""
    if pipeline.model is None:
        return False
    record = pipeline.model.metadata.training
    return record.label_digest == compute_corrections_digest(store.list_active()) and (
        requested_classes is None or list(requested_classes) == record.recall_classes
    )


def stage_retrained_model(
    workspace: Workspace,
    pipeline: Pipeline,
    cell_models: CellModels,
    recall_classes: Sequence[str] | None,
    staging_directory: Path,
    progress: Progress,
    *,
    requires_corrections: bool,
) -> tuple[Model, CellClassifierScores | None]:
    """Stage a model with retrained `cell_models` and compartments, and the pipeline's subtypes.

    The scores are None if no cell classifier was fitted.
    """
    store = workspace.corrections
    assert store
    base_model = pipeline.model
    has_same_inputs = cell_models is pipeline.cell_models
    pipeline = replace(pipeline, cell_models=cell_models)
    previous = base_model.load_compartments() if base_model else CustomCompartments()
    compartments = update_compartments(workspace, pipeline, previous, progress)
    has_new_compartments = compartments.model.key != previous.model.key

    record = base_model.metadata.training if base_model else TrainingRecord()
    if not (base_model and base_model.metadata.method):
        record = replace(record, qulymph_version=version("qulymph"))
    scores = None
    # Fitting the cell classifier is slow, so a correction of areas alone does not repeat it.
    if not (
        has_new_compartments
        and has_same_inputs
        and _is_classifier_current(pipeline, store, recall_classes)
    ):
        has_areas = has_new_compartments or compartments.correction_id in store
        requires_labels = requires_corrections and not has_areas
        fitted = _fit_cell_classifier(
            workspace, pipeline, recall_classes, requires_labels, progress
        )
        cell_models = replace(cell_models, cell_classifier=fitted.classifier)
        scores = fitted.scores
        record = replace(
            record,
            recall_classes=fitted.recall_classes,
            label_digest=compute_corrections_digest(store.list_active()),
        )
        # The counts of a classifier that was only inherited are those of its own workspace.
        if scores or not fitted.classifier.stages:
            record = replace(
                record, label_count=fitted.label_count, synthetic_labels=fitted.has_synthetic_labels
            )
    # Results record the name of the model's directory, so it must be the final one.
    directory = staging_directory / "types" / get_next_model_directory(workspace.directory).name
    if base_model and base_model.metadata.method:
        return save_with_cell_models(
            directory, base_model, cell_models, compartments, record
        ), scores
    is_synthetic = bool(record.synthetic_labels)
    model = save_model(
        directory, cell_models, record, is_synthetic=is_synthetic, compartments=compartments
    )
    return model, scores


def stage_subtype_classifier(
    workspace: Workspace,
    pipeline: Pipeline,
    cohort: RefitCohort,
    staging_directory: Path,
    progress: Progress,
) -> Model:
    """Stage a model whose subtype classifier is trained on the new cell types.

    `pipeline` has the model from `stage_retrained_model`. That model is returned instead if it beat
    chance and a refit that the user did not request does not.
    """
    base_model = pipeline.model
    assert base_model
    record = base_model.metadata.training
    config = pipeline.model_config or ModelConfig(
        DEFAULT_METHOD, (Encoder.fetch(textures=not record.preset),)
    )
    model = train_subtype_model(
        cohort.samples,
        pipeline,
        config.apply_preset(record.preset),
        staging_directory / "refit" / base_model.folder.name,
        source=workspace.directory,
        corrections=workspace.corrections,
        bag_type=cohort.bag_type,
        seed=record.seed,
        worker_pool=WorkerPool(pipeline.device),
        progress=progress,
    )
    # A model that was never tested against chance has `beat_chance` None, and makes calls.
    has_regressed = record.beat_chance is not False and not model.metadata.training.beat_chance
    if has_regressed and not cohort.is_explicit:
        logger.warning(
            "The refitted subtype classifier did not beat chance; the previous one stays."
        )
        return base_model
    return model


def commit_model(workspace_directory: Path, staged_model: Model, base_model: Model | None) -> Model:
    """Copy `staged_model` into the workspace and make it current, with `base_model` before it."""
    directory = get_next_model_directory(workspace_directory)
    history = [base_model.folder, directory] if base_model else [directory]
    try:
        model = copy_model(staged_model, directory)
        set_current_model(workspace_directory, *history)
    except QulymphError:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    return model
