"""A cell classifier for each fold, trained without the labels of its test cases.

Whoever labels a slide's cells or areas knows its diagnosis, which those labels would leak.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from qulymph.data.case_ids import merge_similar_ids
from qulymph.errors import QulymphError
from qulymph.evaluation.folds import Fold
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress
from qulymph.qupath.entries import ProjectEntry
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.settings import get_state_directory
from qulymph.training.dataset import BagDataset
from qulymph.training.labelled_cells import LabelledCells
from qulymph.training.samples import is_project, resolve_cohort_path
from qulymph.workspace.loading import open_workspace
from qulymph.workspace.slide import WorkspaceSlide, iterate_analyses


def _get_workspace_directory(store: CorrectionStore) -> Path:
    """Return the directory that `load_corrections` read `store` from, or else its parent."""
    path = store.path.absolute()
    if get_state_directory(path.parent.parent) == path.parent:
        return path.parent.parent
    return path.parent


def _list_workspace_slides(dataset: BagDataset, store: CorrectionStore) -> list[WorkspaceSlide]:
    """Return the slides that the corrections in `store` may be on; raise an error if none."""
    directory = _get_workspace_directory(store)
    if slide_paths := [sample.path for sample in dataset.samples if sample.path]:
        return open_workspace(slide_paths, directory).slides
    # Samples without a path are the images of a project.
    project_path = dataset.source or resolve_cohort_path(directory)
    slides = open_workspace(project_path).slides if is_project(project_path) else []
    if analysed_slides := [slide for slide in slides if slide.is_analysed]:
        return analysed_slides
    raise QulymphError(
        f"The cell classifier must be retrained in each fold, but {directory} has no analysed "
        "project image to read its labels from; analyse the labelled images first."
    )


def _list_slide_cases(
    dataset: BagDataset, workspace_slides: list[WorkspaceSlide], progress: Progress
) -> tuple[list[str], list[str]]:
    """Return the identities and case IDs of the samples, followed by those of `workspace_slides`.

    A test case may have labelled slides in its project that are not among the samples.
    """
    identities = list(dataset.slide_identities)
    case_ids = [sample.case for sample in dataset.samples]
    for slide, analysis in iterate_analyses(
        workspace_slides, dataset.pipeline, dataset.corrections, progress
    ):
        if isinstance(slide.source, ProjectEntry):
            identities.append(analysis.slide_identity)
            case_ids.append(slide.source.get_metadata_value("case"))
    return identities, merge_similar_ids(case_ids)


def build_fold_pipelines(
    dataset: BagDataset, folds: list[Fold], progress: Progress
) -> list[Pipeline] | None:
    """Return the dataset's pipeline with a cell classifier retrained for each of `folds`.

    The pipelines omit what the compartment model learned from the dataset's corrections.
    Returns None if no corrections affect the bags, so that every fold can use the same ones.
    """
    pipeline = dataset.pipeline
    store = dataset.corrections
    stages = pipeline.cell_models.cell_classifier.stages
    inherited_stages = tuple(
        stage for stage in stages if not store or stage.correction_id not in store
    )
    if inherited_stages:
        dataset.add_warning(
            "The cell classifier was trained elsewhere, and is the same in every fold. If its "
            "labels came from these cases, the metrics are too high; give their directory with "
            "--results."
        )
    configs = dataset.stores[0].configs
    uses_compartments = any(config.spec.uses_morphometry for config in configs)
    if uses_compartments and store and pipeline.model:
        compartments = pipeline.model.load_compartments()
        if compartments.correction_id in store:
            pipeline = replace(pipeline, compartment_model=compartments.base)
    if uses_compartments and pipeline.compartment_model.is_custom:
        dataset.add_warning(
            "The compartment model was trained elsewhere, and is the same in every fold. If its "
            "area labels came from these cases, the metrics of the method morphometry are too high."
        )
    if not store or not configs[0].requires_cells:
        return None
    has_area_labels = pipeline is not dataset.pipeline or store.list_active_areas()
    if not store.list_history() and not (uses_compartments and has_area_labels):
        return None
    slides = []
    labelled_cells = None
    if len(inherited_stages) < len(stages):
        slides = _list_workspace_slides(dataset, store)
        labelled_cells = LabelledCells.from_slides(slides, pipeline, store, progress)
    identities, case_ids = map(
        np.array, _list_slide_cases(dataset, slides if labelled_cells else [], progress)
    )
    recall_classes = pipeline.model.metadata.training.recall_classes if pipeline.model else None

    pipelines = []
    for fold in folds:
        fold_stages = list(inherited_stages)
        if labelled_cells:
            is_test_slide = np.isin(case_ids, case_ids[fold.test.slide_indices]) & (case_ids != "")
            is_test_slide[fold.test.slide_indices] = True
            label_identities = [label.slide_identity for label in labelled_cells.corrections]
            is_training_label = ~np.isin(label_identities, identities[is_test_slide])
            fitted = labelled_cells.fit_stages(is_training_label[None], recall_classes or [])
            fold_stages += [stage for stage in fitted if stage]
        classifier = replace(pipeline.cell_models.cell_classifier, stages=tuple(fold_stages))
        cell_models = replace(pipeline.cell_models, cell_classifier=classifier)
        pipelines.append(replace(pipeline, cell_models=cell_models))
    return pipelines
