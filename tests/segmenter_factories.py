"""Builders of training data for the segmenter's tests."""

import numpy as np
from factories import render_nuclei
from scipy import ndimage

from qulymph.training.segmenter.labelled_images import LabelledImage

NUCLEUS_POSITIONS_PX = np.mgrid[32:320:64, 32:320:64].reshape(2, -1).T


def build_labelled_image():
    """Return a 320 px image at 0.25 µm/px with a nucleus at each of NUCLEUS_POSITIONS_PX."""
    rgb = render_nuclei((320, 320), NUCLEUS_POSITIONS_PX, 0.25)
    labels, _ = ndimage.label(rgb[..., 0] < 144)
    return LabelledImage("synthetic", rgb, labels.astype(np.uint16), 0.25)
