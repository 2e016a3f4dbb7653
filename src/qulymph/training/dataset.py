"""A cohort's samples, validated, analysed and stored as bags for training."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qulymph.config import DEFAULT_METHOD, TrainingConfig
from qulymph.data.duplicates import Keypoints, find_duplicates, label_connected_components
from qulymph.data.splits import Cohort
from qulymph.errors import QulymphError
from qulymph.features.bag import Bag, load_bag
from qulymph.features.imported.bags import build_file_bag
from qulymph.features.imported.files import (
    is_feature_file,
    read_feature_file,
    resolve_feature_directory,
)
from qulymph.filesystem import (
    compute_digest,
    compute_file_digest,
    create_temporary_directory,
    get_cache_directory,
    get_code_version,
    mark_recently_used,
)
from qulymph.pipeline.analysis import describe_required_patch
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.quality import find_warnings
from qulymph.progress import Progress, Stage, ignore_progress
from qulymph.runtime.executors import CORES_PER_SLIDE, WorkerPool
from qulymph.storage.corrections import CorrectionStore
from qulymph.subtyping.model_config import ModelConfig, build_model_configs
from qulymph.training.imported import has_feature_files, inspect_imported_features
from qulymph.training.inputs import load_training_pipeline, uses_imported_features
from qulymph.training.inspection import inspect_samples
from qulymph.training.samples import (
    Sample,
    list_classes,
    normalise_sample_labels,
    read_samples,
    resolve_cohort_path,
)

if TYPE_CHECKING:
    from qulymph.training.trainer import Trainer

MISSING_CASES_WARNING = (
    "Slides with no case are taken as different patients. If any patient gave several, the model "
    "is tested on tissue that it has learned, and its accuracy and confidence are too high."
)
_UNNAMED_SOURCE = "The cohort"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BagStore:
    """The bag files for model configurations that score the same patches."""

    configs: list[ModelConfig]
    directory: Path
    bag_digests: dict[int, str]
    """The digest of each bag's file, by sample index."""

    def load_bag(self, index: int) -> Bag:
        """Return the bag of the sample at `index`."""
        mark_recently_used(self.directory.parent)
        return load_bag(self.directory / str(index))

    def create_trainer(self, cohort: Cohort, seed: int, device: str, progress: Progress) -> Trainer:
        """Return a trainer whose checkpoints are cached, so that an interrupted run resumes."""
        from qulymph.runtime.precision import get_subtyping_device
        from qulymph.training.trainer import Trainer

        training_data = [
            (self.bag_digests[index], int(cohort.labels[index]), int(cohort.cases[index]))
            for index in cohort.slide_indices
        ]
        # The method is omitted from the key, because mixtures share their experts' checkpoints.
        shared_config = replace(
            self.configs[0], method="", encoders=self.configs[0].encoders[:1], input_widths={}
        )
        stacked_configs = [config for config in self.configs if config.spec.is_stacked]
        key = compute_digest(
            get_code_version(),
            version("torch"),
            training_data,
            seed,
            device,
            shared_config,
            stacked_configs,
        )
        checkpoint_directory = get_cache_directory() / "training" / key
        return Trainer(get_subtyping_device(device), progress, seed, checkpoint_directory)


class _SavedBag(NamedTuple):
    """What a worker returns about a bag that it has written."""

    digest: str
    input_widths: dict[str, int]
    keypoints: dict[str, Keypoints]


def _save_file_bag(feature_path: Path, config: ModelConfig, path: Path) -> _SavedBag | None:
    """Write the bag of a feature file to `path`, unless the file has no patch."""
    file = read_feature_file(feature_path)
    if not len(file):
        return None
    bag = build_file_bag(file, config.use_context)
    bag.save(path)
    return _SavedBag(compute_file_digest(path), bag.input_widths, keypoints={})


