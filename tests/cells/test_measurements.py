"""Shape measurements."""

import numpy as np
import pytest

from qulymph.cells.measurements import measure_shapes
from qulymph.cells.table import MEASUREMENTS


def test_elongation_of_a_rotated_ellipse_is_its_axis_ratio():
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    points = (6 * np.cos(angles) + 2j * np.sin(angles)) * np.exp(0.7j) + 3
    vertices = np.stack([points.real, points.imag], 1).astype("f4")
    (measurements,) = measure_shapes(vertices, np.array([0, 64]))
    assert measurements[MEASUREMENTS.index("Elongation")] == pytest.approx(3, rel=1e-3)
