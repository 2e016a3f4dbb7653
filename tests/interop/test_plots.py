"""Plots show their data at its position in slide µm."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import qulymph
from qulymph.reporting.images import View

PREDICTION = qulymph.SlidePrediction(
    ["a", "$b_$"], np.array([[1, 2], [3, 2]]), np.array([[-1.0, 1.0], [0.25, -0.25]]), None, {}
)


@pytest.fixture
def axes():
    return Figure().subplots()


def sample_image(image, positions_um):
    """Return the values of a matplotlib image at (N, 2) positions in data coordinates."""
    left, right, bottom, top = image.get_extent()
    values = image.get_array()
    fractions = (np.asarray(positions_um) - (left, top)) / (right - left, bottom - top)
    columns, rows = (fractions * values.shape[1::-1]).astype(int).T
    return values[rows, columns]


def test_outlines_have_the_colour_of_their_type(analysis, axes):
    qulymph.plot_cells(analysis, bounds_um=(200, 250, 350, 350), axes=axes)
    cells = analysis.load_cells()
    vertices_um = cells.get_slide_vertices_um()[cells.offsets[:-1]]
    is_visible = ((vertices_um > (201, 251)) & (vertices_um < (349, 349))).all(1)
    expected = [dict(analysis.cell_types)[name] for name in cells.type_names[is_visible]]
    actual = sample_image(axes.images[0], vertices_um[is_visible])
    assert len(expected) > 50
    assert (actual == expected).all(1).mean() > 0.9


def test_compartments_are_tinted_with_their_colour(analysis, axes):
    qulymph.plot_compartments(analysis, axes=axes)
    area = max(analysis.compartments.areas, key=lambda area: area.polygon_um.area)
    position_um = area.polygon_um.point_on_surface().coords
    plain = View.read_overview(analysis.slide, analysis.tissue, analysis.region_um, 1000)
    ((column, row),) = plain.to_pixels(position_um).astype(int)
    colour = np.array(dict(analysis.compartments.classes)[area.class_name])
    expected = [0.6 * plain.image[row, column] + 0.4 * colour]
    np.testing.assert_allclose(sample_image(axes.images[0], position_um), expected, atol=1)


def test_attention_is_drawn_on_its_patches(analysis, axes):
    qulymph.plot_attention(analysis, PREDICTION, axes=axes)
    axes.figure.draw_without_rendering()
    scores = sample_image(axes.images[1], [(200, 330), (330, 330), (460, 330)])
    assert scores.tolist() == [2, None, -0.5]
    assert axes.get_title().startswith("$b_$ (p = 0.82)")


def test_invalid_arguments_are_rejected(analysis):
    with pytest.raises(qulymph.QulymphError, match="no class 'c'"):
        qulymph.plot_attention(analysis, PREDICTION, "c")
    for bounds_um in (100, 100, 50, 50), (9000, 0, 9100, 100):
        with pytest.raises(qulymph.QulymphError, match="bounds_um is"):
            qulymph.plot_cells(analysis, bounds_um=bounds_um)
