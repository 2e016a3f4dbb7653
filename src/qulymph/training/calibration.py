"""Platt scaling: weights that turn held-out logits into calibrated probabilities."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from qulymph.data.splits import Cohort
from qulymph.training.permutation_test import run_permutation_test

_LOG_WEIGHT_BOUNDS = np.log(0.01), np.log(30)
_MIN_LOG_LIKELIHOOD_RATIO = 1.35
"""Half the one-sided 5% critical value of chi-squared with one degree of freedom."""


def fit_source_weights(
    logits: NDArray[np.float64], validation: Cohort
) -> tuple[NDArray[np.float64], float]:
    """Return a weight per source of (sources, slides, classes) `logits`, and the loss reduction.

    Platt's smoothed targets prevent extreme probabilities from a few well-separated cases. The
    weights are positive, and a penalty on their log differences shrinks them towards each other.
    """
    source_count = len(logits)
    class_count = len(validation.classes)
    labels = validation.labels[validation.slide_indices]
    case_counts = validation.class_case_counts[labels][:, None]
    targets = (np.eye(class_count)[labels] * case_counts + 1) / (case_counts + class_count)
    targets *= validation.sample_weights[:, None] * validation.class_case_counts.sum()
    source_rms = np.sqrt((logits**2).mean((1, 2))) + 1e-9
    scaled_logits = logits / source_rms[:, None, None] / source_count

    def compute_loss(log_weights: NDArray[np.float64]) -> float:
        scores = np.tensordot(np.exp(log_weights), scaled_logits, 1)
        cross_entropy = (-log_softmax(scores, axis=1) * targets).sum()
        return float(cross_entropy + ((log_weights - log_weights.mean()) ** 2).sum() / 2)

    bounds = [_LOG_WEIGHT_BOUNDS] * source_count
    optimum = minimize(compute_loss, np.zeros(source_count), bounds=bounds)
    weights = np.exp(optimum.x) / source_rms / source_count
    uniform_loss = targets.sum() * np.log(class_count)
    return weights, float(uniform_loss - optimum.fun)


def fit_calibration_weights(
    logits: NDArray[np.float64], validation: Cohort
) -> tuple[NDArray[np.float64], bool]:
    """Return the weights of `fit_source_weights`, and whether `logits` beat chance."""
    weights, log_likelihood_ratio = fit_source_weights(logits, validation)
    is_significant = log_likelihood_ratio > _MIN_LOG_LIKELIHOOD_RATIO
    return weights, is_significant and run_permutation_test(logits, validation)
