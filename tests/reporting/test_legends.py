import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qulymph.reporting.legends import compose_figure

GREY = np.full((300, 600, 3), 128, np.uint8)


@pytest.mark.parametrize(("mpp", "length_um"), [(0.25, 20), (0.5, 50), (7, 1000), (20, 2000)])
def test_scale_bar_has_a_round_length(mpp, length_um):
    figure = compose_figure(GREY, "Title", font_px=20, mpp=mpp, notice="")
    is_black = (figure.image[286] == 0).all(1)
    assert np.argmin(is_black[is_black.argmax() :]) == pytest.approx(length_um / mpp, abs=1)


@given(st.lists(st.text("Wi µλ\n", max_size=80), max_size=20), st.integers(1, 600))
def test_legend_shows_every_entry_within_the_figure(names, width_px):
    legend = [(name, (255, index, 0)) for index, name in enumerate(names)]
    figure = compose_figure(GREY[:, :width_px], "A", font_px=20, mpp=1, notice="", legend=legend)
    footer = figure.image[len(GREY) :]
    assert all((footer == colour).all(2).any() for _, colour in legend)
    assert (footer[:, -3:] == 255).all()
