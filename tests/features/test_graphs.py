import numpy as np
import torch
from factories import build_patch_row
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from qulymph.features.graphs import RADIUS_UM, build_radius_graph, count_edges_by_type
from qulymph.features.tensors import build_radius_graph_on_device
from qulymph.runtime.devices import choose_device


@given(seed=st.integers(0, 1000), sizes=st.lists(st.sampled_from([0, 1, 4, 99, 900]), max_size=3))
@example(seed=0, sizes=[300, 4, 1, 0])
def test_radius_graph_joins_exactly_the_cells_within_the_radius_in_one_patch(seed, sizes):
    patches = build_patch_row(np.random.default_rng(seed), np.array(sizes, int))
    patch_indices = np.repeat(np.arange(len(patches)), patches.type_counts.sum(1))
    distances = cdist(patches.positions_um, patches.positions_um)
    is_same_patch = patch_indices[:, None] == patch_indices
    expected = (distances <= RADIUS_UM) & is_same_patch & (distances > 0)
    offsets, neighbours = build_radius_graph(patches)
    assert np.array_equal(np.diff(offsets), expected.sum(1))
    assert np.array_equal(neighbours, expected.nonzero()[1])
    one_hot_types = np.eye(4, dtype=int)[patches.types]
    assert np.array_equal(count_edges_by_type(patches), one_hot_types.T @ expected @ one_hot_types)


def test_radius_graph_from_torch_equals_that_from_numba():
    patches = build_patch_row(np.random.default_rng(0), [40, 300, 1, 90] * 40)
    actual = build_radius_graph_on_device(patches, torch.device(choose_device()))
    for tensor, expected in zip(actual, build_radius_graph(patches), strict=True):
        np.testing.assert_array_equal(tensor.cpu(), expected)
