from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import qulymph
from qulymph.features.encoders.module import ModuleEncoder
from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.storage.models import (
    CustomCompartments,
    open_model,
    save_model,
    save_with_cell_models,
)
from qulymph.subtyping.model_config import build_model_configs
from qulymph.subtyping.networks import build_member


class ScaledEncoder(nn.Module):
    """A module whose `scale` is in neither its state dict nor its repr."""

    def __init__(self, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(3, 6, 8, 8), nn.BatchNorm2d(6), nn.ReLU())
        self.scale = scale

    def forward(self, images):
        return self.scale * self.layers(images).mean((2, 3))


def test_saved_model_embeds_like_the_module_without_it(model, pixels, tmp_path):
    module = ScaledEncoder()
    (config,) = build_model_configs(["image"], module, (), False, "paper")
    assert module.training
    images = np.stack([pixels[offset : offset + 224, 400:624] for offset in (0, 300, 600)])
    normalised = (images / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    with torch.no_grad():
        expected = module.eval()(torch.tensor(normalised).float().permute(0, 3, 1, 2))
    assert np.allclose(config.encoders[0].embed_images(images, "cpu"), expected, atol=2e-3)

    pipeline = qulymph.Pipeline.load(model)
    classifier = pipeline.model.load_subtype_classifier("cpu")
    config = replace(config, input_widths={"image": 6})
    ensemble = SubtypeEnsemble([build_member(config, len(classifier.classes))])
    record = pipeline.model.metadata.training
    saved = save_model(
        tmp_path / "saved",
        pipeline.cell_models,
        record,
        is_synthetic=True,
        subtype_classifier=replace(classifier, config=config, ensemble=ensemble),
    )
    retrained = save_with_cell_models(
        tmp_path / "retrained", saved, pipeline.cell_models, CustomCompartments(), record
    )
    assert "nn.Module/ScaledEncoder" in str(retrained)
    (encoder,) = retrained.config.encoders
    assert np.allclose(encoder.embed_images(images, "cpu"), expected, atol=2e-3)
    (saved.folder / "encoder.bin").write_bytes(b"")
    with pytest.raises(qulymph.QulymphError, match="has changed since it was trained"):
        open_model(saved.folder)


def test_changed_forward_changes_the_cache_key():
    keys = [ModuleEncoder.from_module(ScaledEncoder(scale)).key for scale in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Conv2d(3, 4, 8, 8), r"returned the shape \(2, 4, 28, 28\)"),
        (nn.Linear(5, 5), "The Linear cannot be the encoder"),
        (ScaledEncoder(np.nan), "not finite"),
    ],
)
def test_unsuitable_module_is_named(module, message):
    with pytest.raises(qulymph.QulymphError, match=message):
        ModuleEncoder.from_module(module)
