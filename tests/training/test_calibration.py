"""Seeded simulations of the significance test in calibration."""

import numpy as np
import pytest
from evaluation_factories import build_cohort

from qulymph.training.calibration import fit_calibration_weights


def measure_significance_rate(class_sizes, separation, trial_count, slides_per_case=3):
    """Return how often cross-validated nearest-centroid scores are found significant."""
    rng = np.random.default_rng(0)
    class_count = len(class_sizes)
    case_labels = np.arange(class_count).repeat(class_sizes)
    cohort = build_cohort(
        case_labels.repeat(slides_per_case), np.arange(len(case_labels)).repeat(slides_per_case)
    )
    folds = cohort.create_inner_folds(5, 0)
    significant_count = 0
    for _ in range(trial_count):
        noise = rng.normal(size=(len(case_labels), 20))
        features = (noise + separation * np.eye(20)[case_labels])[cohort.cases]
        scores = np.zeros((len(cohort.cases), class_count))
        for training, validation in folds:
            training_labels = cohort.labels[training.slide_indices]
            centroids = [
                features[training.slide_indices][training_labels == label].mean(0)
                for label in range(class_count)
            ]
            indices = validation.slide_indices
            scores[indices] = features[indices] @ np.transpose(centroids)
        centred_scores = scores - scores.mean(1, keepdims=True)
        _, is_significant = fit_calibration_weights(centred_scores[None], cohort)
        significant_count += is_significant
    return significant_count / trial_count


@pytest.mark.parametrize("class_sizes", [[6, 6], [40, 3], [3] * 6])
def test_calibration_is_significant_only_for_separable_classes(class_sizes):
    assert measure_significance_rate(class_sizes, separation=0, trial_count=60) <= 0.1
    assert measure_significance_rate(class_sizes, separation=6, trial_count=5) == 1
