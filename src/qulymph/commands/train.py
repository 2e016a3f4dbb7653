"""The `train` command: training of a subtype model on a cohort."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from qulymph.config import DEFAULT_METHOD, TrainingConfig, TrainingOptions
from qulymph.data.annotations import Annotation
from qulymph.data.splits import Cohort
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.provenance import compute_training_digest
from qulymph.progress import Progress, ignore_progress
from qulymph.reporting.profiles import CellProfile
from qulymph.runtime.executors import WorkerPool
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.models import Model, require_empty_directory, save_model
from qulymph.subtyping.model_config import ModelConfig, build_model_configs
from qulymph.subtyping.training_record import TrainingRecord
from qulymph.training.dataset import build_dataset
from qulymph.training.inputs import load_training_pipeline, uses_imported_features
from qulymph.training.samples import Sample, list_classes, read_samples, resolve_cohort_path

if TYPE_CHECKING:
    from qulymph.subtyping.classifier import SubtypeClassifier

_PROFILE_SLIDE_COUNT = 30
"""The approximate maximum number of slides from which a class's profile is computed."""


def train(
    cohort: str | Path,
    out: str | Path,
    *,
    method: str = DEFAULT_METHOD,
    progress: Progress = ignore_progress,
    **options: Unpack[TrainingOptions],
) -> Model:
    """Train a subtype model on a cohort table, directory or project, and save it in `out`.

    `out` must be a new or empty directory. `options` are those of the command; `TrainingConfig`
    describes them.
    """
    config = TrainingConfig.from_options(options)
    return train_model(cohort, Path(out), config, method=method, progress=progress)


def train_model(
    cohort: str | Path,
    output_directory: Path,
    config: TrainingConfig,
    *,
    method: str = DEFAULT_METHOD,
    annotations_by_entry: dict[str, list[Annotation]] | None = None,
    progress: Progress = ignore_progress,
) -> Model:
    """Validate the inputs, then train and save a model.

    `annotations_by_entry` gives the annotations of a project that is open in QuPath, by entry ID.
    """
    cohort_path = resolve_cohort_path(cohort)
    samples = read_samples(cohort_path, config.default_mpp, config.bag_type, annotations_by_entry)
    list_classes(samples, cohort_path, config.bag_type)  # Raises before any encoder is downloaded.
    require_empty_directory(output_directory)
    imports_features = uses_imported_features(samples, config.feature_directory)
    model_configs = build_model_configs(
        [method],
        config.encoder,
        config.backbones,
        config.fine_tune,
        config.preset,
        imports_features,
    )
    if len(model_configs) > 1:
        raise QulymphError("--method cnn trains one backbone; use --method ensemble for several.")
    pipeline, corrections = load_training_pipeline(cohort_path, config)
    return train_subtype_model(
        samples,
        pipeline,
        model_configs[0],
        output_directory,
        source=cohort_path,
        corrections=corrections,
        bag_type=config.bag_type,
        seed=config.seed,
        worker_pool=config.runtime.create_worker_pool(),
        progress=progress,
    )


def _compute_class_profiles(
    classifier: SubtypeClassifier, cohort: Cohort
) -> dict[str, dict[str, Any]]:
    """Return, by class, the median cell profile of its slides' top-scoring patches."""
    if not classifier.config.requires_cells:
        return {}
    class_profiles = {}
    for label, class_name in enumerate(cohort.classes):
        indices = cohort.slide_indices[cohort.labels[cohort.slide_indices] == label]
        stride = len(indices) // (_PROFILE_SLIDE_COUNT + 1) + 1
        profiles = []
        for index in indices[::stride]:
            bag = cohort.load_bag(index)
            prediction = classifier.predict(replace(bag, boxes_um=None))  # By the bag's patches.
            profiles.append(CellProfile.from_top_patches(bag.patches, prediction, label))
        frequencies = np.median([profile.frequencies for profile in profiles], axis=0)
        neighbours = np.median([profile.neighbours for profile in profiles], axis=0)
        class_profiles[class_name] = {
            "frequencies": frequencies.round(4).tolist(),
            "neighbours": neighbours.round(4).tolist(),
        }
    return class_profiles


def _compute_slide_digests(samples: Sequence[Sample]) -> list[str]:
    """Return the sorted digests by which a report recognises the slides of `samples`."""
    digests = set()
    for sample in samples:
        with sample.open_slide() as slide:
            digests.add(compute_training_digest(slide))
    return sorted(digests)


def train_subtype_model(
    samples: Sequence[Sample],
    pipeline: Pipeline,
    model_config: ModelConfig,
    output_directory: Path,
    *,
    source: Path,
    corrections: CorrectionStore | None,
    bag_type: str,
    seed: int,
    worker_pool: WorkerPool,
    progress: Progress = ignore_progress,
) -> Model:
    """Train a subtype classifier on the cells of `pipeline`, and save both as one model.

    `source` names the cohort in messages. `bag_type` is only recorded in the model.
    """
    with build_dataset(
        samples,
        pipeline,
        methods=[model_config],
        corrections=corrections,
        source=source,
        worker_pool=worker_pool,
        progress=progress,
    ) as dataset:
        cohort = dataset.create_cohort()
        # Imports torch, which is slow, so it comes after everything that can reject the cohort.
        from qulymph.training.subtype_classifier import fit_subtype_classifiers

        (store,) = dataset.stores
        trainer = store.create_trainer(cohort, seed, pipeline.device, progress)
        classifier, beat_chance = fit_subtype_classifiers(store.configs, cohort, trainer)[0]
        class_profiles = _compute_class_profiles(classifier, cohort)
    if cohort.class_case_counts.min() == 1:
        dataset.add_warning(
            f"{cohort.classes[cohort.class_case_counts.argmin()]} has a single case, so the model "
            "cannot be tested against chance and will make no call; add cases or remove the class."
        )
    elif not beat_chance:
        dataset.add_warning(
            "The held-out cases do not prove the model better than chance, so it will make no "
            "call; add more cases."
        )
    training_samples = [samples[index] for index in cohort.slide_indices]
    record = TrainingRecord(
        qulymph_version=version("qulymph"),
        bag_type=bag_type,
        slide_count=len(cohort.slide_indices),
        case_count=len(set(cohort.cases[cohort.slide_indices])),
        beat_chance=beat_chance,
        preset="paper" if model_config.paper_preset else None,
        seed=seed,
        slide_digests=_compute_slide_digests(training_samples) if dataset.has_slides else None,
    )
    if pipeline.model:
        cell_record = pipeline.model.metadata.training
        record = replace(
            record,
            label_count=cell_record.label_count,
            recall_classes=cell_record.recall_classes,
            label_digest=cell_record.label_digest,
        )
    return save_model(
        output_directory,
        pipeline.cell_models,
        record,
        is_synthetic=dataset.is_synthetic,
        subtype_classifier=classifier,
        class_profiles=class_profiles,
        compartments=pipeline.model.load_compartments() if pipeline.model else None,
    )
