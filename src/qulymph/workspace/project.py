"""The workspaces of QuPath images, which are accessed through an `ImageGateway`."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Self, override

from qulymph.cells.classifier import CellClassifier
from qulymph.data.annotations import Annotation
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result
from qulymph.progress import Progress
from qulymph.qupath.entries import ProjectEntry, get_analysed_plane, read_entries
from qulymph.qupath.gateway import ImageGateway
from qulymph.qupath.project import ClosedProject
from qulymph.slides.tiling import ANALYSIS_MPP
from qulymph.storage.settings import get_state_directory, set_current_model
from qulymph.storage.transfer import NUCLEI_FILE
from qulymph.subtyping.prediction import CaseResult
from qulymph.workspace.base import BatchWorkspace, SlideTask, TaskResult, Workspace
from qulymph.workspace.edits import record_edits
from qulymph.workspace.jobs import SlideJob
from qulymph.workspace.slide import WorkspaceSlide
from qulymph.workspace.tables import remove_tables, write_project_tables

_IMPORT_STAGE = "Writing to the project"
logger = logging.getLogger(__name__)


def _matches_pattern(text: str, pattern: str) -> bool:
    folded_text = text.casefold()
    folded_pattern = pattern.casefold()
    return folded_text == folded_pattern or fnmatchcase(folded_text, folded_pattern)


def select_entries(
    project_path: Path, names: Sequence[str], where: Mapping[str, str]
) -> list[ProjectEntry]:
    """Return the entries that match any of `names` and all metadata values in `where`.

    Patterns ignore case and may use * and ?. Raises `QulymphError` if no entry matches.
    """

    def is_selected(entry: ProjectEntry) -> bool:
        if names and not any(_matches_pattern(entry.name, name) for name in names):
            return False
        return all(_matches_pattern(entry.get_metadata_value(key), where[key]) for key in where)

    entries = list(filter(is_selected, read_entries(project_path)))
    if not entries:
        remedy = "check --name and --where" if names or where else "add slides to it in QuPath"
        raise QulymphError(f"{project_path} has no image to analyse; {remedy}.")
    return entries


def create_entry_slide(
    project_path: Path, entry: ProjectEntry, mpp_override: float | None = None
) -> WorkspaceSlide:
    """Return the workspace slide of a project entry."""
    results_directory = entry.get_results_directory(project_path)
    case = entry.get_metadata_value("case")
    return WorkspaceSlide(entry.name, entry, results_directory, mpp_override, case)


class QuPathWorkspace(Workspace):
    """The steps that closed and open projects share. Subclasses supply the gateway."""

    def __init__(
        self, directory: Path, slides: list[WorkspaceSlide], project_path: Path | None = None
    ) -> None:
        super().__init__(directory, slides, project_path)
        self.skip_current = True
        """Whether an image that already holds the current results is skipped."""
        self._collected_entry_ids: set[str] = set()

    @abstractmethod
    def create_gateway(self, slide: WorkspaceSlide) -> ImageGateway:
        """Return the gateway to the slide's objects."""

    def report_edit_warning(self, slide: WorkspaceSlide, warning: str) -> None:
        """Log a warning about objects that were not taken as corrections."""
        logger.warning("%s: %s", slide.name, warning)

    @override
    def collect_edits(self, slide: WorkspaceSlide, cell_classifier: CellClassifier) -> None:
        """Store the image's edits, then mark them as stored. An image is scanned only once."""
        store = self.corrections
        if store is None or slide.entry.entry_id in self._collected_entry_ids:
            return
        gateway = self.create_gateway(slide)
        if edits := gateway.scan_edits():
            # Corrections are stored in pixels, so an image without a pixel size can have them.
            with slide.entry.open_slide(default_mpp=ANALYSIS_MPP) as opened_slide:
                record_edits(
                    store, opened_slide, slide.name, edits, cell_classifier, slide.results_directory
                )
        if warning := gateway.mark_synced():
            self.report_edit_warning(slide, warning)
        self._collected_entry_ids.add(slide.entry.entry_id)

    @override
    def get_annotations(self, slide: WorkspaceSlide) -> list[Annotation]:
        """Return the image's TMA cores and user-created areas."""
        return self.create_gateway(slide).get_annotations()

    @override
    def has_results(self, slide: WorkspaceSlide) -> bool:
        """Return whether the image still holds its heatmap tiles."""
        return self.create_gateway(slide).has_results()

    @override
    def create_job(self, task: SlideTask) -> SlideJob:
        """Return the job, after exporting the image's existing nuclei if `task` uses them."""
        slide = task.slide
        gateway = self.create_gateway(slide)
        nuclei_path = None
        if task.use_existing_nuclei:
            nuclei_path = slide.results_directory / NUCLEI_FILE
            gateway.export_nuclei(nuclei_path)
        return SlideJob(
            slide.name,
            partial(slide.entry.open_slide, task.mpp_override),
            task.results_directory,
            case=slide.case,
            annotations=gateway.get_annotations(),
            region_types=task.region_types,
            area_px=task.region_px,
            nuclei_path=nuclei_path,
            max_cell_count=gateway.get_max_cell_count(),
            imported_key=gateway.get_analysis_key() if self.skip_current else None,
        )

    @override
    def write_tables(self, pipeline: Pipeline, results: Sequence[TaskResult]) -> list[CaseResult]:
        """Update the tables with the results of whole images."""
        return self.write_entry_tables(pipeline, _index_by_entry(results), is_batch=False)

    def write_entry_tables(
        self, pipeline: Pipeline, results: Mapping[str, Result], is_batch: bool
    ) -> list[CaseResult]:
        """Call `write_project_tables` with `results`, which are by entry ID."""
        assert self.project_path
        return write_project_tables(
            self.project_path, pipeline, self.corrections, results, is_batch
        )

    def _import_results(self, task: SlideTask, result: Result) -> Result:
        assert result.folder and result.summary
        note = self.create_gateway(task.slide).import_results(
            result.folder,
            import_cells=not task.use_existing_nuclei,
            z_index=get_analysed_plane(result.summary) or 0,
            region_px=task.region_px,
        )
        return replace(result, note=f"{result.note} {note}".strip())


