import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from qulymph.errors import QulymphError
from qulymph.runtime.streams import StreamNetwork, TileBatchNetwork

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class PoolingNetwork(torch.nn.Module):
    """Returns maps at strides 1 and 4. Batches above `max_batch_size` exhaust its memory."""

    def __init__(self, max_batch_size=4):
        super().__init__()
        self.max_batch_size = max_batch_size
        self.call_count = 0
        self.is_enabled = threading.Event()
        self.is_enabled.set()

    def forward(self, rgb):
        self.is_enabled.wait()
        if len(rgb) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.call_count += 1
        pixels = rgb.permute(0, 3, 1, 2).float()
        return pixels, F.max_pool2d(pixels, 4)


def create_tiles(sizes_px):
    rng = np.random.default_rng(0)
    return [rng.integers(256, size=(1, *size_px, 3), dtype=np.uint8) for size_px in sizes_px]


def assert_outputs_match(tile, outputs):
    for actual, expected in zip(outputs, PoolingNetwork()(torch.tensor(tile)), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy(), strict=True)


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return request.param


def test_stream_network_returns_each_callers_outputs(device):
    batches = [np.concatenate(create_tiles([(32, 32)] * count)) for count in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(StreamNetwork(PoolingNetwork(), device), batches)
    for batch, outputs in zip(batches, results, strict=True):
        assert_outputs_match(batch, outputs)


@pytest.mark.parametrize("max_batch_size", [4, 1])
def test_concurrent_tiles_of_different_sizes_get_their_own_maps(device, max_batch_size):
    tiles = create_tiles([(16, 48), (640, 32), (32, 656), (48, 16), (16, 672), (64, 64)] * 2)
    network = TileBatchNetwork(PoolingNetwork(max_batch_size), device, batch_size=4)
    with ThreadPoolExecutor(len(tiles)) as executor:
        results = executor.map(network, tiles)
    for tile, outputs in zip(tiles, results, strict=True):
        assert_outputs_match(tile, outputs)


def test_tiles_that_queue_behind_busy_streams_share_batches(device):
    module = PoolingNetwork()
    module.is_enabled.clear()
    network = TileBatchNetwork(module, device, batch_size=4)
    tiles = create_tiles([(16, 16)] * 12)
    with ThreadPoolExecutor(len(tiles)) as executor:
        results = executor.map(network, tiles)
        threading.Timer(0.5, module.is_enabled.set).start()
    assert len(list(results)) == len(tiles)
    assert module.call_count < len(tiles)


def test_every_caller_gets_the_error_of_its_batch(device):
    network = TileBatchNetwork(PoolingNetwork(max_batch_size=0), device, batch_size=4)
    with ThreadPoolExecutor(6) as executor:
        futures = [executor.submit(network, tile) for tile in create_tiles([(16, 16)] * 6)]
    for future in futures:
        with pytest.raises(QulymphError, match="too little memory"):
            future.result()
