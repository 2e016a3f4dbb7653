"""A user's own module as the fusion."""

import pickle

import numpy as np
import pytest
import torch
from factories import FEATURE_WIDTHS, build_patch_row
from subtyping_factories import build_two_class_cohort
from torch import nn

import qulymph
from qulymph.features.bag import IMAGE_EMBEDDING, Bag
from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.progress import ignore_progress
from qulymph.storage.migrations import encode_state_dict_keys, migrate_state_dict_keys
from qulymph.subtyping.inference import predict_bag
from qulymph.subtyping.methods import METHODS
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.networks import build_member
from qulymph.training.mixture import fit_mixtures
from qulymph.training.trainer import Trainer

CONFIG = ModelConfig("mine", (), use_transmil=False, input_widths=FEATURE_WIDTHS)


class LinearFusion(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.attend = nn.Linear(512, class_count)  # Also a stored name of a built-in submodule.

    def forward(self, graph, image):
        return self.attend(torch.cat([graph.features, image.features], 1))


class ImageFusion(nn.Module):
    def forward(self, graph, image):
        return image.patch_logits


class PoolingFusion(nn.Module):
    def forward(self, graph, image):
        return image.patch_logits.mean(0)


@pytest.fixture(autouse=True)
def unregister_fusion():
    yield
    METHODS.pop("mine", None)


def build_bag(seed):
    rng = np.random.default_rng(seed)
    embeddings = rng.normal(seed % 2, 0.3, (3, 8))
    return Bag(build_patch_row(rng, [10] * 3), embeddings={IMAGE_EMBEDDING: embeddings})


def test_registered_fusion_learns_and_a_changed_one_is_trained_anew(tmp_path, monkeypatch):
    monkeypatch.setattr("qulymph.training.trainer._MIN_STEPS", 20)
    cohort = build_two_class_cohort([build_bag(seed) for seed in range(16)])
    sequential_fusion = LinearFusion(2)
    sequential_fusion.attend = nn.Sequential(nn.Linear(512, 4), nn.Linear(4, 2))
    for fusion in LinearFusion, sequential_fusion, ImageFusion():
        qulymph.register_fusion("mine", fusion)
        trainer = Trainer("cpu", ignore_progress, checkpoint_directory=tmp_path)
        ((ensemble, _),) = fit_mixtures([CONFIG], cohort, trainer)
        for seed in 100, 101:
            prediction = predict_bag(CONFIG, ensemble, cohort.classes, build_bag(seed))
            assert prediction.scores.argmax() == seed % 2
            assert prediction.attention.sum(1) == pytest.approx(0, abs=1e-5)
        state_dict = ensemble.state_dict()
        assert list(migrate_state_dict_keys(encode_state_dict_keys(state_dict))) == list(state_dict)


def test_pickled_config_carries_its_fusion_to_a_worker():
    qulymph.register_fusion("mine", LinearFusion)
    content = pickle.dumps(CONFIG)
    del METHODS["mine"]
    config = pickle.loads(content)
    assert config == CONFIG
    assert isinstance(build_member(config, 2).fusion.custom_module, LinearFusion)


def test_output_of_the_wrong_shape_is_a_named_error():
    qulymph.register_fusion("mine", PoolingFusion())
    ensemble = SubtypeEnsemble([build_member(CONFIG, 2)])
    with pytest.raises(qulymph.QulymphError, match=r"returned \(2,\).*\(3, 2\)"):
        predict_bag(CONFIG, ensemble, ["a", "b"], build_bag(0))


@pytest.mark.parametrize(
    ("name", "fusion", "message"),
    [
        ("weg-moe", LinearFusion, "built-in"),
        ("all", LinearFusion, "built-in"),
        ("My fusion", LinearFusion, "lowercase"),
        ("mine", "concat", "torch.nn.Module"),
    ],
)
def test_invalid_registration_is_a_named_error(name, fusion, message):
    with pytest.raises(qulymph.QulymphError, match=message):
        qulymph.register_fusion(name, fusion)
