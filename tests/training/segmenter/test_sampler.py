"""Geometric augmentation of the target maps."""

import numpy as np
import pytest
import torch
from segmenter_factories import build_labelled_image

from qulymph.training.segmenter.sampler import CropSampler
from qulymph.training.segmenter.samples import (
    DEPTH,
    FOREGROUND,
    LOSS_WEIGHT,
    OFFSET_X,
    OFFSET_Y,
    build_sample,
)


@pytest.mark.parametrize("stride", [1, 2])
def test_offsets_of_rotated_crops_point_at_the_centres_of_nuclei(stride, tmp_path):
    torch.manual_seed(0)
    sampler = CropSampler([build_sample(build_labelled_image())], {}, 1, tmp_path, "cpu")
    crop_px = 192 // stride
    for targets in sampler.sample_batch(6, crop_px, stride).targets.numpy():
        y, x = np.nonzero((targets[FOREGROUND] == 1) & (targets[LOSS_WEIGHT] == 1))
        centres = np.round([y + targets[OFFSET_Y, y, x], x + targets[OFFSET_X, y, x]]).astype(int)
        rows, columns = centres[:, ((centres >= 0) & (centres < crop_px)).all(0)]
        assert len(rows) > 100
        assert targets[DEPTH, rows, columns].min() > 0.8
