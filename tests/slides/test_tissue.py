"""Tissue detection."""

import cv2
import numpy as np
import pytest
import shapely
from PIL import Image
from slide_files import read_real_node, scale_density, write_lossless_tiff

from qulymph.slides.slide import open_slide
from qulymph.slides.tissue import TissueMask, find_tissue


def measure_tissue_mm2(path):
    with open_slide(path) as slide:
        return find_tissue(slide, shapely.box(0, 0, *slide.size_um)).area_mm2


def test_find_tissue_synthetic_node_has_its_generated_area(slide, node):
    with open_slide(slide) as opened_slide:
        area_mm2 = find_tissue(opened_slide, shapely.box(0, 0, *opened_slide.size_um)).area_mm2
    assert area_mm2 == pytest.approx((node.zones > 0).sum() / 1e6, rel=0.06)


@pytest.mark.parametrize("grey_value", [0, 170, 255])
def test_find_tissue_uniform_image_has_no_tissue(tmp_path, grey_value):
    noise = np.random.default_rng(0).normal(grey_value, 2, (600, 600, 3))
    Image.fromarray(noise.clip(0, 255).astype(np.uint8)).save(tmp_path / "blank.png")
    with open_slide(tmp_path / "blank.png", 0.5) as opened_slide:
        assert find_tissue(opened_slide, shapely.box(0, 0, 300, 300)).area_mm2 == 0


@pytest.mark.parametrize("factor", [0.06, 0.12, 0.3])
def test_find_tissue_faded_tissue_retains_its_area(data, factor, tmp_path):
    follicle = read_real_node(data, 3950, 1000, 400)
    padded = cv2.copyMakeBorder(follicle, *[200] * 4, cv2.BORDER_CONSTANT, value=(243, 243, 243))
    area_mm2 = measure_tissue_mm2(
        write_lossless_tiff(tmp_path / "a.tif", scale_density(padded, factor))
    )
    assert area_mm2 == pytest.approx(0.04, rel=0.15)


@pytest.mark.parametrize("colour", [(240, 230, 238), (190, 180, 186), (0, 0, 0)])
def test_find_tissue_excludes_tinted_glass_and_scanner_fill(colour, tmp_path):
    noise = np.random.default_rng(0).normal(0, 4, (600, 600, 3))
    rgb = (noise + colour).clip(0, 255).astype(np.uint8)
    assert measure_tissue_mm2(write_lossless_tiff(tmp_path / "a.tif", rgb)) == 0


def test_find_tissue_excludes_most_fat(data, tmp_path):
    fat = read_real_node(data, 300, 5900, 1000)
    assert measure_tissue_mm2(write_lossless_tiff(tmp_path / "a.tif", fat)) < 0.3 * 0.25


def test_tissue_mask_round_trips_through_its_stored_keys(slide):
    with open_slide(slide) as opened_slide:
        tissue = find_tissue(opened_slide, shapely.box(0, 0, *opened_slide.size_um))
    arrays = tissue.to_arrays()
    assert set(arrays) == {"origin", "share", "wanted", "thumbnail"}
    restored = TissueMask.from_arrays(arrays | {"stain": np.zeros(1)})
    np.testing.assert_equal(vars(restored), vars(tissue))
