"""The annotation sequence, shared by the command line, the plugin and retraining."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from qulymph.data.annotations import Annotation
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.result import Result, capture_error
from qulymph.progress import Progress, ignore_progress
from qulymph.runtime.executors import WorkerPool
from qulymph.workspace.base import BatchWorkspace, SlideTask, Workspace
from qulymph.workspace.jobs import SlideJob, run_slide_jobs


def annotate_slides(
    workspace: Workspace,
    tasks: Sequence[SlideTask],
    pipeline: Pipeline,
    worker_pool: WorkerPool | None = None,
    *,
    redo: bool = False,
    progress: Progress = ignore_progress,
) -> Iterator[tuple[int, Result]]:
    """Collect each slide's edits, analyse it and apply its results. The caller holds the lock.

    Yields each task's index and result as it finishes. A failure becomes that slide's result, and
    an image with corrupt objects fails before any analysis starts. Without `worker_pool`, the
    slides are analysed in this process.
    """

    def prepare_job(task: SlideTask) -> SlideJob:
        workspace.collect_edits(task.slide, pipeline.cell_models.cell_classifier)
        if pipeline.feature_directory:
            workspace.require_unique_stem(task.slide)
        return workspace.create_job(task)

    jobs = []
    task_indices = []
    for task_index, task in enumerate(tasks):
        job_or_failure = capture_error(task.slide.name, partial(prepare_job, task))
        if isinstance(job_or_failure, Result):
            yield task_index, replace(job_or_failure, case=task.slide.case)
        else:
            jobs.append(job_or_failure)
            task_indices.append(task_index)

    worker_pool = worker_pool or WorkerPool(count=1)
    for job_index, result in run_slide_jobs(
        jobs, pipeline, workspace.corrections, worker_pool, redo=redo, progress=progress
    ):
        task_index = task_indices[job_index]
        task = tasks[task_index]
        if not result.error:
            apply_results = partial(workspace.apply_results, task, result, progress)
            result = capture_error(result.name, apply_results)
        yield task_index, replace(result, case=task.slide.case)


def annotate_batch(
    workspace: BatchWorkspace,
    pipeline: Pipeline,
    worker_pool: WorkerPool,
    *,
    annotations: Sequence[Annotation] = (),
    use_existing_nuclei: bool = False,
    region_types: tuple[str, ...] = (),
    redo: bool = False,
    progress: Progress = ignore_progress,
) -> Iterator[tuple[int, Result]]:
    """Lock `workspace` and annotate all its slides, yielding each index and result as it finishes.

    The tables are written when the iterator is exhausted.
    """
    tasks = [
        SlideTask(slide, slide.mpp_override, None, use_existing_nuclei, annotations, region_types)
        for slide in workspace.slides
    ]
    results = {}
    with workspace.lock():
        workspace.start_batch(pipeline)
        for index, result in annotate_slides(
            workspace, tasks, pipeline, worker_pool, redo=redo, progress=progress
        ):
            results[index] = result
            yield index, result
        ordered_results = [(task, results[index]) for index, task in enumerate(tasks)]
        workspace.finish_batch(pipeline, ordered_results)
