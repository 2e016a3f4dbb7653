"""Validity of traced contours."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from qulymph.cells.measurements import measure_shapes
from qulymph.cells.segmenters.contours import trace_contours


@given(
    seed=st.integers(0, 10_000), density=st.floats(0.05, 0.9), scale=st.sampled_from([0.45, 1, 4])
)
def test_random_masks_give_valid_polygons_inside_the_image(seed, density, scale):
    """The masks include one-pixel lines, holes and diagonally connected components."""
    rng = np.random.default_rng(seed)
    labels, count = ndimage.label(rng.random((24, 32)) < density, np.ones((3, 3)))
    logits = np.where(labels > 0, 1, -1) * rng.uniform(0, 5, labels.shape)
    centres, vertices, offsets = trace_contours(labels, count, logits.astype("f4"), 31.6, 24.0)
    for index, measurements in enumerate(measure_shapes(vertices, offsets)):
        points = centres[index] + vertices[offsets[index] : offsets[index + 1]]
        assert shapely.Polygon((points * scale).round(2)).is_valid
        assert points.min() > -1e-4
        assert (points < (31.601, 24.001)).all()
        polygon = shapely.Polygon(points)
        expected = polygon.area, polygon.length, polygon.area / polygon.convex_hull.area
        assert measurements[[0, 1, 3]] == pytest.approx(expected, rel=1e-3)
