"""The whole-slide graph, compared with a search over all cells at once."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from qulymph.interop.neighbours import iterate_neighbour_tables


@given(st.integers(0, 1000), st.integers(1, 300), st.sampled_from([40, 133, 300]))
def test_edges_do_not_depend_on_the_tiling(seed, cell_count, tile_size_um):
    centres_um = np.random.default_rng(seed).uniform(60, 210, (cell_count, 2)).round()
    tile_keys = (centres_um // tile_size_um) @ [1, 100]
    tiles = [centres_um[tile_keys == key] for key in np.unique(tile_keys)]
    centres_um = np.concatenate(tiles)

    edges = pa.concat_tables(iterate_neighbour_tables(tiles))

    distances_um = cdist(centres_um, centres_um)
    cells, neighbours = np.nonzero((distances_um <= 15.6) & ~np.eye(cell_count, dtype=bool))
    patches = centres_um // 133
    np.testing.assert_array_equal(edges["cell"], cells)
    np.testing.assert_array_equal(edges["neighbour"], neighbours)
    np.testing.assert_allclose(edges["distance_um"], distances_um[cells, neighbours], rtol=1e-6)
    np.testing.assert_array_equal(
        edges["same_patch"], (patches[cells] == patches[neighbours]).all(1)
    )
