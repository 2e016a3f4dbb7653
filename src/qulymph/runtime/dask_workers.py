"""Execution of jobs on an existing Dask cluster."""

import time
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError

from distributed import Client, KilledWorker

from qulymph.errors import QulymphError
from qulymph.progress import ignore_progress
from qulymph.runtime.jobs import Job, WorkerDeath

_CONNECT_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.1


def _connect_client(address: str) -> Client:
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise QulymphError(
            f"No Dask scheduler answers at {address}; check the address, and that it is running."
        ) from error


def run_on_cluster[T](
    jobs: Sequence[Job[T]], scheduler_address: str
) -> Generator[tuple[int, T | WorkerDeath]]:
    """Yield each job's index and result as it completes. Dask resubmits a dead worker's job."""
    with _connect_client(scheduler_address) as client:
        pending = {
            client.submit(job, ignore_progress, pure=False, priority=-index): index
            for index, job in enumerate(jobs)
        }
        while pending:
            if client.status != "running":
                raise QulymphError("The workers have stopped; run again to resume.")
            time.sleep(_POLL_INTERVAL_SECONDS)
            for future in [future for future in pending if future.done()]:
                try:
                    result = future.result()
                except KilledWorker, CancelledError:
                    result = WorkerDeath()
                yield pending.pop(future), result