def _index_by_entry(results: Sequence[TaskResult]) -> dict[str, Result]:
    """Return the results of whole images by entry ID. The tables list no selections."""
    return {task.slide.entry.entry_id: result for task, result in results if not task.region_px}


class ClosedProjectWorkspace(QuPathWorkspace, BatchWorkspace):
    """A project that no QuPath has open, accessed through paquo while `lock` is held."""

    _project: ClosedProject

    @classmethod
    def from_entries(
        cls, project_path: Path, entries: Sequence[ProjectEntry], mpp_override: float | None = None
    ) -> Self:
        """Return the workspace of some or all entries of a project."""
        slides = [create_entry_slide(project_path, entry, mpp_override) for entry in entries]
        return cls(project_path.parent, slides, project_path)

    @override
    @contextmanager
    def lock(self) -> Iterator[None]:
        """Start the JVM and hold the project's exclusive lock."""
        assert self.project_path
        with ClosedProject(self.project_path) as self._project:
            try:
                yield
            finally:
                del self._project

    @override
    def create_gateway(self, slide: WorkspaceSlide) -> ImageGateway:
        """Return the gateway to the image's saved objects."""
        return self._project.create_gateway(slide.entry)

    @override
    def create_job(self, task: SlideTask) -> SlideJob:
        """Return the job. If `task` has no region types, the image keeps its last ones."""
        region_types = task.region_types or task.slide.last_region_types
        return super().create_job(replace(task, region_types=region_types))

    @override
    def apply_results(self, task: SlideTask, result: Result, progress: Progress) -> Result:
        """Save the results in the image's data file, and register them in the project."""
        if not result.skipped:
            progress(_IMPORT_STAGE, 0, 1)
            result = self._import_results(task, result)
            progress(_IMPORT_STAGE, 1, 1)
        self._register_results([(task, result)])
        return result

    @override
    def start_batch(self, pipeline: Pipeline) -> None:
        """Remove the tables, and make the pipeline's model the project's current one."""
        remove_tables(get_state_directory(self.directory))
        if pipeline.model:
            set_current_model(self.directory, pipeline.model.folder)

    @override
    def finish_batch(self, pipeline: Pipeline, results: Sequence[TaskResult]) -> None:
        """Write every image's metadata again, and then the tables."""
        # A QuPath window that was denied the lock saves its older project file as it closes.
        self._register_results(results)
        self.write_entry_tables(pipeline, _index_by_entry(results), is_batch=True)

    def _register_results(self, results: Sequence[TaskResult]) -> None:
        self._project.register_results(
            [(task.slide.entry, result.folder) for task, result in results if result.folder]
        )
