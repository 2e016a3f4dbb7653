"""Inference with frozen networks on CUDA streams. Imports torch.

A few persistent threads launch all kernels, each on its own stream. cuDNN plans a convolution once
per thread and input shape, so short-lived threads or many shapes would repeat that work. With the
device 'cpu', the same code runs in float32 without streams or pinned memory.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qulymph.runtime.inference import run_with_batch_splitting

_STREAM_COUNT = 2
_SIZE_STEP_PX = 640
"""A tile is padded to a multiple of this, so that most tiles have the same shape."""

type Outputs = list[NDArray[np.float32]]


@cache
def _get_launch_executor(device: str) -> ThreadPoolExecutor:
    def create_stream() -> None:
        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())

    return ThreadPoolExecutor(_STREAM_COUNT, "launch", initializer=create_stream)


class StreamNetwork:
    """A thread-safe `Network` that runs `module` on `device` for each caller's batch."""

    def __init__(self, module: nn.Module, device: str) -> None:
        self._module = module.eval().to(device)
        self._device = device
        self._is_cuda = device == "cuda"
        self._executor = _get_launch_executor(device)
        self._wait_for_stream()  # The other streams must not read weights before they are copied.

    def __call__(self, rgb: NDArray[np.uint8]) -> Outputs:
        """Return the outputs of `module` for the (N, H, W, 3) `rgb`."""
        return self._executor.submit(self._run_batch, self._pin_array(rgb)).result()

    def _pin_array(self, rgb: NDArray[np.uint8]) -> Tensor:
        pinned_rgb = torch.empty(rgb.shape, dtype=torch.uint8, pin_memory=self._is_cuda)
        pinned_rgb.numpy()[:] = rgb  # torch's copy would start OpenMP threads in every worker.
        return pinned_rgb

    def _run_module(self, rgb: Tensor) -> Sequence[Tensor]:
        # Cached casts of the weights would be shared by streams without synchronisation.
        autocast = torch.autocast(self._device, torch.float16, self._is_cuda, cache_enabled=False)
        with autocast:
            return list(self._module(rgb))

    @torch.inference_mode()
    def _run_batch(self, pinned_rgb: Tensor) -> Outputs:
        outputs = self._run_module(pinned_rgb.to(self._device, non_blocking=True))
        host_outputs = [_start_copy_to_host(output) for output in outputs]
        self._wait_for_stream()
        return [output.numpy() for output in host_outputs]

    def _wait_for_stream(self) -> None:
        if self._is_cuda:
            finished = torch.cuda.Event(blocking=True)  # Sleeps instead of polling.
            finished.record()
            finished.synchronize()


def _start_copy_to_host(output: Tensor) -> Tensor:
    return output.float().contiguous().to("cpu", non_blocking=True)


class _TileRequest(NamedTuple):
    pinned_rgb: Tensor
    """(1, H, W, 3), with padding."""
    height: int
    width: int
    result: Future[Outputs]


class TileBatchNetwork(StreamNetwork):
    """Combines the tiles of concurrent callers into batches. Outputs are (N, C, H/k, W/k) maps.

    A free stream takes the queued tiles without waiting for more. A partial batch is filled to
    `batch_size`, because another size could select other kernels and so change a tile's result.
    """

    def __init__(self, module: nn.Module, device: str, batch_size: int) -> None:
        super().__init__(module, device)
        self._batch_size = batch_size
        self._queues_by_shape: dict[torch.Size, deque[_TileRequest]] = defaultdict(deque)
        self._queue_lock = threading.Lock()

    def __call__(self, rgb: NDArray[np.uint8]) -> Outputs:
        """Return the maps of the one tile in the (1, H, W, 3) `rgb`."""
        (tile,) = rgb
        height, width = tile.shape[:2]
        padding = (0, -height % _SIZE_STEP_PX), (0, -width % _SIZE_STEP_PX), (0, 0)
        pinned_rgb = self._pin_array(np.pad(tile, padding, "edge")[None])
        request = _TileRequest(pinned_rgb, height, width, Future())
        with self._queue_lock:
            self._queues_by_shape[pinned_rgb.shape].append(request)
        self._executor.submit(self._serve_queue, pinned_rgb.shape)
        return request.result.result()

    def _serve_queue(self, shape: torch.Size) -> None:
        with self._queue_lock:
            queue = self._queues_by_shape[shape]
            requests = [queue.popleft() for _ in range(min(len(queue), self._batch_size))]
        if not requests:  # An earlier batch included this call's tile.
            return
        try:
            tile_outputs = self._run_tiles(requests)
        except Exception as error:
            for request in requests:
                request.result.set_exception(error)
            return
        for request, outputs in zip(requests, tile_outputs, strict=True):
            request.result.set_result(outputs)

    @torch.inference_mode()
    def _run_tiles(self, requests: Sequence[_TileRequest]) -> list[Outputs]:
        tiles = [request.pinned_rgb.to(self._device, non_blocking=True) for request in requests]
        tiles += tiles[:1] * (self._batch_size - len(tiles))
        padded_height = tiles[0].shape[1]

        def crop_map(maps: Tensor, request: _TileRequest) -> Tensor:
            stride = padded_height // maps.shape[1]
            return maps[None, :, : request.height // stride, : request.width // stride]

        def run_chunk(indices: NDArray[np.int64]) -> list[list[Tensor]]:
            outputs = self._run_module(torch.cat([tiles[index] for index in indices]))
            return [
                [_start_copy_to_host(crop_map(output[row], requests[index])) for output in outputs]
                for row, index in enumerate(indices)
                if index < len(requests)
            ]

        chunks = run_with_batch_splitting(run_chunk, np.arange(self._batch_size))
        self._wait_for_stream()
        return [[output.numpy() for output in outputs] for chunk in chunks for outputs in chunk]
