"""Jobs that annotate one slide each, in this process or on workers. No job modifies a project."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import shapely

from qulymph.data.annotations import Annotation
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.provenance import compute_result_key, describe_source
from qulymph.pipeline.result import Result, capture_error
from qulymph.progress import Progress, ignore_progress
from qulymph.reporting.writer import write_results
from qulymph.runtime.executors import CORES_PER_SLIDE, WorkerPool
from qulymph.slides.slide import Slide
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.identity import warn_of_unmatched_corrections
from qulymph.storage.results import read_current_summary, require_same_slide

_RESULTS_RESTORED = "Its results were missing from the saved image, and are back."


@dataclass(frozen=True)
class SlideJob:
    """The picklable description of one slide to annotate. Its paths must be absolute."""

    name: str
    open_slide: Callable[[], Slide]
    results_directory: Path
    case: str = ""
    annotations: Sequence[Annotation] = ()
    region_types: tuple[str, ...] = ()
    """See `Pipeline.region_types`. A type that the slide's analysis lacks is ignored."""
    area_px: shapely.Geometry | None = None
    """The selection in full-resolution pixels, or None for the entire slide."""
    nuclei_path: Path | None = None
    """A file of polygons that replace the segmenter's."""
    max_cell_count: int | None = None
    """For an image in QuPath, the number of cells that it can load; None for any other slide."""
    imported_key: str | None = None
    """For an image in QuPath, the key of the results that it contains."""

    def annotate(
        self,
        pipeline: Pipeline,
        corrections: CorrectionStore | None,
        *,
        redo: bool = False,
        progress: Progress = ignore_progress,
    ) -> Result:
        """Analyse the slide and write its results, unless they are current and `redo` is false."""
        is_in_qupath = self.max_cell_count is not None
        with self.open_slide() as slide:
            analysis = pipeline.analyse_slide(
                slide,
                self.area_px,
                corrections=corrections,
                nuclei_path=self.nuclei_path,
                annotations=self.annotations,
                redo=redo,
                progress=progress,
            )
            if self.region_types:
                type_names = {cell_type.name for cell_type in analysis.cell_types}
                region_types = tuple(name for name in self.region_types if name in type_names)
                pipeline = replace(pipeline, region_types=region_types)
            if not is_in_qupath:
                source = describe_source(slide)
                source["slide"] = analysis.slide_identity
                require_same_slide(self.results_directory, source, corrections)
            if corrections:
                warn_of_unmatched_corrections(corrections, analysis.slide_identity, self.name)
            key = compute_result_key(pipeline, analysis)
            # Read even with `redo`: this raises rather than overwrite results of a newer format.
            summary = read_current_summary(self.results_directory, key)
            # The report shows the slide's name, so renaming the slide outdates its results.
            if redo or (
                summary and summary["slide"] != self.name.encode(errors="replace").decode()
            ):
                summary = None
            if summary and (not is_in_qupath or self.imported_key == key):
                warnings = " ".join([*summary["warnings"], *summary.get("model_notes", [])])
                return Result(
                    self.name, self.results_directory, summary, skipped=True, note=warnings
                )
            result = write_results(
                pipeline, analysis, self.name, self.results_directory, self.max_cell_count
            )
        if summary and self.imported_key is not None and not self.area_px:
            return replace(result, note=f"{result.note} {_RESULTS_RESTORED}".strip())
        return result


def _run_job(
    job: SlideJob,
    pipeline: Pipeline,
    corrections: CorrectionStore | None,
    redo: bool,
    progress: Progress,
) -> Result:
    """Return the job's result, converting an exception to a failed result."""
    annotate_slide = partial(job.annotate, pipeline, corrections, redo=redo, progress=progress)
    return replace(capture_error(job.name, annotate_slide), case=job.case)


def run_slide_jobs(
    jobs: Sequence[SlideJob],
    pipeline: Pipeline,
    corrections: CorrectionStore | None,
    worker_pool: WorkerPool,
    *,
    redo: bool = False,
    progress: Progress = ignore_progress,
) -> Iterator[tuple[int, Result]]:
    """Yield each job's index and result, in order of completion. A failure stops no other job."""

    def report_worker_death(index: int, reason: str) -> Result:
        job = jobs[index]
        return Result(job.name, error=f"{job.name} failed: {reason}.", case=job.case)

    tasks = [partial(_run_job, job, pipeline, corrections, redo) for job in jobs]
    yield from worker_pool.run_jobs(tasks, CORES_PER_SLIDE, progress, report_worker_death)
