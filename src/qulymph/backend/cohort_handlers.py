"""The handlers of the requests that concern a project as a cohort."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from qulymph.backend import protocol
from qulymph.backend.plans import TrainingPlanner, check_cohort, plan_analysis, read_image_summary
from qulymph.backend.workload import ImageWork, StepTracker
from qulymph.backend.workspace import PluginWorkspace, use_project_snapshot
from qulymph.commands.evaluate import evaluate_project
from qulymph.commands.train import train_model
from qulymph.config import TrainingConfig
from qulymph.data.annotations import Annotation
from qulymph.data.cohort_import import ImportTarget, match_cohort_table
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result
from qulymph.progress import Progress, Stage
from qulymph.qupath.entries import ProjectEntry, read_entries
from qulymph.qupath.gateway import SendCallback
from qulymph.qupath.inspection import ImageInspection, ImageInspector
from qulymph.storage.models import Model
from qulymph.storage.settings import (
    get_next_model_directory,
    get_state_directory,
    set_current_model,
)
from qulymph.storage.timings import TimingStore, is_marked_cached, mark_cached

type _TrainingRequest = protocol.TrainRequest | protocol.EvaluateRequest


def describe_model(model: Model) -> str:
    """Return the description of `model`, with its directory's name in place of its path."""
    return str(model).replace(str(model.folder), model.folder.name)


