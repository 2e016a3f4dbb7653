"""Reading of labelled data sets."""

import pytest

import qulymph
from qulymph.training.segmenter.labelled_images import read_labelled_images


def test_non_commercial_images_are_excluded_from_training(data):
    with pytest.raises(qulymph.QulymphError, match="no usable image"):
        read_labelled_images(data / "nuclei", {"validation"}, for_training=True)
