"""Detection with the shipped U-Net and with its predecessor."""

import numpy as np
import pytest
import shapely
from factories import render_nuclei
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial import KDTree

from qulymph.cells.rule_based import CLEAVED, LARGE, OTHER, SMALL_ROUND, classify_by_shape
from qulymph.cells.segmenters.unet import LEGACY_WEIGHTS, UnetSegmenter
from qulymph.cells.table import concatenate_cells
from qulymph.features.cell_models import CellModels
from qulymph.pipeline.analysis import create_analysis
from qulymph.runtime.inference import compile_openvino_network, wrap_torch_network
from qulymph.slides.padded_tile import read_padded_tile
from qulymph.slides.slide import open_slide
from qulymph.slides.tiling import Tile


def segment_boxes(slide_path, boxes_px, mpp=None):
    """Return the cells of all tiles in `boxes_px`, each (left, top, right, bottom)."""
    segmenter = UnetSegmenter()
    with open_slide(slide_path, mpp) as slide:
        tables = [segmenter.segment_tile(read_padded_tile(slide, Tile(*box))) for box in boxes_px]
    return concatenate_cells(tables)


def test_synthetic_nuclei_are_detected_once_and_classified_by_shape(slide, node):
    cells = segment_boxes(slide, [(0, 0, 1120, 1120)])
    distances_um, true_indices = KDTree(node.centres_um).query(cells.centres_um)
    true_count = len(node.cell_types)
    assert len(cells) == pytest.approx(true_count, rel=0.05)
    assert len(set(true_indices[distances_um < 1.5])) > 0.93 * true_count

    predicted_types = classify_by_shape(cells)
    true_types = node.cell_types[true_indices]
    modal_types = [np.bincount(predicted_types[true_types == index]).argmax() for index in range(4)]
    assert modal_types == [SMALL_ROUND, CLEAVED, LARGE, OTHER]


@pytest.mark.parametrize(("x", "y"), [(300, 300), (333, 251)])
def test_splitting_a_tile_does_not_change_its_cells(slide, x, y):
    expected = segment_boxes(slide, [(100, 100, 500, 500)])
    quadrants = [(100, 100, x, y), (x, 100, 500, y), (100, y, x, 500), (x, y, 500, 500)]
    actual = segment_boxes(slide, quadrants)
    distances_um, matched_indices = KDTree(expected.centres_um).query(actual.centres_um)
    assert sorted(matched_indices) == list(range(len(expected)))
    assert distances_um.max() < 0.3
    expected_areas = expected.get_measurement("Area µm^2")[matched_indices]
    assert actual.get_measurement("Area µm^2") == pytest.approx(expected_areas, rel=0.1)


def test_nucleus_on_the_corner_of_four_tiles_gives_one_complete_polygon(tmp_path):
    Image.fromarray(render_nuclei((400, 400), [(200, 200)])).save(tmp_path / "a.png")
    boxes_px = [(x, y, x + 200, y + 200) for x in (0, 200) for y in (0, 200)]
    (polygon,) = segment_boxes(tmp_path / "a.png", boxes_px, mpp=0.5).to_polygons_um()
    assert polygon.centroid.distance(shapely.Point(100, 100)) < 0.3
    assert polygon.area == pytest.approx(np.pi * 3.5**2, rel=0.35)


def test_int8_foreground_matches_torch(pixels):
    rgb = pixels[None, 300:556, 300:556]
    segmenter = UnetSegmenter()
    networks = (
        wrap_torch_network(segmenter.build_network(), "cpu"),
        compile_openvino_network(segmenter.build_network, segmenter.cache_key, quantise=True),
    )
    expected, actual = (network(rgb)[0][0, 0] > 0 for network in networks)
    assert expected.mean() > 0.1
    assert (expected & actual).sum() > 0.97 * (expected | actual).sum()


def test_legacy_weights_still_detect_synthetic_nuclei(tmp_path):
    positions_px = [(60, 60), (140, 90)]
    Image.fromarray(render_nuclei((200, 200), positions_px)).save(tmp_path / "a.png")
    with open_slide(tmp_path / "a.png", 0.5) as slide:
        padded_tile = read_padded_tile(slide, Tile(0, 0, 200, 200))
    cells = UnetSegmenter(LEGACY_WEIGHTS).segment_tile(padded_tile)
    assert cells.centres_um / 0.5 == pytest.approx(np.array(positions_px), abs=1)


@given(
    x=st.integers(100, 400),
    y=st.sampled_from([129, 200, 263]),
    width_um=st.sampled_from([3, 8, 60]),
)
def test_selection_contains_the_same_cells_as_the_full_slide(slide, x, y, width_um):
    def detect_centres_um(selection_um):
        with open_slide(slide) as opened_slide:
            analysis = create_analysis(opened_slide, CellModels(), selection_um=selection_um)
            return analysis.load_cells().centres_um

    band = shapely.LineString([(x - 50, y), (x + 50, y + 2)]).buffer(width_um / 2)
    all_centres_um = detect_centres_um(None)
    min_count = shapely.contains_xy(band.buffer(-0.2), all_centres_um).sum()
    max_count = shapely.contains_xy(band.buffer(0.2), all_centres_um).sum()
    assert min_count <= len(detect_centres_um(band)) <= max_count
