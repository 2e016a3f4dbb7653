import numpy as np
import pytest
import torch
from factories import FEATURE_WIDTHS, build_patch_row
from subtyping_factories import build_random_bag, build_two_class_cohort

from qulymph.features.bag import IMAGE_EMBEDDING, Bag
from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.progress import ignore_progress
from qulymph.runtime.devices import choose_device
from qulymph.runtime.precision import get_subtyping_device
from qulymph.subtyping.inference import predict_bag
from qulymph.subtyping.methods import METHODS
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.networks import build_member
from qulymph.training.mixture import fit_mixtures
from qulymph.training.trainer import Trainer


@pytest.mark.parametrize(
    ("informative_expert", "use_transmil"), [("graph", False), ("image", False), ("image", True)]
)
def test_trained_model_gives_the_highest_attention_to_the_discriminative_patch(
    informative_expert, use_transmil
):
    rng = np.random.default_rng(0)

    def build_bag(label):
        types = rng.integers(1, 4, (6, 100))
        embeddings = rng.normal(0, 0.3, (6, 8))
        if label and informative_expert == "graph":
            types[4, :60] = 0
        if label and informative_expert == "image":
            embeddings[4, :4] += 2
        patches = build_patch_row(rng, [100] * 6, types.ravel())
        return Bag(patches, embeddings={IMAGE_EMBEDDING: embeddings})

    def compute_mean_attention(label):
        bags = (build_bag(label) for _ in range(10))
        predictions = [predict_bag(config, ensemble, cohort.classes, bag) for bag in bags]
        return np.mean([prediction.attention for prediction in predictions], 0)

    config = ModelConfig("weg-moe", (), use_transmil=use_transmil, input_widths=FEATURE_WIDTHS)
    cohort = build_two_class_cohort([build_bag(index % 2) for index in range(40)])
    ((ensemble, beat_chance),) = fit_mixtures([config], cohort, Trainer("cpu", ignore_progress))
    negative_attention = compute_mean_attention(0)
    positive_attention = compute_mean_attention(1)
    assert beat_chance
    assert positive_attention[:, 1].argmax() == 4
    assert positive_attention[:, 1].sum() > 0 > negative_attention[:, 1].sum()


@pytest.mark.parametrize("use_transmil", [False, True])
def test_every_method_trains_in_bfloat16_and_agrees_with_float32(use_transmil, monkeypatch):
    """CPU autocast substitutes for that of a GPU."""
    rng = np.random.default_rng(0)
    bags = [build_random_bag(rng) for _ in range(4)]
    cohort = build_two_class_cohort(bags)
    configs = [
        ModelConfig(method, (), use_transmil=use_transmil, input_widths=FEATURE_WIDTHS)
        for method, spec in METHODS.items()
        if spec.is_mixture
    ]
    # This bag is large enough for Nyström attention.
    large_bag = build_random_bag(rng, 1).take([0] * 4200)
    image_config = ModelConfig("image", (), input_widths=FEATURE_WIDTHS)
    untrained = SubtypeEnsemble([build_member(image_config, 2)], 20.0)
    monkeypatch.setattr("qulymph.training.trainer._MIN_STEPS", 1)
    monkeypatch.setattr("qulymph.training.trainer._MIN_STEPS_PER_ROUND", 1)
    with monkeypatch.context() as patch:
        for module in "qulymph.training.trainer", "qulymph.subtyping.inference":
            patch.setattr(
                f"{module}.enable_mixed_precision",
                lambda device: torch.autocast("cpu", torch.bfloat16),
            )
        results = fit_mixtures(configs, cohort, Trainer("cpu", ignore_progress))
        calls = [
            (config, ensemble, cohort.classes, bags[0])
            for config, (ensemble, _) in zip(configs, results, strict=True)
        ]
        calls.append((image_config, untrained, cohort.classes, large_bag))
        actual = np.array([predict_bag(*arguments).probabilities for arguments in calls])
    expected = np.array([predict_bag(*arguments).probabilities for arguments in calls])
    assert np.abs(actual - expected).max() < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("use_transmil", [False, True])
@pytest.mark.parametrize("method", [name for name, spec in METHODS.items() if spec.is_mixture])
def test_method_trains_on_the_gpu_and_agrees_with_the_cpu(method, use_transmil, monkeypatch):
    monkeypatch.setattr("qulymph.training.trainer._MIN_STEPS", 2)
    monkeypatch.setattr("qulymph.training.trainer._MIN_STEPS_PER_ROUND", 2)
    rng = np.random.default_rng(0)
    bags = [build_random_bag(rng) for _ in range(4)]
    cohort = build_two_class_cohort(bags)
    config = ModelConfig(method, (), use_transmil=use_transmil, input_widths=FEATURE_WIDTHS)
    trainer = Trainer(get_subtyping_device(choose_device()), ignore_progress)
    ((ensemble, _),) = fit_mixtures([config], cohort, trainer)
    actual = predict_bag(config, ensemble, cohort.classes, bags[0]).probabilities
    expected = predict_bag(config, ensemble.cpu(), cohort.classes, bags[0]).probabilities
    assert actual == pytest.approx(expected, abs=0.03)
