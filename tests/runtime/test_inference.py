import uuid

import numpy as np
import pytest
import torch

from qulymph import QulymphError
from qulymph.runtime.inference import load_network, wrap_torch_network


def test_batch_is_split_until_it_fits_in_gpu_memory():
    class MemoryLimitedModule(torch.nn.Module):
        max_batch_size = 2

        def forward(self, rgb):
            if len(rgb) > self.max_batch_size:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return (rgb.float().mean((1, 2)),)

    rgb = np.random.default_rng(0).integers(0, 255, (7, 4, 4, 3), np.uint8)
    module = MemoryLimitedModule()
    assert wrap_torch_network(module, "cpu")(rgb)[0] == pytest.approx(rgb.mean((1, 2)))
    module.max_batch_size = 0
    with pytest.raises(QulymphError, match="--device cpu"):
        wrap_torch_network(module, "cpu")(rgb)


def test_converted_network_with_relu6_and_pixel_shuffle_equals_torch():
    class Relu6Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Conv2d(3, 8, 3),
                torch.nn.ReLU6(),
                torch.nn.Conv2d(8, 8, 3),
                torch.nn.PixelShuffle(2),
            )

        def forward(self, rgb):
            return (self.layers(rgb.permute(0, 3, 1, 2).float() / 255),)

    rgb = np.random.default_rng(0).integers(0, 255, (2, 16, 16, 3), np.uint8)
    module = Relu6Encoder()
    network = load_network(lambda: module, uuid.uuid4().hex, "cpu", 16)
    expected = wrap_torch_network(module, "cpu")(rgb)[0]
    np.testing.assert_allclose(network(rgb)[0], expected, atol=1e-5)
