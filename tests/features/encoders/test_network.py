import numpy as np
import pytest
import timm
import torch

from qulymph import QulymphError
from qulymph.features.encoders.loaders import Normalisation
from qulymph.features.encoders.network import EncoderNetwork, build_network
from qulymph.features.encoders.registry import ENCODERS
from qulymph.features.encoders.weights import resolve_encoder_name
from qulymph.runtime.inference import compile_openvino_network


@pytest.mark.parametrize(
    ("name", "expected_width", "expected_million_parameters"),
    [("uni2-h", 1536, 681), ("virchow2", 2560, 631), ("h-optimus-0", 1536, 1135)],
)
def test_pathology_encoder_has_its_published_size(
    name, expected_width, expected_million_parameters
):
    spec = ENCODERS[name]
    with torch.device("meta"):
        network = spec.loader.build_architecture()
        encoder = EncoderNetwork(network, Normalisation(spec.mean, spec.std), spec.pooling)
        assert encoder(torch.zeros(2, 224, 224, 3))[0].shape == (2, expected_width)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert parameter_count / 1e6 == pytest.approx(expected_million_parameters, abs=1)


def test_xception_loads_the_weights_file_and_rejects_an_empty_one(tmp_path):
    hub_id, _ = resolve_encoder_name("xception")
    weights_path = tmp_path / "xception.pth"
    reference = timm.create_model("legacy_xception")
    torch.save(reference.state_dict(), weights_path)
    encoder = build_network(hub_id, weights_path, textures=True)
    assert torch.equal(next(encoder.parameters()), reference.conv1.weight)
    network = compile_openvino_network(lambda: encoder, "xception", 160)
    assert network(np.zeros((1, 160, 160, 3), np.uint8))[0].shape == (1, 2 * (64 + 128 + 256))
    torch.save({}, weights_path)
    for textures in True, False:
        with pytest.raises(QulymphError, match="cannot be loaded"):
            build_network(hub_id, weights_path, textures)
