import numpy as np
import pytest
import torch

import qulymph
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.features.encoders.encoder import Encoder
from qulymph.runtime.devices import choose_device, find_device_error
from qulymph.runtime.inference import wrap_torch_network
from qulymph.runtime.threads import map_in_threads
from qulymph.subtyping.methods import PAPER_METHODS


def test_segmenter_and_encoder_create_every_tensor_on_their_device():
    """Without a GPU, torch's meta device detects a tensor that was left on the CPU."""
    rgb = torch.zeros(2, 64, 64, 3, dtype=torch.uint8, device="meta")
    for network in UnetSegmenter().build_network(), Encoder.fetch().build():
        assert all(output.is_meta for output in network.to("meta")(rgb))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable CUDA device")
def test_choose_device_falls_back_to_the_cpu_if_the_gpu_runs_no_kernel(
    monkeypatch, caplog, request
):
    monkeypatch.setattr("qulymph.runtime.devices.find_gpu", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for function in choose_device, find_device_error:
        function.cache_clear()
        request.addfinalizer(function.cache_clear)
    assert choose_device("auto") == "cpu"
    assert "The GPU cannot be used" in caplog.text
    with pytest.raises(qulymph.QulymphError, match="no usable 'cuda' device"):
        choose_device("cuda")


@pytest.mark.gpu
def test_concurrent_tiles_on_the_gpu_agree_with_float32_on_the_cpu(pixels):
    segmenter = UnetSegmenter()
    reference = wrap_torch_network(segmenter.build_network(), "cpu")
    network = wrap_torch_network(segmenter.build_network(), choose_device(), has_fixed_size=False)
    tiles = [pixels[None, 300:812, 300 : 300 + width] for width in range(256, 640, 16)]
    for tile, outputs in zip(tiles, map_in_threads(network, tiles), strict=True):
        for actual, expected in zip(outputs, reference(tile), strict=True):
            assert actual.shape == expected.shape
            # The padding of a CUDA input changes the outputs at its right edge.
            interior = np.s_[..., : expected.shape[-1] // 2]
            assert np.abs(actual - expected)[interior].mean() < 0.02


@pytest.mark.gpu
def test_annotation_on_the_gpu_agrees_with_the_cpu(model, tmp_path):
    expected, actual = (
        qulymph.annotate(
            model.parent / "held-out.tif", model=model, out=tmp_path, device=device, redo=True
        )[0].summary
        for device in ("cpu", choose_device())
    )
    assert actual["cells"] == pytest.approx(expected["cells"], rel=0.02)
    assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=0.03)


@pytest.mark.gpu
def test_every_paper_method_reaches_70_percent_accuracy_on_the_gpu(model, tmp_path):
    result = qulymph.evaluate(model.parent, tmp_path / "e", methods="all", device=choose_device())
    for method in PAPER_METHODS:
        assert result.metrics["methods"][method]["accuracy"]["value"] >= 0.7
