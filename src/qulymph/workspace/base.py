"""The interface through which annotation and retraining reach a set of slides.

A workspace is the slides that share corrections and a current model. They are files with a results
directory, a closed QuPath project, or a project that is open in QuPath.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import shapely

from qulymph.cells.classifier import CellClassifier
from qulymph.data.annotations import Annotation
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result, capture_error
from qulymph.progress import Progress, Stage, ignore_progress
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.settings import load_corrections
from qulymph.subtyping.prediction import CaseResult
from qulymph.workspace.jobs import SlideJob
from qulymph.workspace.slide import SELECTION_DIRECTORY, WorkspaceSlide, warn_of_skipped_slide


@dataclass(frozen=True)
class SlideTask:
    """A slide to annotate, and the options for it."""

    slide: WorkspaceSlide
    mpp_override: float | None = None
    region_px: shapely.Geometry | None = None
    """In full-resolution pixels; None for the whole slide. Only for a QuPath image."""
    use_existing_nuclei: bool = False
    """Only for a QuPath image."""
    annotations: Sequence[Annotation] = ()
    """Only for a slide file, since a QuPath image has its own."""
    region_types: tuple[str, ...] = ()
    """See `Pipeline.region_types`."""

    @property
    def results_directory(self) -> Path:
        """The directory that receives the task's result files."""
        directory = self.slide.results_directory
        return directory / SELECTION_DIRECTORY if self.region_px else directory

    @classmethod
    def from_last_analysis(cls, slide: WorkspaceSlide) -> Self:
        """Return the task that repeats the slide's last analysis."""
        return cls(
            slide,
            slide.effective_mpp_override,
            slide.analysed_region_px,
            slide.uses_existing_nuclei,
            slide.last_annotations,
            slide.last_region_types,
        )


type TaskResult = tuple[SlideTask, Result]


class Workspace(ABC):
    """Slides that share the corrections and models stored under `directory`."""

    def __init__(
        self, directory: Path, slides: list[WorkspaceSlide], project_path: Path | None = None
    ) -> None:
        self.directory = directory
        self.slides = slides
        self.project_path = project_path

    @cached_property
    def corrections(self) -> CorrectionStore | None:
        """The correction store; None only for a QuPath image outside any project."""
        return load_corrections(self.directory)

    def list_analysed_slides(self) -> list[WorkspaceSlide]:
        """Return a project's analysed images, or all slide files, which are analysed on demand."""
        return [slide for slide in self.slides if slide.is_analysed or not self.project_path]

    @property
    def analysed_slides(self) -> list[WorkspaceSlide]:
        """`list_analysed_slides`, but raises `QulymphError` if there are none."""
        slides = self.list_analysed_slides()
        if not slides:
            raise QulymphError(f"{self.project_path} has no analysed image; analyse one first.")
        return slides

    @cached_property
    def _paths_by_stem(self) -> dict[str, set[Path]]:
        paths_by_stem: dict[str, set[Path]] = {}
        for slide in self.slides:
            with suppress(QulymphError):  # Analysing that slide reports its error.
                paths_by_stem.setdefault(slide.path.stem, set()).add(slide.path.resolve())
        return paths_by_stem

    def require_unique_stem(self, slide: WorkspaceSlide) -> None:
        """Raise QulymphError if another slide file would be paired with the features of `slide`."""
        if others := self._paths_by_stem.get(slide.path.stem, set()) - {slide.path.resolve()}:
            raise QulymphError(
                f"{slide.path} and {min(others)} would share the features {slide.path.stem}.h5; "
                "give each slide and its feature file a name of their own."
            )

    def lock(self) -> AbstractContextManager[object]:
        """Return a context manager that excludes other writers. Slides are accessed within it."""
        return nullcontext()

    @contextmanager
    def lock_and_collect_edits(
        self, cell_classifier: CellClassifier | None = None, progress: Progress = ignore_progress
    ) -> Iterator[None]:
        """Lock the workspace and collect every slide's edits, warning of each slide that fails.

        Omit `cell_classifier` if the current model need not be opened, as it may be corrupt.
        """
        classifier = cell_classifier or CellClassifier()
        with self.lock():
            for index, slide in enumerate(self.slides):
                if self.project_path and len(self.slides) > 1:  # Slide files have no edits.
                    progress(Stage.SLIDES, index, len(self.slides))
                failure = capture_error(slide.name, partial(self.collect_edits, slide, classifier))
                if failure:
                    warn_of_skipped_slide(str(failure.error))
            yield

    @abstractmethod
    def collect_edits(self, slide: WorkspaceSlide, cell_classifier: CellClassifier) -> None:
        """Store the user's edits in `corrections`. `cell_classifier` gives the known types."""

    @abstractmethod
    def get_annotations(self, slide: WorkspaceSlide) -> list[Annotation]:
        """Return the areas that the user has marked on the slide."""

    @abstractmethod
    def has_results(self, slide: WorkspaceSlide) -> bool:
        """Return False if the user has removed the slide's results."""

    @abstractmethod
    def create_job(self, task: SlideTask) -> SlideJob:
        """Return everything that a worker needs to analyse the slide and write its result files."""

    @abstractmethod
    def apply_results(self, task: SlideTask, result: Result, progress: Progress) -> Result:
        """Import the files of a successful job into the image. Returns `result` with any notes."""

    @abstractmethod
    def write_tables(self, pipeline: Pipeline, results: Sequence[TaskResult]) -> list[CaseResult]:
        """Update results.csv and cases.csv with `results`, and return a project's cases."""


class BatchWorkspace(Workspace):
    """A workspace whose slides `qulymph.annotate` processes as one batch."""

    @abstractmethod
    def start_batch(self, pipeline: Pipeline) -> None:
        """Remove the tables that the batch replaces, so that an interrupted run leaves none."""

    @abstractmethod
    def finish_batch(self, pipeline: Pipeline, results: Sequence[TaskResult]) -> None:
        """Write the tables of the batch."""
