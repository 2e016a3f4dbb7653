import numpy as np
from factories import build_patch_row


def test_cellular_indices_exclude_patches_with_fewer_than_100_cells():
    patches = build_patch_row(np.random.default_rng(0), [99, 100, 3])
    assert patches.cellular_indices.tolist() == [1]
