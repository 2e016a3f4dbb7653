import numpy as np
import pytest
from feature_files import build_grid_coords

from qulymph import SlidePrediction
from qulymph.slides.tiling import PATCH_UM
from qulymph.subtyping.resampling import resample_prediction


def resample_boxes(origins_um, size_um, attention):
    """Resample a prediction whose gate weights are the first column of `attention`."""
    prediction = SlidePrediction(["a", "b"], origins_um, attention, attention[:, 0], {})
    return resample_prediction(prediction, np.hstack([origins_um, origins_um + size_um]))


def test_aligned_boxes_are_unchanged():
    coordinates = np.array([[2, 0], [3, 0], [1, 5]])
    attention = np.random.default_rng(0).random((3, 2))
    resampled = resample_boxes(coordinates * PATCH_UM, PATCH_UM, attention)
    assert (resampled.coordinates == coordinates).all()
    assert np.allclose(resampled.attention, attention)
    assert np.allclose(resampled.gate_weights, attention[:, 0])


@pytest.mark.parametrize("size_um", [30, 112, 128, 256, 512])
def test_scores_are_preserved_and_attention_stays_in_its_box(size_um):
    origins_um = build_grid_coords(6, size_um, 41.0)
    attention = np.column_stack([np.random.default_rng(0).random(36), np.arange(36) == 15])
    resampled = resample_boxes(origins_um, size_um, attention)
    assert np.allclose(resampled.scores, attention.sum(0))
    assert ((resampled.gate_weights >= 0) & (resampled.gate_weights <= 1)).all()
    squares_um = resampled.coordinates[resampled.attention[:, 1] > 0] * PATCH_UM
    assert (
        (squares_um + PATCH_UM > origins_um[15]) & (squares_um < origins_um[15] + size_um)
    ).all()
