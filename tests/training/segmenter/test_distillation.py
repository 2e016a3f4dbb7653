"""The teacher's soft targets."""

import numpy as np
import pytest
import torch
from PIL import Image

from qulymph.errors import QulymphError
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.models.student import NetworkOutput
from qulymph.progress import ignore_progress
from qulymph.training.segmenter.dataset import TrainingData, generate_teacher_samples
from qulymph.training.segmenter.distillation import predict_soft_targets
from qulymph.training.segmenter.labelled_images import read_image_types
from qulymph.training.segmenter.samples import TYPES


def predict_gradients(rgb):
    """Imitate a teacher that is equivariant to flips and transposes."""
    grey = rgb.mean(1, keepdim=True) / 255
    dy, dx = torch.gradient(grey, dim=(2, 3))
    coarse = torch.nn.functional.avg_pool2d(rgb / 255, 4)
    return NetworkOutput(torch.cat([grey, grey, dx, dy], 1), coarse[:, [0, 1, 2, 2]], coarse)


def test_soft_targets_of_an_equivariant_teacher_are_equal_in_all_orientations():
    rgb = torch.randint(200, 255, (64, 96, 3), generator=torch.Generator().manual_seed(0))
    expected = predict_soft_targets(predict_gradients, rgb, view_count=1)
    actual = predict_soft_targets(predict_gradients, rgb, view_count=8)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_type_of_an_unlabelled_image_overrides_the_teacher(tmp_path):
    files = [tmp_path / "a.jpg", tmp_path / "b.jpg"]
    for file in files:
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(file)
    table_file = tmp_path / "types.csv"
    table_file.write_text("file,type\nb.jpg,spindle\n")
    data = TrainingData([], unlabelled_files=files, type_indices=read_image_types(table_file))
    teacher = torch.nn.Linear(1, 1)
    teacher.forward = predict_gradients
    probabilities = [
        sample.targets[..., TYPES][..., COARSE_TYPES.index("spindle")].mean()
        for sample in generate_teacher_samples(data, teacher, ignore_progress)
    ]
    assert probabilities == pytest.approx([0.25, 0.925], abs=0.02)

    table_file.write_text("file,type\nb.jpg,round\n")
    with pytest.raises(QulymphError, match="must be one of lymphoid"):
        read_image_types(table_file)
