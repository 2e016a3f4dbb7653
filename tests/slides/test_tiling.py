"""The tiles that cover the patch grid."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qulymph.slides.tiling import PATCH_PX, PATCH_UM, plan_tiles


@given(seed=st.integers(0, 1000), width=st.floats(1, 2000), height=st.floats(1, 2000))
def test_plan_tiles_covers_each_tissue_point_once(seed, width, height):
    rng = np.random.default_rng(seed)
    has_tissue = rng.random(np.ceil(np.array([height, width]) / PATCH_UM).astype(int)) < 0.4
    tiles = plan_tiles(has_tissue, np.zeros(2, int), (0, 0, width, height))
    boundary_points = rng.integers(0, 16, (100, 2)) * PATCH_PX * 0.5
    points = np.vstack([rng.random((300, 2)) * (width, height), boundary_points])
    points = points[(points < (width, height)).all(1)]
    tile_counts = sum(
        (tile.contains_points(points).astype(int) for tile in tiles), np.zeros(len(points))
    )
    in_tissue = has_tissue[tuple((points // PATCH_UM).astype(int).T[::-1])]
    assert (tile_counts[in_tissue] == 1).all() and (tile_counts <= 1).all()
