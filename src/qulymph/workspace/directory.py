"""The workspace of slide files whose results are written to one directory."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self, override

from qulymph.cells.classifier import CellClassifier
from qulymph.data.annotations import Annotation
from qulymph.data.cohort_table import CohortRow
from qulymph.data.targets import get_results_directory
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result
from qulymph.progress import Progress
from qulymph.slides.slide import open_slide
from qulymph.subtyping.prediction import CaseResult
from qulymph.workspace.base import BatchWorkspace, SlideTask, TaskResult
from qulymph.workspace.jobs import SlideJob
from qulymph.workspace.slide import WorkspaceSlide
from qulymph.workspace.tables import invalidate_directory_tables, write_directory_tables


def _get_slide_path(slide: WorkspaceSlide) -> Path:
    assert isinstance(slide.source, Path)
    return slide.source


class DirectoryWorkspace(BatchWorkspace):
    """Slide files. Their result files are final, so nothing is collected or imported."""

    @classmethod
    def from_rows(
        cls, directory: Path, rows: Sequence[CohortRow], mpp_override: float | None = None
    ) -> Self:
        """Return the workspace of `rows`. A row's own pixel size takes precedence."""
        slides = [
            WorkspaceSlide(
                row.file.name,
                row.file,
                get_results_directory(directory.absolute(), row.file),
                row.mpp or mpp_override,
                row.case,
            )
            for row in rows
        ]
        return cls(directory, slides)

    @property
    def _is_batch(self) -> bool:
        """Whether the slides get tables of their own. A single slide without a case does not."""
        return len(self.slides) > 1 or bool(self.slides[0].case)

    @override
    def collect_edits(self, slide: WorkspaceSlide, cell_classifier: CellClassifier) -> None:
        """Do nothing: the cell map writes directly to the correction store."""

    @override
    def get_annotations(self, slide: WorkspaceSlide) -> list[Annotation]:
        """Return the annotations of the slide's last analysis."""
        return slide.last_annotations

    @override
    def has_results(self, slide: WorkspaceSlide) -> bool:
        """Return True: a slide file is analysed whenever the user names it."""
        return True

    @override
    def create_job(self, task: SlideTask) -> SlideJob:
        """Return the job that analyses the whole slide file."""
        slide = task.slide
        return SlideJob(
            slide.name,
            partial(open_slide, _get_slide_path(slide).absolute(), task.mpp_override),
            slide.results_directory,
            case=slide.case,
            annotations=task.annotations,
            region_types=task.region_types,
        )

    @override
    def apply_results(self, task: SlideTask, result: Result, progress: Progress) -> Result:
        """Return `result` unchanged."""
        return result

    @override
    def write_tables(self, pipeline: Pipeline, results: Sequence[TaskResult]) -> list[CaseResult]:
        """Update the existing tables where they list these slides."""
        self._write_tables(pipeline, results, is_batch=False)
        return []

    @override
    def start_batch(self, pipeline: Pipeline) -> None:
        """Remove the tables that `finish_batch` will replace."""
        slide_paths = [_get_slide_path(slide) for slide in self.slides]
        invalidate_directory_tables(self.directory, slide_paths, self._is_batch)

    @override
    def finish_batch(self, pipeline: Pipeline, results: Sequence[TaskResult]) -> None:
        """Write the tables, with rows in the order of `results`."""
        self._write_tables(pipeline, results, self._is_batch)

    def _write_tables(
        self, pipeline: Pipeline, results: Sequence[TaskResult], is_batch: bool
    ) -> None:
        by_path = {_get_slide_path(task.slide): result for task, result in results}
        write_directory_tables(self.directory, pipeline, self.corrections, by_path, is_batch)
