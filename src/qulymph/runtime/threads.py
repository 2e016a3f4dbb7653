"""The thread pool that processes tiles and patches."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from threadpoolctl import ThreadpoolController

from qulymph.runtime.devices import is_cuda_selected

CORE_COUNT = int(os.environ.get("QULYMPH_CORES") or os.process_cpu_count() or 1)
WORKER_COUNT = min(CORE_COUNT, 8)
"""Each worker holds one tile's activations, so further cores parallelise within a tile."""
CUDA_WORKER_COUNT = min(CORE_COUNT, 24)
"""More workers are needed to saturate a GPU."""
CUDA_TILE_BATCH_SIZE = min(max(CUDA_WORKER_COUNT // 4, 1), 4)
"""Each worker submits one tile at a time, so few workers could not fill a larger batch."""

_get_threadpool_controller = cache(ThreadpoolController)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed in a thread pool.

    The number of pending items is bounded, which limits memory use and the delay of Ctrl-C.
    """
    worker_count = CUDA_WORKER_COUNT if is_cuda_selected() else WORKER_COUNT
    executor = ThreadPoolExecutor(worker_count)
    # BLAS threads in every worker would oversubscribe the cores.
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        try:
            yield from executor.map(function, items, buffersize=2 * worker_count)
        finally:
            executor.shutdown(cancel_futures=True)
