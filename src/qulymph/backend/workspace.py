"""The workspace of images in a running QuPath, which are accessed through protocol callbacks."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Self, override

from qulymph.backend.protocol import ImageSnapshot, ProjectSnapshot
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result
from qulymph.progress import Progress
from qulymph.qupath.entries import (
    ProjectEntry,
    find_analysed_plane,
    override_entries,
    read_entries,
    read_project,
    resolve_project_directories,
)
from qulymph.qupath.gateway import ImageGateway, SendCallback
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.settings import get_state_directory, load_corrections
from qulymph.storage.transfer import read_import_manifest
from qulymph.subtyping.prediction import CaseResult
from qulymph.workspace.base import SlideTask
from qulymph.workspace.project import QuPathWorkspace, create_entry_slide
from qulymph.workspace.slide import WorkspaceSlide
from qulymph.workspace.tables import remove_tables

logger = logging.getLogger(__name__)


class PluginWorkspace(QuPathWorkspace):
    """An open project, or a single image. QuPath holds the project's lock."""

    def __init__(
        self, slides: list[WorkspaceSlide], project_path: Path | None, send_callback: SendCallback
    ) -> None:
        directory = project_path.parent if project_path else slides[0].results_directory
        super().__init__(directory, slides, project_path)
        self.skip_current = False
        self.edit_warnings: dict[str, str] = {}
        """By image name. Each request decides whether to show them."""
        self._send_callback = send_callback

    @classmethod
    def from_project(cls, project: ProjectSnapshot, send_callback: SendCallback) -> Self:
        """Return the workspace of every entry. Call it within `override_entries`."""
        project_path = Path(project.path)
        open_entry_ids = {entry.entry_id for entry in project.entries if entry.is_open}
        slides = [create_entry_slide(project_path, entry) for entry in read_entries(project_path)]
        for slide in slides:
            slide.is_open = slide.entry.entry_id in open_entry_ids
        return cls(slides, project_path, send_callback)

    @classmethod
    def from_image(
        cls, image: ImageSnapshot, send_callback: SendCallback, z_index: int | None = None
    ) -> Self:
        """Return the workspace of one image. `z_index` defaults to the last analysed plane."""
        project_path = Path(image.project_path) if image.project_path else None
        project_directories = []
        if project_path:
            project_content = read_project(project_path)
            project_directories = resolve_project_directories(project_path, project_content)
        results_directory = Path(image.results_directory)
        entry = ProjectEntry(
            image.name,
            image.server_builder,
            metadata={},
            entry_id=image.entry_id,
            project_directories=project_directories,
            z_index=find_analysed_plane(results_directory) if z_index is None else z_index,
        )
        slide = WorkspaceSlide(image.name, entry, results_directory)
        return cls([slide], project_path, send_callback)

    @cached_property
    def corrections(self) -> CorrectionStore | None:
        """The project's correction store; None for an image outside any project."""
        return load_corrections(self.directory) if self.project_path else None

    def load_pipeline(self, model_directory: str | None = None) -> Pipeline:
        """Return the pipeline of `model_directory`, or else of the project's current model."""
        workspace_directory = self.directory if self.project_path else None
        return Pipeline.load(model_directory, workspace_directory=workspace_directory)

    @override
    def create_gateway(self, slide: WorkspaceSlide) -> ImageGateway:
        """Return the gateway that sends callbacks to the plugin."""
        return ImageGateway(slide.entry.entry_id, self._send_callback)

    @override
    def report_edit_warning(self, slide: WorkspaceSlide, warning: str) -> None:
        """Add the warning to `edit_warnings`."""
        self.edit_warnings[slide.name] = warning

    @override
    def apply_results(self, task: SlideTask, result: Result, progress: Progress) -> Result:
        """Import the results through the plugin, which reports its own progress."""
        is_whole_entry = self.project_path is not None and not task.region_px
        if task.region_px:
            task.slide.add_analysed_region(task.region_px)
        if not result.skipped:
            if is_whole_entry:
                # `write_entry_tables` writes them again, and reports a table that Excel has open.
                with suppress(QulymphError):
                    remove_tables(get_state_directory(self.directory))
            result = self._import_results(task, result)
        if is_whole_entry:
            manifest = read_import_manifest(task.slide.results_directory)
            self.create_gateway(task.slide).set_metadata(manifest["metadata"])
        return result

    @override
    def write_entry_tables(
        self, pipeline: Pipeline, results: Mapping[str, Result], is_batch: bool
    ) -> list[CaseResult]:
        """Write the tables. A failure is only a warning, as the images' results are complete."""
        try:
            return super().write_entry_tables(pipeline, results, is_batch)
        except QulymphError as error:
            _warn_of_outdated_tables(error)
            return []

    def update_tables(
        self,
        results: Mapping[str, Result],
        is_batch: bool = False,
        model_directory: str | None = None,
    ) -> list[CaseResult]:
        """Call `write_entry_tables`. A model that cannot be loaded only causes a warning."""
        try:
            pipeline = self.load_pipeline(model_directory)
        except QulymphError as error:
            _warn_of_outdated_tables(error)
            return []
        return self.write_entry_tables(pipeline, results, is_batch)


def use_project_snapshot(project: ProjectSnapshot | None) -> AbstractContextManager[None]:
    """Return a context in which `read_entries` gives the snapshot's entries."""
    if project is None:
        return nullcontext()
    images = [
        {
            "entryID": entry.entry_id,
            "imageName": entry.name,
            "serverBuilder": entry.server_builder,
            "metadata": entry.metadata,
        }
        for entry in project.entries
    ]
    return override_entries(Path(project.path), images)


def _warn_of_outdated_tables(error: QulymphError) -> None:
    logger.warning("The project's tables were not updated: %s", error)
