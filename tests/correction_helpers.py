"""Builders and readers for tests that correct cells of synthetic slides."""

import numpy as np
from factories import compute_centroids, read_features, render_nuclei

from qulymph.data.synthetic.rendering import SYNTHETIC_MPP, save_slide

SMALL, CLEAVED, LARGE, SPINDLE = range(4)
SEAM_NUCLEI_PX = [(1064, 40), (1061, 100), (1067, 160)]
"""Nuclei on and beside the tile boundary at x = 1064."""


def read_classified_cells(result):
    """Return the (N, 2) centroids in pixels and the (N,) class names of a result's cells."""
    cells = read_features(result.folder, "cells*")
    class_names = [cell["properties"]["classification"]["name"] for cell in cells]
    return compute_centroids(cells), np.array(class_names)


def sample_positions_px(node, cell_type, count):
    """Return the (count, 2) positions of random nuclei of `cell_type` in a `NodeLayout`."""
    centres_um = node.centres_um[node.cell_types == cell_type]
    return np.random.default_rng(0).permutation(centres_um)[:count] / SYNTHETIC_MPP


def write_seam_slide(path):
    """Write a slide with `SEAM_NUCLEI_PX` and one nucleus at (500, 100), and return `path`."""
    save_slide(path, render_nuclei((1300, 200), [*SEAM_NUCLEI_PX, (500, 100)]))
    return path
