"""Execution of jobs in local processes.

loky starts them because, unlike `multiprocessing`, it neither forks a process that has threads or
a JVM nor runs the caller's script again. Jobs travel through pipes, so no port is opened.
"""

import os
import signal
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import suppress
from queue import SimpleQueue

import psutil
from loky import process_executor
from loky.process_executor import ProcessPoolExecutor, TerminatedWorkerError

from qulymph.progress import ignore_progress
from qulymph.runtime.jobs import Job, WorkerDeath
from qulymph.runtime.threads import CORE_COUNT

_MAX_ATTEMPTS = 4
"""Per job, as in Dask's default configuration."""
_PARENT_POLL_INTERVAL_SECONDS = 1
_MALLOC_THRESHOLD_BYTES = 1 << 26
"""With smaller thresholds, glibc returns memory to the system after every training step."""


def _exit_with_parent(parent_pid: int) -> None:
    """End this process when its parent ends; a killed parent cannot shut its workers down."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)


def _initialize_worker(parent_pid: int) -> None:
    # The parent's standard streams carry progress bars or the plugin's protocol.
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null_descriptor, descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    # loky would restart a worker that has grown by 300 MB, discarding its loaded networks.
    process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _build_environment(core_count: int, gpu_id: str | None) -> dict[str, str]:
    environment = {
        "QULYMPH_CORES": str(core_count),
        "OMP_NUM_THREADS": str(core_count),
        "MKL_NUM_THREADS": str(core_count),
        "OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1"),
        "MALLOC_TRIM_THRESHOLD_": str(_MALLOC_THRESHOLD_BYTES),
        "MALLOC_MMAP_THRESHOLD_": str(_MALLOC_THRESHOLD_BYTES),
    }
    if gpu_id is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpu_id
    return environment


class _Worker:
    """One process, which is restarted if it dies.

    It has an executor to itself, because an executor has a single environment, and so a single
    GPU, and fails all of its jobs when one of its processes dies.
    """

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._executor = self._create_executor()
        self._lock = threading.Lock()
        self._is_closed = False

    def _create_executor(self) -> ProcessPoolExecutor:
        """Return an executor, whose process starts with its first job."""
        return ProcessPoolExecutor(
            1, initializer=_initialize_worker, initargs=(os.getpid(),), env=self._environment
        )

    def run_job[T](self, job: Job[T]) -> T | WorkerDeath:
        """Wait for the result of `job`, resubmitting it if the process dies."""
        for _ in range(_MAX_ATTEMPTS):
            try:
                with self._lock:
                    if self._is_closed:
                        raise CancelledError
                    future = self._executor.submit(job, ignore_progress)
                result: T = future.result()
                return result
            except TerminatedWorkerError:
                with self._lock:
                    self._executor.shutdown()
                    self._executor = self._create_executor()
        return WorkerDeath()

    def close(self) -> None:
        """Kill the process. Every file that a job writes is safe to abandon."""
        with self._lock:
            self._is_closed = True
            self._executor.shutdown(kill_workers=True)


def run_in_processes[T](
    jobs: Sequence[Job[T]], process_count: int, gpu_ids: Sequence[str]
) -> Generator[tuple[int, T | WorkerDeath]]:
    """Yield each job's index and result as it completes. Closing the generator ends the processes.

    The processes divide the CPU cores equally, and are assigned `gpu_ids` in rotation.
    """
    core_count = max(CORE_COUNT // process_count, 1)
    workers = []
    idle_workers: SimpleQueue[_Worker] = SimpleQueue()
    for index in range(process_count):
        gpu_id = gpu_ids[index % len(gpu_ids)] if gpu_ids else None
        worker = _Worker(_build_environment(core_count, gpu_id))
        workers.append(worker)
        idle_workers.put(worker)

    def run_on_idle_worker(job: Job[T]) -> T | WorkerDeath:
        worker = idle_workers.get()
        try:
            return worker.run_job(job)
        finally:
            idle_workers.put(worker)

    # Threads dispatch the jobs, so that workers stay busy while the caller handles a result.
    with ThreadPoolExecutor(process_count) as dispatcher:
        try:
            pending = {
                dispatcher.submit(run_on_idle_worker, job): index for index, job in enumerate(jobs)
            }
            for future in as_completed(pending):
                yield pending.pop(future), future.result()
        finally:
            dispatcher.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.close()
