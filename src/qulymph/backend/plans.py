"""What a menu command will do with the selected images: its description, problems and steps."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from qulymph.backend import protocol
from qulymph.backend.image_problems import (
    find_image_problems,
    find_training_image_problems,
)
from qulymph.backend.workload import (
    ImageWork,
    WorkStep,
    create_bag_steps,
    create_fold_steps,
    create_training_steps,
)
from qulymph.config import TrainingConfig
from qulymph.data.annotations import Annotation
from qulymph.data.cohort_problems import (
    Problem,
    SampleLabels,
    count_cases,
    find_case_id_problems,
    find_label_warnings,
    format_count,
    unify_labels,
)
from qulymph.errors import QulymphError
from qulymph.evaluation.folds import FOLD_COUNT, MIN_CASES_PER_CLASS
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.provenance import is_summary_current
from qulymph.qupath.inspection import ImageInspection
from qulymph.storage.results import read_summary
from qulymph.storage.settings import load_corrections
from qulymph.storage.summary import SlideSummary
from qulymph.storage.timings import EstimateBasis, TimingStore
from qulymph.training.inputs import load_training_pipeline
from qulymph.training.samples import Sample, read_project_samples

_SAMPLE_NOUNS = {"slides": "image", "annotations": "annotation", "cores": "TMA core"}
_BASIS_DESCRIPTIONS = {
    EstimateBasis.REFERENCE: "a rough guess, as nothing has been timed on this computer yet",
    EstimateBasis.OTHER_WORK: "a rough guess from this computer's speed at other work",
    EstimateBasis.SAME_WORK: "from the speed measured on this computer",
}


@dataclass(frozen=True)
class Plan:
    """The outcome of checking a command, before any of its work starts."""

    description: str
    problems: list[Problem]
    selected_ids: Collection[str]
    notes: Mapping[str, str]
    """The state of each image, by entry ID."""
    steps: Sequence[WorkStep] = ()
    device: str = ""

    def create_response(self, images: Sequence[ImageInspection]) -> protocol.PlanResponse:
        """Return the plan with the errors first, and with durations for this computer."""
        timings = TimingStore(self.device)
        steps = []
        seconds_by_basis = dict.fromkeys(EstimateBasis, 0.0)
        for step in self.steps:
            seconds, basis = timings.estimate_seconds(step.kind, step.reference_seconds)
            steps.append(protocol.PlannedStep(step.title, seconds))
            seconds_by_basis[basis] += seconds
        main_basis = max(EstimateBasis, key=seconds_by_basis.__getitem__)
        planned_images = [
            protocol.PlannedImage(
                image.entry.entry_id,
                image.entry.entry_id in self.selected_ids,
                self.notes.get(image.entry.entry_id, ""),
                list(image.mpp or ()),
            )
            for image in images
        ]
        problems = sorted(self.problems, key=lambda problem: not problem.is_error)
        return protocol.PlanResponse(
            self.description, planned_images, problems, steps, _BASIS_DESCRIPTIONS[main_basis]
        )


def read_image_summary(image: ImageInspection, project_path: Path) -> SlideSummary | None:
    """Return the summary of the whole image, or None if it is missing or unreadable."""
    with suppress(QulymphError):
        return read_summary(image.entry.get_results_directory(project_path))
    return None


def _get_image_labels(image: ImageInspection) -> SampleLabels:
    entry = image.entry
    values = (entry.get_metadata_value(column) for column in ("diagnosis", "case", "site"))
    return SampleLabels(entry.entry_id, entry.name, *values)


def _describe_case_counts(case_counts: Mapping[str, int]) -> str:
    return "; ".join(
        f"{diagnosis}: {format_count(count, 'case')}" for diagnosis, count in case_counts.items()
    )


def _find_case_count_problems(
    case_counts: Mapping[str, int], noun: str, command: protocol.Command
) -> list[Problem]:
    problems = []
    if len(case_counts) < 2:
        found = f"Only {next(iter(case_counts))} is" if case_counts else "No diagnosis is"
        message = f"{found} given; a model needs {noun}s of at least two diagnoses."
        problems.append(Problem(message, is_error=command != "check"))
    if rare := {name: count for name, count in case_counts.items() if count < MIN_CASES_PER_CLASS}:
        message = (
            f"Too few cases ({_describe_case_counts(rare)}). Measuring accuracy needs "
            f"{MIN_CASES_PER_CLASS} of each diagnosis"
        )
        if min(rare.values()) == 1:
            message += ", and a model that has one case of a diagnosis makes no call"
        problems.append(Problem(f"{message}.", is_error=command == "evaluate"))
    return problems


def check_cohort(images: Sequence[ImageInspection]) -> Plan:
    """Return a plan without steps, with the problems that any command would have."""
    labels = unify_labels([_get_image_labels(image) for image in images])
    diagnosed = [sample for sample in labels if sample.diagnosis]
    diagnosed_ids = {sample.entry_id for sample in diagnosed}
    diagnosed_images = [image for image in images if image.entry.entry_id in diagnosed_ids]
    case_counts = count_cases(diagnosed)
    problems = [
        *find_image_problems(images),
        *find_case_id_problems(labels, is_error=True),
        *find_training_image_problems(diagnosed_images, rejects_synthetic_mix=False),
        *_find_case_count_problems(case_counts, "image", "check"),
        *find_label_warnings(diagnosed),
    ]
    description = f"{len(diagnosed)} of {format_count(len(images), 'image')} diagnosed."
    if case_counts:
        description += f" {_describe_case_counts(case_counts)}."
    return Plan(description, problems, diagnosed_ids, {})


def _describe_analysis(pipeline: Pipeline, image_count: int, current_count: int) -> str:
    description = (
        f"Finds and types the cells of {format_count(image_count - current_count, 'image')}"
    )
    if pipeline.model and pipeline.predicts_subtypes:
        classes = ", ".join(pipeline.model.metadata.classes)
        model_name = pipeline.model.folder.name
        description += f", and predicts their subtype ({classes}) with {model_name}."
    else:
        description += ". The project has no subtype model, so no subtype is predicted."
    if current_count:
        description += f" Skips {format_count(current_count, 'image')} with current results."
    return f"{description} Your own objects and corrections stay."


def plan_analysis(
    images: Sequence[ImageInspection],
    project_path: Path,
    entry_ids: Collection[str] | None,
    use_existing_nuclei: bool,
) -> Plan:
    """Return the plan of analysing the images in `entry_ids`, by default all."""
    pipeline = Pipeline.load(workspace_directory=project_path.parent)
    corrections = load_corrections(project_path.parent)
    selected = []
    notes = {}
    steps = []
    current_count = 0
    for image in images:
        entry_id = image.entry.entry_id
        summary = None if image.error else read_image_summary(image, project_path)
        is_current = bool(
            summary
            and is_summary_current(summary, image.entry, pipeline, corrections)
            and (summary["made_by"]["settings"]["nuclei"] == "existing") == use_existing_nuclei
        )
        notes[entry_id] = "Current" if is_current else "Outdated" if summary else "Not analysed"
        if entry_ids is None or entry_id in entry_ids:
            work = ImageWork.from_image(image, summary, pipeline, pipeline.predicts_subtypes)
            selected.append(image)
            steps.append(work.create_analysis_step(is_current))
            current_count += is_current
    steps = [
        replace(step, title=f"Image {number} of {len(steps)}: {step.title}")
        for number, step in enumerate(steps, 1)
    ]
    config = pipeline.model_config
    problems = find_image_problems(
        selected,
        needs_nuclei=use_existing_nuclei or config is None or config.requires_cells,
        allow_photographs=config is not None and config.uncalibrated,
    )
    labels = unify_labels([_get_image_labels(image) for image in selected])
    problems += find_case_id_problems(labels, is_error=False)
    if not selected:
        problems.append(Problem("No image is selected.", is_error=True))
    description = _describe_analysis(pipeline, len(selected), current_count)
    selected_ids = {image.entry.entry_id for image in selected}
    return Plan(description, problems, selected_ids, notes, steps, pipeline.device)


@dataclass(frozen=True)
class TrainingPlanner:
    """Plans a training or an evaluation on the images in `entry_ids`; None selects all usable."""

    command: protocol.Command
    images: Sequence[ImageInspection]
    project_path: Path
    entry_ids: Collection[str] | None
    bag_type: str
    annotations_by_entry: dict[str, list[Annotation]]

    @cached_property
    def pipeline(self) -> Pipeline:
        """The pipeline that finds and types the samples' cells."""
        return load_training_pipeline(self.project_path, TrainingConfig())[0]

    @cached_property
    def _project_samples(self) -> list[Sample]:
        return read_project_samples(
            self.project_path, None, self.bag_type, self.annotations_by_entry
        )

    @cached_property
    def samples(self) -> list[Sample]:
        """The samples of the selected images."""
        return [
            sample
            for sample in self._project_samples
            if self.entry_ids is None or sample.entry_id in self.entry_ids
        ]

    @cached_property
    def work_by_entry(self) -> dict[str, ImageWork]:
        """The uncached work of each image that has a sample."""
        sampled_ids = {sample.entry_id for sample in self.samples}
        return {
            image.entry.entry_id: ImageWork.from_image(
                image, read_image_summary(image, self.project_path), self.pipeline, True
            )
            for image in self.images
            if image.entry.entry_id in sampled_ids
        }

    def create_steps(self) -> list[WorkStep]:
        """Return a step for each sample, followed by those of the training."""
        if not self.samples:
            return []
        sample_work = []
        for sample in self.samples:
            work = self.work_by_entry[sample.entry_id]
            image = work.inspection
            area_px = sample.area_px
            tissue_mm2 = area_px.area * image.pixel_area_mm2 if area_px else image.tissue_mm2
            sample_work.append((work, tissue_mm2))
        areas_mm2 = [tissue_mm2 for _, tissue_mm2 in sample_work]
        if self.command == "train":
            return create_bag_steps(sample_work) + create_training_steps(areas_mm2)
        return create_bag_steps(sample_work) + create_fold_steps(areas_mm2, FOLD_COUNT)

    def create_plan(self) -> Plan:
        """Return the plan, with every problem that the labels and the images' headers reveal."""
        labels = unify_labels(
            [
                SampleLabels(
                    sample.entry_id, sample.name, sample.diagnosis, sample.case, sample.site
                )
                for sample in self.samples
            ]
        )
        images = [work.inspection for work in self.work_by_entry.values()]
        case_counts = count_cases(labels)
        noun = _SAMPLE_NOUNS[self.bag_type]
        selected_ids = set(self.work_by_entry if self.entry_ids is None else self.entry_ids)
        image_problems = find_training_image_problems(images, self.command == "evaluate")
        problems = [
            *find_image_problems(images),
            *image_problems,
            *find_case_id_problems(labels, is_error=True),
            *_find_case_count_problems(case_counts, noun, self.command),
            *find_label_warnings(labels),
        ]
        description = self._describe_command(format_count(len(labels), noun), case_counts)
        notes = self._describe_images(noun)
        return Plan(
            description, problems, selected_ids, notes, self.create_steps(), self.pipeline.device
        )

    def _describe_command(self, sample_count: str, case_counts: Mapping[str, int]) -> str:
        cohort = sample_count
        if case_counts:
            cohort += f" ({_describe_case_counts(case_counts)})"
        if self.command == "train":
            return (
                f"Trains a subtype model on {cohort}, and makes it this project's model. The "
                "images get their subtypes when you next analyse them."
            )
        return (
            f"Trains {FOLD_COUNT} times on {cohort}, each time testing on cases that were left "
            "out, and opens a report of the accuracy. The project's model does not change."
        )

    def _describe_images(self, noun: str) -> dict[str, str]:
        sample_counts = Counter(sample.entry_id for sample in self._project_samples)
        entry_ids = [image.entry.entry_id for image in self.images]
        if self.bag_type == "slides":
            return {key: "Unused: no diagnosis" for key in entry_ids if not sample_counts[key]}
        return {key: format_count(sample_counts[key], noun) for key in entry_ids}
