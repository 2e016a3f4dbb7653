"""Builders of small bags, cohorts and slides for the tests of subtype models."""

import numpy as np
from factories import build_patch_row

from qulymph.data.splits import Cohort
from qulymph.data.synthetic.layout import generate_node_layout
from qulymph.data.synthetic.rendering import render_node
from qulymph.features.bag import IMAGE_EMBEDDING, Bag, TissueGraph


def build_random_bag(rng, patch_count=3, cells_per_patch=40):
    """Return a bag with the input widths of `factories.FEATURE_WIDTHS`."""
    embeddings = rng.random((patch_count, 8))
    region_features = rng.random((patch_count, 16, 3))
    region_map = rng.integers(0, 5, (patch_count, 32, 32))
    return Bag(
        build_patch_row(rng, [cells_per_patch] * patch_count),
        embeddings={IMAGE_EMBEDDING: embeddings},
        tissue_graph=TissueGraph(region_features, region_map),
    )


def build_two_class_cohort(bags):
    """Return a cohort with one case per bag, and labels that alternate between 0 and 1."""
    indices = np.arange(len(bags))
    return Cohort(["a", "b"], bags.__getitem__, indices % 2, indices, indices)


def render_synthetic_slide(diagnosis, seed=5):
    """Return the RGB pixels of a synthetic lymph node that is 798 µm wide."""
    rng = np.random.default_rng(seed)
    return render_node(generate_node_layout(diagnosis, 798, rng), rng)