def _save_bag(
    sample: Sample,
    configs: list[ModelConfig],
    pipeline: Pipeline,
    corrections: CorrectionStore | None,
    path: Path,
    use_labels: bool,
    progress: Progress,
) -> tuple[list[str], _SavedBag | None]:
    """Write the sample's bag to `path`, if it has one, and return the slide's warnings too."""
    mark_recently_used(path.parents[1])
    if sample.path and is_feature_file(sample.path):
        return [], _save_file_bag(sample.path, configs[0], path)
    with sample.open_slide() as slide:
        analysis = pipeline.analyse_slide(
            slide,
            sample.area_px,
            corrections=corrections,
            model_config=configs[0],
            progress=progress,
        )
        bag = analysis.build_bag(configs, training=True, use_labels=use_labels)
        warnings = find_warnings(analysis, include_nuclei=configs[0].requires_cells)
        if bag is None:
            return warnings, None
        bag.save(path)
        digest = compute_file_digest(path)
        return warnings, _SavedBag(digest, bag.input_widths, analysis.load_keypoints())


@dataclass(eq=False, repr=False)
class BagDataset:
    """Samples with their stored bags, as `build_dataset` returns them.

    The bags are in a temporary directory, which `close` or the end of a `with` block deletes.
    """

    samples: list[Sample]
    classes: list[str]
    labels: NDArray[np.int64]
    """(N,): each sample's index into `classes`."""
    has_bag: NDArray[np.bool_]
    """(N,): whether a sample has a scorable patch. Those that have none are skipped."""
    slide_identities: list[str]
    training_count: int
    """Models are trained on this many leading samples; the rest are an external test set."""
    synthetic_slide_count: int
    pipeline: Pipeline
    corrections: CorrectionStore | None
    worker_pool: WorkerPool
    source: Path | None
    """The cohort table, directory or project that the samples were read from."""
    directory: Path
    stores: list[BagStore] = field(default_factory=list)
    """One store for the mixture methods, then one for the stacked methods, where present."""
    duplicate_pairs: list[tuple[int, int]] = field(default_factory=list)
    """The indices of samples that show the same tissue."""
    warnings: list[str] = field(default_factory=list)
    _cleanup: ExitStack = field(default_factory=ExitStack, init=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._cleanup.__exit__(error_type, error, traceback)

    def close(self) -> None:
        """Delete the stored bags."""
        self._cleanup.close()

    @property
    def source_name(self) -> str:
        """The cohort's name in messages."""
        return str(self.source or _UNNAMED_SOURCE)

    @property
    def has_slides(self) -> bool:
        """Whether the samples are slides, rather than feature files."""
        return not has_feature_files(self.samples)

    @property
    def is_synthetic(self) -> bool:
        """Whether any slide, or any label behind the cell classifier, is synthetic."""
        model = self.pipeline.model
        has_synthetic_labels = model is not None and model.metadata.has_synthetic_labels
        return self.synthetic_slide_count > 0 or has_synthetic_labels

    def add_warning(self, message: str) -> None:
        """Log `message` and append it to `warnings`."""
        logger.warning("%s", message)
        self.warnings.append(message)

    def build_store(
        self,
        configs: list[ModelConfig],
        pipeline: Pipeline,
        *,
        unlabelled_indices: Sequence[int] = (),
        progress: Progress = ignore_progress,
    ) -> BagStore:
        """Analyse the samples with `pipeline` and return a new store of their bags.

        Cell labels are ignored in the samples at `unlabelled_indices`. A sample that yields no bag
        is cleared in `has_bag`.
        """
        store, _ = self._save_bags(configs, pipeline, unlabelled_indices, progress)
        return store

    def compute_groups(self, by_case: bool = True) -> NDArray[np.int64]:
        """Return (N,) group IDs. The samples of a group must stay in one fold.

        A group joins duplicate images, the annotations of one slide and, with `by_case`, the
        samples of one case.
        """
        first_indices: dict[tuple[str, str], int] = {}
        edges = list(self.duplicate_pairs)
        for index, sample in enumerate(self.samples):
            group_keys = []
            if by_case and sample.case:
                group_keys.append(("case", sample.case))
            if not sample.is_core:
                group_keys.append(("slide", self.slide_identities[index]))
            edges += [(index, first_indices.setdefault(key, index)) for key in group_keys]
        return label_connected_components(len(self.samples), edges)

    def create_cohort(self, by_case: bool = True) -> Cohort:
        """Return the training samples that have a bag, loading bags from the first store.

        Raises QulymphError if a class has no such sample.
        """
        store = self.stores[0]
        indices = np.flatnonzero(self.has_bag[: self.training_count])
        missing_classes = set(self.classes) - {self.samples[index].diagnosis for index in indices}
        if missing_classes:
            raise QulymphError(
                f"{self.source_name} has no slide of {', '.join(sorted(missing_classes))} with a "
                f"{describe_required_patch(store.configs[0])}; check the pixel sizes, or give "
                "more slides."
            )
        groups = self.compute_groups(by_case)
        return Cohort(self.classes, store.load_bag, self.labels, groups, indices)

    def _save_bags(
        self,
        configs: list[ModelConfig],
        pipeline: Pipeline,
        unlabelled_indices: Sequence[int],
        progress: Progress,
    ) -> tuple[BagStore, dict[int, dict[str, Keypoints]]]:
        """Return the result of `build_store`, and the keypoints of its samples by index."""
        directory = self.directory / uuid.uuid4().hex
        directory.mkdir(parents=True)
        indices = np.flatnonzero(self.has_bag).tolist()
        jobs = [
            partial(
                _save_bag,
                self.samples[index],
                configs,
                pipeline,
                self.corrections,
                directory / str(index),
                index not in unlabelled_indices,
            )
            for index in indices
        ]
        bag_digests = {}
        keypoints = {}
        input_widths: dict[str, int] = {}
        progress(Stage.SLIDES, 0, len(jobs))
        results = self.worker_pool.run_jobs(jobs, CORES_PER_SLIDE, progress)
        for done_count, (job_index, (slide_warnings, saved_bag)) in enumerate(results, 1):
            index = indices[job_index]
            warning = f"{self.samples[index].name} is unreliable. {' '.join(slide_warnings)}"
            if slide_warnings and warning not in self.warnings:
                self.add_warning(warning)
            if saved_bag:
                bag_digests[index] = saved_bag.digest
                keypoints[index] = saved_bag.keypoints
                input_widths = saved_bag.input_widths
            progress(Stage.SLIDES, done_count, len(jobs))
        for index in indices:
            if index not in bag_digests:
                self.has_bag[index] = False
                patch = describe_required_patch(configs[0])
                self.add_warning(f"{self.samples[index].name} has no {patch}, and is left out.")
        configs = [replace(config, input_widths=input_widths) for config in configs]
        return BagStore(configs, directory, bag_digests), keypoints

    def _build_initial_stores(self, configs: list[ModelConfig], progress: Progress) -> None:
        """Fill `stores` and `duplicate_pairs`."""
        # Stacked methods score every tissue patch; the others score patches with enough cells.
        mixture_configs = [config for config in configs if not config.spec.is_stacked]
        stacked_configs = [config for config in configs if config.spec.is_stacked]
        keypoints: dict[int, dict[str, Keypoints]] = {}
        for store_configs in mixture_configs, stacked_configs:
            if store_configs:
                store, store_keypoints = self._save_bags(store_configs, self.pipeline, (), progress)
                self.stores.append(store)
                keypoints |= store_keypoints
        if keypoints and self.has_slides:
            indices = sorted(keypoints)
            pairs = find_duplicates([keypoints[index] for index in indices])
            self.duplicate_pairs = [(indices[first], indices[second]) for first, second in pairs]

    def _warn_of_duplicates_across_cases(self) -> None:
        """Add a warning if any duplicate images are not known to be of one case."""
        pairs = []
        for first_index, second_index in self.duplicate_pairs:
            first = self.samples[first_index]
            second = self.samples[second_index]
            if not first.case or first.case != second.case:
                pairs.append((first, second))
        if pairs:
            first, second = pairs[0]
            self.add_warning(
                f"{len(pairs)} pairs of images show the same tissue but have no case in common, "
                f"such as {first.name} and {second.name}. Each pair is kept in one fold."
            )


def _resolve_methods(
    methods: str | Sequence[str | ModelConfig], samples: Sequence[Sample], pipeline: Pipeline
) -> list[ModelConfig]:
    """Return the given configurations, then the default configurations of the named methods."""
    if isinstance(methods, str):
        methods = [methods]
    if not methods:
        raise QulymphError(f"methods is empty; give at least one, such as '{DEFAULT_METHOD}'.")
    configs = [method for method in methods if isinstance(method, ModelConfig)]
    if names := [method for method in methods if isinstance(method, str)]:
        imports_features = uses_imported_features(samples, pipeline.feature_directory)
        configs += build_model_configs(names, None, (), False, None, imports_features)
    if len({config.imported_features is None for config in configs}) > 1:
        raise QulymphError("Only some of methods use imported features; build a dataset for each.")
    return configs


def _encode_labels(samples: Sequence[Sample], classes: list[str]) -> NDArray[np.int64]:
    """Return each sample's index into `classes`."""
    for sample in samples:
        if sample.diagnosis not in classes:
            raise QulymphError(
                f"{sample.name} is {sample.diagnosis}, which no training sample is; remove or "
                "rename it."
            )
    return np.array([classes.index(sample.diagnosis) for sample in samples])


def build_dataset(
    samples: Sequence[Sample] | str | Path,
    pipeline: Pipeline | None = None,
    *,
    methods: str | Sequence[str | ModelConfig] = DEFAULT_METHOD,
    features: str | Path | None = None,
    corrections: CorrectionStore | None = None,
    source: Path | None = None,
    training_count: int | None = None,
    worker_pool: WorkerPool | None = None,
    progress: Progress = ignore_progress,
) -> BagDataset:
    """Analyse every sample and store its bag, with the features that `methods` need.

    `samples` is a list from `read_samples`, or the path of a cohort. `pipeline` segments and
    classifies the cells, and defaults to `Pipeline.load()`. Given a project's path and neither
    `pipeline` nor `corrections`, the project's cell classifier and corrections are used, as in
    `train`. `features` is a directory with a feature file for each slide. `source` names the cohort
    in messages. Samples after the first `training_count` are used only for testing. Use the result
    in a `with` block, which deletes the bags on exit.
    """
    if isinstance(samples, str | Path):
        cohort_path = resolve_cohort_path(samples)
        source = source or cohort_path
        samples = read_samples(cohort_path)
        if pipeline is None and corrections is None:
            pipeline, corrections = load_training_pipeline(cohort_path, TrainingConfig())
    # Two spellings of one case would otherwise be assigned to different folds.
    samples = normalise_sample_labels(samples)
    training_count = training_count or len(samples)
    classes = list_classes(samples[:training_count], source or _UNNAMED_SOURCE)
    labels = _encode_labels(samples, classes)
    pipeline = pipeline or Pipeline.load()
    if features:
        pipeline = replace(pipeline, feature_directory=resolve_feature_directory(features))
    configs = _resolve_methods(methods, samples, pipeline)
    if configs[0].imported_features:
        inspection, configs = inspect_imported_features(
            samples, configs, pipeline.feature_directory, corrections, training_count, progress
        )
    else:
        inspection = inspect_samples(samples, configs, corrections)
        configs = [inspection.adapt_config(config, training_count) for config in configs]
    with ExitStack() as cleanup:
        bags_path = get_cache_directory() / "bags" / "new"
        dataset = BagDataset(
            samples=list(samples),
            classes=classes,
            labels=labels,
            has_bag=np.ones(len(samples), bool),
            slide_identities=inspection.slide_identities,
            training_count=training_count,
            synthetic_slide_count=inspection.synthetic_slide_count,
            pipeline=pipeline,
            corrections=corrections,
            worker_pool=worker_pool or WorkerPool(pipeline.cell_models.segmenter.device),
            source=source,
            directory=cleanup.enter_context(create_temporary_directory(bags_path)),
        )
        if (outlier_index := inspection.find_coarse_outlier(training_count)) is not None:
            dataset.add_warning(
                f"{samples[outlier_index].name} is far coarser than most, and every image is read "
                "as coarsely; leave it out to let the model see finer detail."
            )
        if not all(sample.case for sample in samples):
            dataset.add_warning(MISSING_CASES_WARNING)
        dataset._build_initial_stores(configs, progress)
        dataset._warn_of_duplicates_across_cases()
        dataset._cleanup = cleanup.pop_all()
    return dataset
