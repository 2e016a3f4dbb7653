"""The `evaluate` command: metrics of subtype methods on held-out cases."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from qulymph.config import DEFAULT_METHOD, TrainingConfig, TrainingOptions
from qulymph.data.annotations import Annotation
from qulymph.errors import QulymphError
from qulymph.evaluation.cross_validation import cross_validate
from qulymph.evaluation.folds import validate_case_counts, validate_sites, validate_split
from qulymph.evaluation.report import Evaluation
from qulymph.progress import Progress, ignore_progress
from qulymph.storage.models import require_empty_directory
from qulymph.subtyping.methods import PAPER_METHODS
from qulymph.subtyping.model_config import accepts_imported_features, build_model_configs
from qulymph.training.dataset import build_dataset
from qulymph.training.inputs import load_training_pipeline, uses_imported_features
from qulymph.training.samples import (
    Sample,
    list_classes,
    normalise_sample_labels,
    read_samples,
    resolve_cohort_path,
)

DEFAULT_EVALUATIONS_DIRECTORY = "qulymph-evaluations"


def _expand_methods(methods: Sequence[str] | str, imports_features: bool) -> list[str]:
    """Return the method names, with "all" replaced by the applicable methods of the paper."""
    paper_methods = [
        name for name in PAPER_METHODS if not imports_features or accepts_imported_features(name)
    ]
    names = [methods] if isinstance(methods, str) else methods or [DEFAULT_METHOD]
    expanded: list[str] = []
    for name in names:
        expanded += paper_methods if name == "all" else [name]
    return expanded


def _validate_samples(
    samples: list[Sample], training_count: int, cohort_path: Path, bag_type: str, split: str
) -> None:
    """Raise the errors that the labels alone reveal, before any slide is analysed."""
    classes = list_classes(samples[:training_count], cohort_path, bag_type)
    for sample in samples:
        if sample.diagnosis not in classes:
            raise QulymphError(
                f"{sample.name} is {sample.diagnosis}, which {cohort_path} lacks; "
                "remove or rename it."
            )
    if split == "site":
        validate_sites(samples, str(cohort_path))
    if training_count == len(samples) and split != "image":
        case_counts = [
            len({sample.case or sample.name for sample in samples if sample.diagnosis == name})
            for name in classes
        ]
        validate_case_counts(case_counts, classes, str(cohort_path))


def _run_evaluation(
    cohort: str | Path,
    output_directory: Path,
    config: TrainingConfig,
    *,
    methods: Sequence[str] | str = (),
    test_cohort: str | Path | None = None,
    split: str = "case",
    repeats: int = 1,
    annotations_by_entry: dict[str, list[Annotation]] | None = None,
    progress: Progress,
) -> Evaluation:
    cohort_path = resolve_cohort_path(cohort)
    validate_split(split, repeats, has_test_cohort=bool(test_cohort))
    samples = read_samples(cohort_path, config.default_mpp, config.bag_type, annotations_by_entry)
    training_count = len(samples)
    if test_cohort:
        samples += read_samples(test_cohort, config.default_mpp, config.bag_type)
    samples = normalise_sample_labels(samples)
    _validate_samples(samples, training_count, cohort_path, config.bag_type, split)
    require_empty_directory(output_directory)
    worker_pool = config.runtime.create_worker_pool()
    imports_features = uses_imported_features(samples, config.feature_directory)
    model_configs = build_model_configs(
        _expand_methods(methods, imports_features),
        config.encoder,
        config.backbones,
        config.fine_tune,
        config.preset,
        imports_features,
    )
    pipeline, corrections = load_training_pipeline(cohort_path, config)
    with build_dataset(
        samples,
        pipeline,
        methods=model_configs,
        corrections=corrections,
        source=cohort_path,
        training_count=training_count,
        worker_pool=worker_pool,
        progress=progress,
    ) as dataset:
        cross_validation = cross_validate(
            dataset,
            split=split,
            repeats=repeats,
            seed=config.seed,
            progress=progress,
        )
    return cross_validation.save(output_directory)


def evaluate(
    cohort: str | Path,
    out: str | Path | None = None,
    *,
    methods: Sequence[str] | str = (),
    test: str | Path | None = None,
    split: str = "case",
    repeats: int = 1,
    progress: Progress = ignore_progress,
    **options: Unpack[TrainingOptions],
) -> Evaluation:
    """Cross-validate `methods` on `cohort`, or test them on the second cohort `test`.

    The files are written to the new directory `out`, by default a timestamped one under
    qulymph-evaluations. The keywords are the options of the command.
    """
    output_directory = Path(
        out or Path(DEFAULT_EVALUATIONS_DIRECTORY, time.strftime("%Y%m%d-%H%M%S"))
    )
    return _run_evaluation(
        cohort,
        output_directory,
        TrainingConfig.from_options(options),
        methods=methods,
        test_cohort=test,
        split=split,
        repeats=repeats,
        progress=progress,
    )


def evaluate_project(
    project_path: Path,
    output_directory: Path,
    bag_type: str,
    annotations_by_entry: dict[str, list[Annotation]],
    progress: Progress,
) -> Evaluation:
    """Cross-validate the default method on a project that is open in QuPath.

    `annotations_by_entry` gives each image's annotations by entry ID, since QuPath holds the lock.
    """
    return _run_evaluation(
        project_path,
        output_directory,
        TrainingConfig(bag_type=bag_type),
        annotations_by_entry=annotations_by_entry,
        progress=progress,
    )
