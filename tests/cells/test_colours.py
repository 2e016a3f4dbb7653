"""The colours of cell types."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from skimage.color import rgb2lab

from qulymph.cells.colours import CLASS_COLOURS, choose_class_colour
from qulymph.cells.rule_based import RULE_BASED_TYPES
from qulymph.storage.corrections import DEFAULT_CLASSES

# Machado, Oliveira and Fernandes (2009), for linear RGB.
VISION_MATRICES = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
}
TISSUE_COLOURS = [(226, 170, 205), (62, 40, 112), (130, 90, 170), (200, 110, 170), (245, 240, 245)]


def convert_to_lab(colours, vision):
    linear = (np.array(colours) / 255) ** 2.2 @ np.transpose(VISION_MATRICES[vision])
    return rgb2lab(linear.clip(0, 1) ** (1 / 2.2))


@pytest.mark.parametrize("vision", VISION_MATRICES)
def test_colours_differ_from_each_other_and_from_tissue(vision):
    built_in_colours = dict([*RULE_BASED_TYPES, *DEFAULT_CLASSES]).values()
    colours = convert_to_lab([*built_in_colours, *CLASS_COLOURS], vision)
    assert pdist(colours).min() > 15
    assert cdist(colours, convert_to_lab(TISSUE_COLOURS, vision)).min() > 15


def test_names_with_the_same_hash_get_different_colours():
    used_colours = []
    for name in "abc", "acb", "bac", "bca", "cab", "cba":
        used_colours.append(choose_class_colour(name, used_colours))
    assert len(set(used_colours)) == 6


def test_colours_are_reused_when_all_are_taken():
    assert choose_class_colour("abc", CLASS_COLOURS) == choose_class_colour("abc", [])
