"""Builders for the tests of evaluation, calibration and duplicate detection."""

import numpy as np

from qulymph.data.splits import Cohort
from qulymph.data.synthetic.layout import generate_node_layout
from qulymph.data.synthetic.rendering import render_node


def render_lesion(diagnosis, seed):
    """Return a 266 µm square at 0.5 µm per pixel from the centre of a synthetic lesion."""
    rng = np.random.default_rng(seed)
    node = generate_node_layout(diagnosis, 532, rng)
    x, y = (2 * np.array(node.lesion_um[:2]) - 266).astype(int).clip(0, 532)
    return render_node(node, rng)[y : y + 532, x : x + 532]


def build_cohort(labels, cases=None):
    """Return a cohort with no bags; by default each slide is a separate case."""
    indices = np.arange(len(labels))
    classes = [str(label) for label in np.unique(labels)]
    return Cohort(classes, None, labels, indices if cases is None else cases, indices)