class CohortHandler:
    """Plans, trains and evaluates. Call its methods within `use_project_snapshot`."""

    def __init__(self, send_callback: SendCallback, progress: Progress) -> None:
        self._send_callback = send_callback
        self._progress = progress
        self._inspector = ImageInspector()
        self._annotations_by_entry: dict[str, list[Annotation]] = {}

    def import_table(self, request: protocol.ImportTableRequest) -> protocol.ImportTableResponse:
        """Match a spreadsheet's rows to the project's images. The plugin stores the values."""
        targets = []
        for entry in read_entries(Path(request.project.path)):
            path = None
            with suppress(QulymphError):  # An image that is made of several files has no path.
                path = entry.slide_path
            targets.append(ImportTarget(entry.entry_id, entry.name, path))
        return protocol.ImportTableResponse(*match_cohort_table(Path(request.table_path), targets))

    def plan_command(self, request: protocol.PlanRequest) -> protocol.PlanResponse:
        """Check the command and estimate its duration, without changing the project."""
        project_path = Path(request.project.path)
        images = self._inspect_images(project_path)
        if request.command == "check":
            plan = check_cohort(images)
        elif request.command == "analyse":
            plan = plan_analysis(
                images, project_path, request.entry_ids, request.use_existing_nuclei
            )
        else:
            # Reading a closed image's objects takes seconds, so a change of selection reuses them.
            if request.entry_ids is None or not self._annotations_by_entry:
                self._read_annotations(request.project, request.bag_type)
            plan = self._create_planner(request.command, request, images).create_plan()
        return plan.create_response(images)

    def train_model(self, request: protocol.TrainRequest) -> protocol.MessageResponse:
        """Train a model on the selected images, and make it current."""
        project_path = Path(request.project.path)
        with self._run_on_selection("train", request) as (annotations_by_entry, progress):
            model = train_model(
                project_path,
                get_next_model_directory(project_path.parent),
                TrainingConfig(bag_type=request.bag_type),
                annotations_by_entry=annotations_by_entry,
                progress=progress,
            )
        set_current_model(project_path.parent, model.folder)
        PluginWorkspace.from_project(request.project, self._send_callback).update_tables({})
        return protocol.MessageResponse(
            f"{describe_model(model)}\n"
            "This project now uses it: choose Analyse project to see subtypes."
        )

    def evaluate_model(self, request: protocol.EvaluateRequest) -> protocol.MessageResponse:
        """Cross-validate the default method on the selected images."""
        project_path = Path(request.project.path)
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        output_directory = get_state_directory(project_path.parent) / "evaluations" / timestamp
        with self._run_on_selection("evaluate", request) as (annotations_by_entry, progress):
            evaluation = evaluate_project(
                project_path, output_directory, request.bag_type, annotations_by_entry, progress
            )
        return protocol.MessageResponse(evaluation.headline, str(evaluation.report))

    def time_analysis(
        self,
        entry: ProjectEntry,
        project_path: Path,
        pipeline: Pipeline,
        analyse_image: Callable[[], Result],
    ) -> Result:
        """Return `analyse_image()`, and store its duration for later estimates."""
        (image,) = self._inspector.inspect_entries([entry], project_path)
        summary = read_image_summary(image, project_path)
        work = ImageWork.from_image(image, summary, pipeline, pipeline.predicts_subtypes)
        start_time = time.monotonic()
        result = analyse_image()
        seconds = time.monotonic() - start_time
        step = work.create_analysis_step(is_current=result.skipped)
        TimingStore(pipeline.device).record_duration(step.kind, step.reference_seconds, seconds)
        work.mark_completed()
        return result

    def _inspect_images(self, project_path: Path) -> list[ImageInspection]:
        entries = read_entries(project_path)
        return self._inspector.inspect_entries(entries, project_path, self._progress)

    def _read_annotations(self, project: protocol.ProjectSnapshot, bag_type: str) -> None:
        """Fill `_annotations_by_entry`. Whole-slide bags need none, so no image is read."""
        self._annotations_by_entry = {}
        if bag_type != "slides":
            workspace = PluginWorkspace.from_project(project, self._send_callback)
            self._annotations_by_entry = {
                slide.entry.entry_id: workspace.get_annotations(slide) for slide in workspace.slides
            }

    def _create_planner(
        self,
        command: protocol.Command,
        request: protocol.PlanRequest | _TrainingRequest,
        images: list[ImageInspection],
    ) -> TrainingPlanner:
        return TrainingPlanner(
            command,
            images,
            Path(request.project.path),
            request.entry_ids,
            request.bag_type,
            self._annotations_by_entry,
        )

    @contextmanager
    def _run_on_selection(
        self, command: protocol.Command, request: _TrainingRequest
    ) -> Iterator[tuple[dict[str, list[Annotation]], Progress]]:
        """Yield the selected images' annotations and a step tracker, and then store its timings."""
        self._read_annotations(request.project, request.bag_type)
        images = self._inspect_images(Path(request.project.path))
        planner = self._create_planner(command, request, images)
        final_stage = Stage.MEMBERS if command == "train" else Stage.FOLDS
        tracker = StepTracker(
            planner.create_steps(), len(planner.samples), final_stage, self._progress
        )
        work_by_entry = planner.work_by_entry
        # A repeated run resumes from its checkpoints, so its duration is not representative.
        run_key = (
            command,
            planner.pipeline.cell_models.key,
            [work.inspection.key for work in work_by_entry.values()],
            [(sample.diagnosis, sample.case) for sample in planner.samples],
        )
        is_repeated = is_marked_cached(*run_key)
        mark_cached(*run_key)
        annotations_by_entry = {
            entry_id: self._annotations_by_entry.get(entry_id, []) for entry_id in work_by_entry
        }
        with use_project_snapshot(_remove_other_diagnoses(request.project, set(work_by_entry))):
            yield annotations_by_entry, tracker
        if not is_repeated:
            tracker.record_durations(TimingStore(planner.pipeline.device))
        if request.bag_type == "slides":
            for work in work_by_entry.values():
                work.mark_completed()


def _remove_other_diagnoses(
    project: protocol.ProjectSnapshot, entry_ids: set[str]
) -> protocol.ProjectSnapshot:
    """Return a snapshot in which only `entry_ids` are samples.

    The other entries remain, since each fold's cell classifier needs their labels and cases.
    """
    entries = []
    for entry in project.entries:
        metadata = {
            key: value
            for key, value in entry.metadata.items()
            if entry.entry_id in entry_ids or key.strip().casefold() != "diagnosis"
        }
        entries.append(replace(entry, metadata=metadata))
    return replace(project, entries=entries)
