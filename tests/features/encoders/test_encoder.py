import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download

from qulymph import QulymphError
from qulymph.features.encoders.encoder import Encoder
from qulymph.subtyping.model_config import build_model_configs, plan_extraction


def test_transformers_encoder_returns_the_class_token_of_the_reference_model(pixels):
    from transformers import AutoImageProcessor, AutoModel

    name = "facebook/dinov2-small"
    rgb = pixels[None, 400:624, 400:624]
    inputs = AutoImageProcessor.from_pretrained(name)(
        rgb[0], do_resize=False, do_center_crop=False, return_tensors="pt"
    )
    expected = AutoModel.from_pretrained(name)(**inputs).pooler_output.detach().numpy()
    assert np.corrcoef(Encoder.fetch(name).embed_images(rgb, "cpu"), expected)[0, 1] > 0.995


def test_encoder_from_a_local_directory_works_and_stores_no_path(pixels, tmp_path):
    directory = tmp_path / "local net"
    directory.mkdir()
    for name in "config.json", "model.safetensors":
        shutil.copy(hf_hub_download("timm/resnet18.a1_in1k", name), directory / name)
    encoder = Encoder.fetch(str(directory))
    rgb = torch.tensor(pixels[None, 400:464, 400:464])
    assert str(tmp_path) not in json.dumps(vars(encoder))
    assert torch.equal(encoder.build()(rgb)[0], Encoder.fetch().build()(rgb)[0])
    shutil.rmtree(directory)
    with pytest.raises(QulymphError, match="directory named local net"):
        encoder.build()


@pytest.mark.parametrize(
    ("encoder", "preset", "expected"),
    [(None, None, (True, 160)), ("resnet18", None, (False, 224)), (None, "paper", (False, 224))],
)
def test_only_the_default_image_encoder_gives_texture_statistics(encoder, preset, expected):
    configs = build_model_configs(["image"], encoder, (), False, preset)
    (extractor,) = plan_extraction(configs).embeddings.values()
    assert (extractor.encoder.textures, extractor.size_px) == expected
