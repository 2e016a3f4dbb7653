import pytest
from factories import run_expecting_error

from qulymph import QulymphError
from qulymph.features.encoders.registry import ENCODERS, find_encoder_spec
from qulymph.features.encoders.weights import resolve_encoder_name


def test_encoder_names_are_case_insensitive_and_resolve_with_a_licence():
    assert resolve_encoder_name("UNI2-H")[0] == "MahmoodLab/UNI2-h"
    assert "NC-ND" in resolve_encoder_name("uni2-h")[1]
    assert resolve_encoder_name("ResNet50") == ("timm/resnet50.a1_in1k", "apache-2.0")
    assert resolve_encoder_name("xception")[0] == "timm/legacy_xception.tf_in1k"
    with pytest.raises(QulymphError, match="no pretrained network 'resnet5'"):
        resolve_encoder_name("resnet5")


@pytest.mark.parametrize("spec", ENCODERS.values(), ids=list(ENCODERS))
def test_registered_encoder_is_found_by_its_hub_id(spec):
    assert find_encoder_spec(spec.hub_id) is spec


@pytest.mark.parametrize(("name", "advice"), [("uni2-h", "hf auth login"), ("vgg19", "connection")])
def test_train_reports_a_failed_encoder_download(name, advice, model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    error = run_expecting_error("train", model.parent, "--out", tmp_path / "m", "--encoder", name)
    assert advice in error
