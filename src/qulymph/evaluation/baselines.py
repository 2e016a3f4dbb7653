"""Simple classifiers with which every subtype model is compared."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.special import softmax

from qulymph.data.splits import Cohort
from qulymph.features.bag import EmbeddingSpec

COLOUR_BASELINE = "colour only"
MAJORITY_BASELINE = "largest class"
LINEAR_PROBE_BASELINE = "linear probe"
TRIVIAL_BASELINE_NAMES = COLOUR_BASELINE, MAJORITY_BASELINE
"""These see no morphology, so a method that does not beat them has proved nothing."""
BASELINE_NAMES = LINEAR_PROBE_BASELINE, *TRIVIAL_BASELINE_NAMES


def _compute_slide_colours(cohort: Cohort) -> NDArray[np.float64]:
    """Return (N, 6): each slide's RGB mean and standard deviation, averaged over its patches."""
    colours = []
    for slide_index in cohort.slide_indices:
        statistics = cohort.load_bag(slide_index).statistics
        assert statistics is not None
        colours.append(statistics.colour_features.mean(0))
    return np.array(colours, float)


def predict_by_colour(training: Cohort, test: Cohort) -> NDArray[np.float64]:
    """Return (N, C) probabilities for `test` from the nearest colour in each training class."""
    training_colours = _compute_slide_colours(training)
    std = training_colours.std(0) + 1e-6
    test_points = _compute_slide_colours(test) / std
    labels = training.labels[training.slide_indices]
    distances = [
        KDTree(training_colours[labels == label] / std).query(test_points)[0]
        for label in range(len(training.classes))
    ]
    return np.asarray(softmax(-np.column_stack(distances), axis=-1))


def predict_by_linear_probe(
    training: Cohort, test: Cohort, embedding_spec: EmbeddingSpec, seed: int
) -> NDArray[np.float64]:
    """Return (N, C) probabilities for `test` from a linear classifier of mean embeddings."""
    from qulymph.training.linear_probe import LinearProbe  # Imports torch.

    slides = training.select_slides(np.r_[training.slide_indices, test.slide_indices])
    probe = LinearProbe.from_cohort(slides, [embedding_spec])
    coefficients = probe.fit_calibrated_coefficients(training, seed)
    return np.asarray(softmax(probe.predict_logits(coefficients, test.slide_indices), axis=-1))


def predict_class_frequencies(training: Cohort, test: Cohort) -> NDArray[np.float64]:
    """Return (N, C) probabilities for `test`, each row the class frequencies of `training`."""
    counts = np.bincount(training.labels[training.slide_indices], minlength=len(training.classes))
    return np.tile(counts / counts.sum(), (len(test.slide_indices), 1))
