"""Resuming the training of a subtype model."""

import numpy as np
import pytest
import torch
from factories import FEATURE_WIDTHS, build_patch_row

from qulymph.data.splits import Cohort
from qulymph.features.bag import IMAGE_EMBEDDING, Bag
from qulymph.progress import ignore_progress
from qulymph.subtyping.model_config import ModelConfig
from qulymph.training.mixture import fit_mixtures
from qulymph.training.trainer import Trainer


def test_interrupted_training_resumes_and_gives_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("qulymph.training.trainer._CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("qulymph.training.trainer._MIN_STEPS", 40)
    rng = np.random.default_rng(0)
    slide_indices = np.arange(12)
    labels = slide_indices % 2
    bags = [
        Bag(
            build_patch_row(rng, [3, 3]), embeddings={IMAGE_EMBEDDING: rng.normal(label, 1, (2, 8))}
        )
        for label in labels
    ]
    cohort = Cohort(["a", "b"], bags.__getitem__, labels, slide_indices, slide_indices)

    def train_weights(progress, checkpoint_directory):
        config = ModelConfig("image", (), use_transmil=False, input_widths=FEATURE_WIDTHS)
        trainer = Trainer("cpu", progress, 0, checkpoint_directory)
        ((ensemble, _),) = fit_mixtures([config], cohort, trainer)
        return ensemble.state_dict()

    def interrupt_training(stage, done, total):
        if done == 25:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_weights(interrupt_training, tmp_path)
    reported_steps = []
    resumed_weights = train_weights(
        lambda stage, done, total: reported_steps.append(done), tmp_path
    )
    assert reported_steps[:2] == [0, 20]  # The first report counts the members.
    torch.testing.assert_close(resumed_weights, train_weights(ignore_progress, None))
