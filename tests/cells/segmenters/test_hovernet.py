"""HoVer-Net: window alignment, watershed and checkpoint validation."""

import numpy as np
import pytest
import torch
from factories import compute_centroids, read_features, render_nuclei, run_expecting_error
from PIL import Image

import qulymph
from qulymph.cells.segmenters.hovernet import split_by_gradients
from qulymph.cells.segmenters.registry import create_segmenter, load_segmenter


def build_narrow_state_dict():
    """Return the published layers with four channels each, set to detect dark pixels."""
    weights = {}

    def add_conv(name, output_channels=4, input_channels=4, kernel_size=1):
        shape = output_channels, input_channels, kernel_size, kernel_size
        weights[f"{name}.weight"] = torch.zeros(shape)

    def add_norm(name, channels=4):
        for part, value in (("running_mean", 0), ("running_var", 1), ("weight", 1), ("bias", 0)):
            weights[f"{name}.{part}"] = torch.full([channels], float(value))

    add_conv("conv0./", input_channels=3, kernel_size=7)
    add_norm("conv0.bn")
    add_conv("conv_bot")
    for level, unit_count in enumerate((3, 4, 6, 3)):
        add_conv(f"d{level}.shortcut")
        add_norm(f"d{level}.blk_bna.bn")
        for unit in (f"d{level}.units.{index}" for index in range(unit_count)):
            for index, kernel_size in enumerate((1, 3, 1), 1):
                add_conv(f"{unit}.conv{index}", kernel_size=kernel_size)
                add_norm(f"{unit}.conv{index}/bn")
            add_norm(f"{unit}.preact/bn")
    for branch in ("decoder.np", "decoder.hv"):
        for block, unit_count in ((f"{branch}.u3", 8), (f"{branch}.u2", 4)):
            add_conv(f"{block}.conva", kernel_size=5)
            add_conv(f"{block}.convf", input_channels=4 + 4 * unit_count)
            add_norm(f"{block}.dense.blk_bna.bn", 4 + 4 * unit_count)
            for index in range(unit_count):
                unit = f"{block}.dense.units.{index}"
                add_norm(f"{unit}.preact_bna/bn", 4 + 4 * index)
                add_conv(f"{unit}.conv1", input_channels=4 + 4 * index)
                add_norm(f"{unit}.conv1/bn")
                add_conv(f"{unit}.conv2", input_channels=1, kernel_size=5)
        add_conv(f"{branch}.u1.conva", kernel_size=5)
        add_norm(f"{branch}.u0.bn")
        add_conv(f"{branch}.u0.conv", output_channels=2)
        weights[f"{branch}.u0.conv.bias"] = torch.zeros(2)
    # Pass the red channel through to the background logit.
    for name in ("conv0./", "d0.shortcut", "decoder.np.u1.conva", "decoder.np.u0.conv"):
        kernel = weights[f"{name}.weight"]
        kernel[0, 0, kernel.shape[2] // 2, kernel.shape[3] // 2] = 1
    weights["decoder.np.u0.conv.bias"][1] = 144 / 255
    return weights


@pytest.mark.parametrize("is_nested", [True, False])
def test_annotate_with_hovernet_detects_nuclei_at_their_positions(tmp_path, is_nested):
    positions_px = np.array([(41.5, 50), (80, 160), (230, 79)])
    Image.fromarray(render_nuclei((270, 210), positions_px, 0.25)).save(tmp_path / "a.png")
    state_dict = build_narrow_state_dict()
    torch.save({"desc": state_dict} if is_nested else state_dict, tmp_path / "h.tar")
    (result,) = qulymph.annotate(
        tmp_path / "a.png", mpp=0.25, out=tmp_path, segmenter="hovernet", weights=tmp_path / "h.tar"
    )
    centroids = compute_centroids(read_features(result.folder, "cells*"))
    assert centroids[centroids[:, 0].argsort()] == pytest.approx(positions_px, abs=0.5)
    assert result.summary["made_by"]["settings"]["segmenter"].startswith("hovernet")


def test_saved_files_load_as_a_segmenter_with_the_same_weights(tmp_path):
    torch.save({"desc": build_narrow_state_dict()}, tmp_path / "h.tar")
    files = create_segmenter("hovernet", tmp_path / "h.tar", "cpu").save()
    for name, content in files.items():
        (tmp_path / f"graph-{name}").write_bytes(content)
    assert load_segmenter("hovernet", tmp_path, "cpu", "graph-").save() == files


def test_watershed_separates_touching_nuclei():
    y, x = np.mgrid[:80, :110]
    dx = x - np.where(x < 55, 42, 68)
    dy = y - 40
    is_foreground = np.hypot(dx, dy) < 15
    maps = np.stack([is_foreground - 0.5, is_foreground * dx / 15, is_foreground * dy / 15])
    labels = split_by_gradients(maps.astype("f4"))
    assert labels.max() == 2
    assert labels[40, 45] != labels[40, 65]
    assert labels[is_foreground].all()


def test_checkpoint_with_pickled_code_is_rejected_without_executing_it(slide, tmp_path):
    sentinel_file = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return sentinel_file.touch, ()

    checkpoint = tmp_path / "h.tar"
    torch.save({"desc": Payload()}, checkpoint)
    command = "annotate", slide, "--out", tmp_path
    error = run_expecting_error(*command, "--segmenter", "hovernet", "--weights", checkpoint)
    assert "not a HoVer-Net" in error
    assert "no weights of qulymph's" in run_expecting_error(*command, "--weights", checkpoint)
    assert "--weights" in run_expecting_error(*command, "--segmenter", "hovernet")
    assert not sentinel_file.exists()
