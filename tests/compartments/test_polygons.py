import numpy as np
import pytest
import shapely
from skimage.measure import label

from qulymph.compartments.polygons import trace_polygons


@pytest.mark.parametrize("seed", range(12))
def test_polygons_of_a_random_raster_are_valid_and_partition_it(seed):
    rng = np.random.default_rng(seed)
    block_size = 1 + seed % 3
    ids = np.kron(rng.integers(0, 4, (9, 11)), np.ones((block_size, block_size))).astype(np.int32)
    polygons, polygon_ids = trace_polygons(ids)
    assert shapely.is_valid(polygons).all()
    assert len(polygons) == label(ids, connectivity=1).max()
    assert shapely.union_all(polygons).area == pytest.approx(shapely.area(polygons).sum())
    rows, columns = np.indices(ids.shape) + 0.5
    is_inside = shapely.contains_xy(polygons[:, None, None], columns, rows)
    assert np.array_equal((is_inside * polygon_ids[:, None, None]).sum(0), ids)


def test_disc_is_traced_without_steps_or_shrinkage():
    is_inside = np.hypot(*(np.indices((20, 20)) - 9.5)) < 6
    (polygon,), _ = trace_polygons(is_inside.astype(np.int32))
    assert polygon.area == pytest.approx(is_inside.sum(), rel=0.03)
    assert 4 * np.pi * polygon.area / polygon.length**2 > 0.97
