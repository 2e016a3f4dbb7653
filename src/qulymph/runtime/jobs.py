"""The types that local and Dask workers share."""

from collections.abc import Callable

from qulymph.progress import Progress

type Job[T] = Callable[[Progress], T]
"""A unit of work, which cloudpickle sends to a worker."""


class WorkerDeath:
    """Replaces the result of a job whose worker died on every attempt."""
