import numpy as np
from factories import FEATURE_WIDTHS
from subtyping_factories import build_two_class_cohort

from qulymph.evaluation.baselines import predict_by_linear_probe
from qulymph.features.bag import IMAGE_EMBEDDING, Bag
from qulymph.features.patches import create_empty_patches
from qulymph.progress import ignore_progress
from qulymph.subtyping.inference import predict_bag
from qulymph.subtyping.model_config import ModelConfig
from qulymph.training.mixture import fit_mixtures
from qulymph.training.trainer import Trainer


def build_split():
    """Return cohorts whose label is a small difference of two correlated, offset features."""
    rng = np.random.default_rng(0)
    bags = []
    for index in range(60):
        embeddings = rng.normal(50, 0.02, (4, 8)) + rng.normal()
        embeddings[:, 0] += 0.2 * (index % 2)
        patches = create_empty_patches(np.zeros((4, 2), int))
        bags.append(Bag(patches, embeddings={IMAGE_EMBEDDING: embeddings}))
    cohort = build_two_class_cohort(bags)
    return cohort.select_slides(np.arange(30)), cohort.select_slides(np.arange(30, 60))


def test_probe_finds_a_linear_signal_without_the_test_labels():
    training, test = build_split()
    expected = test.labels[30:].copy()
    test.labels[30:] = 0
    probabilities = predict_by_linear_probe(training, test, IMAGE_EMBEDDING, 0)
    assert probabilities.argmax(1).tolist() == expected.tolist()
    assert 0.7 < np.median(probabilities.max(1)) < 0.99


def test_default_image_method_matches_the_probe_on_a_linear_signal():
    training, test = build_split()
    config = ModelConfig("image", (), False, use_transmil=False, input_widths=FEATURE_WIDTHS)
    ((ensemble, beat_chance),) = fit_mixtures([config], training, Trainer("cpu", ignore_progress))
    predicted = [
        predict_bag(config, ensemble, test.classes, test.load_bag(index)).scores.argmax()
        for index in test.slide_indices
    ]
    assert beat_chance
    assert predicted == test.labels[test.slide_indices].tolist()
