"""Distribution of slides or folds over worker processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import psutil

from qulymph.errors import QulymphError
from qulymph.progress import Progress
from qulymph.runtime.devices import choose_device
from qulymph.runtime.jobs import Job, WorkerDeath
from qulymph.runtime.threads import CORE_COUNT

CORES_PER_SLIDE = 8
_BYTES_PER_WORKER = 3e9
_WORKER_DEATH_REASON = "its workers died, perhaps for lack of memory; use fewer --workers"


def _list_gpu_ids(device: str) -> list[str]:
    """Return the usable GPUs, as values for CUDA_VISIBLE_DEVICES."""
    if choose_device(device) != "cuda":
        return []
    import torch

    if visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_ids.split(",")
    return [str(index) for index in range(torch.cuda.device_count())]


@dataclass(frozen=True)
class WorkerPool:
    """The workers of the Dask `scheduler`, or else `count` local processes.

    By default there is one process per GPU, or as many as the CPU cores and memory allow.
    """

    device: str = "auto"
    count: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.count is not None and (self.scheduler or self.count < 1):
            raise QulymphError("Give --workers of 1 or more, or --scheduler, but not both.")

    def run_jobs[T](
        self,
        jobs: Sequence[Job[T]],
        cores_per_job: int,
        progress: Progress,
        on_worker_death: Callable[[int, str], T] | None = None,
    ) -> Iterator[tuple[int, T]]:
        """Yield the index and result of each job, in order of completion.

        `progress` reaches only jobs that run in this process. A job whose worker dies is
        resubmitted. If that keeps happening, its result is `on_worker_death(index, reason)`, or
        without that callback an error is raised.
        """
        if self.scheduler and jobs:
            from qulymph.runtime.dask_workers import run_on_cluster

            results = run_on_cluster(jobs, self.scheduler)
        elif (process_count := self._count_processes(len(jobs), cores_per_job)) > 1:
            from qulymph.runtime.local_workers import run_in_processes

            results = run_in_processes(jobs, process_count, _list_gpu_ids(self.device))
        else:
            yield from enumerate(job(progress) for job in jobs)
            return
        with closing(results):
            for index, result in results:
                if not isinstance(result, WorkerDeath):
                    yield index, result
                elif on_worker_death:
                    yield index, on_worker_death(index, _WORKER_DEATH_REASON)
                else:
                    raise QulymphError(f"A job failed: {_WORKER_DEATH_REASON}.")

    def _count_processes(self, job_count: int, cores_per_job: int) -> int:
        """Return how many local processes the jobs can use."""
        if job_count < 2:
            return job_count
        count = self.count or len(_list_gpu_ids(self.device))
        if not count:
            memory_capacity = int(psutil.virtual_memory().available // _BYTES_PER_WORKER)
            count = min(CORE_COUNT // cores_per_job, memory_capacity)
        return min(count, job_count)
