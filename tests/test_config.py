"""The conversion and validation of training options."""

import pytest

import qulymph
from qulymph.config import TrainingConfig


def test_empty_options_give_default_config():
    assert TrainingConfig.from_options({}) == TrainingConfig()


def test_mpp_keyword_is_default_rather_than_override():
    assert TrainingConfig.from_options({"mpp": 0.25}).default_mpp == 0.25


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"bags": "tiles"}, "no bags 'tiles'"),
        ({"segmenter": "stardist"}, "no segmenter 'stardist'"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_invalid_option_is_rejected_on_construction(options, expected_message):
    with pytest.raises(qulymph.QulymphError, match=expected_message):
        TrainingConfig.from_options(options)


@pytest.mark.parametrize("function_name", ["train", "evaluate"])
def test_unknown_keyword_raises_type_error(function_name, tmp_path):
    with pytest.raises(TypeError, match="'sead'"):
        getattr(qulymph, function_name)(tmp_path, tmp_path / "out", sead=1)
