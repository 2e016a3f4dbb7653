"""Instance segmentation metrics."""

import pytest
import shapely

from qulymph.training.segmenter.metrics import rasterise, score_images


def test_scores_match_a_manual_calculation():
    true_boxes = [shapely.box(0, 0, 10, 10), shapely.box(40, 40, 50, 50)]
    predicted_boxes = [
        shapely.box(2, 0, 10, 10),
        shapely.box(80, 0, 85, 4),
        shapely.box(80, 80, 85, 82),
    ]
    pair = rasterise(true_boxes, (100, 100)), rasterise(predicted_boxes, (100, 100))
    assert score_images([pair]) == pytest.approx({"PQ": 0.8 / 2.5, "AJI": 80 / 230, "F1": 2 / 5})
