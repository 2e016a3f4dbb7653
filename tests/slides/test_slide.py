"""Opening a slide, and reading regions at any pixel size."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from factories import render_nuclei
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from qulymph.errors import QulymphError
from qulymph.slides.slide import open_slide


@given(
    x=st.integers(0, 300), y=st.integers(0, 300), mpp=st.sampled_from([0.23, 0.25, 0.33, 0.5, 0.8])
)
def test_read_region_overlapping_regions_have_equal_pixels(slide, x, y, mpp):
    with open_slide(slide, mpp) as opened_slide:
        full_region = opened_slide.read_region(0, 0, 400, 400, 0.5).astype(int)
        window = opened_slide.read_region(x, y, 64, 48, 0.5)
    assert np.abs(full_region[y : y + 48, x : x + 64] - window).max() <= 3


@pytest.mark.parametrize("mpp", [0.125, 0.23, 0.25, 0.5, 0.7])
def test_read_region_any_pixel_size_preserves_positions_in_microns(tmp_path, mpp):
    size = [round(100 / mpp)] * 2
    Image.fromarray(render_nuclei(size, [(30 / mpp, 61 / mpp)], mpp)).save(tmp_path / "a.png")
    with open_slide(tmp_path / "a.png", mpp) as opened_slide:
        is_dark = opened_slide.read_region(0, 0, 200, 200, 0.5)[..., 0] < 144
    assert (np.argwhere(is_dark).mean(0) + 0.5) * 0.5 == pytest.approx([61, 30], abs=0.1)


def test_read_region_concurrent_reads_equal_sequential_reads(slide):
    origins = [(x, y) for x in range(0, 1024, 128) for y in range(0, 1024, 128)]
    with open_slide(slide) as opened_slide, ThreadPoolExecutor(8) as pool:
        concurrent_regions = list(
            pool.map(lambda origin: opened_slide.read_region(*origin, 96, 96, 0.5), origins)
        )
        assert np.array_equal(
            concurrent_regions,
            [opened_slide.read_region(*origin, 96, 96, 0.5) for origin in origins],
        )


def test_open_slide_default_mpp_does_not_replace_declared_mpp(slide):
    with open_slide(slide, default_mpp=0.25) as opened_slide:
        assert opened_slide.mpp.tolist() == [0.5, 0.5]


def test_open_slide_accepts_a_string_path(slide):
    with open_slide(str(slide), mpp_override=0.25) as opened_slide:
        assert opened_slide.path == slide
        assert opened_slide.mpp.tolist() == [0.25, 0.25]
        assert opened_slide.declared_mpp == (0.5, 0.5)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_closed_slide_rejects_reads_and_can_be_closed_again(name, tmp_path):
    Image.new("RGB", (32, 32), "pink").save(tmp_path / name)
    with open_slide(tmp_path / name, 0.5) as opened_slide:
        pass
    opened_slide.close()
    with pytest.raises(QulymphError, match="is closed"):
        opened_slide.read_region(0, 0, 8, 8, 0.5)
