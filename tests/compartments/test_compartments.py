"""The default and taught models, on synthetic slides that go through the whole analysis."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import pytest
import shapely

from qulymph.compartments.areas import find_compartments
from qulymph.compartments.classes import GERMINAL_CENTRE, MANTLE, AreaCorrection
from qulymph.compartments.grid import MEASUREMENT_CHANNEL_COUNT, CellGrid
from qulymph.compartments.model import CompartmentModel
from qulymph.compartments.training import collect_examples, fit_compartment_model
from qulymph.data.synthetic import layout
from qulymph.data.synthetic.rendering import render_node, save_slide
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.slides.slide import open_slide

pytestmark = pytest.mark.xdist_group("compartments")

NEOPLASTIC = "Neoplastic follicle"
DEFAULT_MODEL = CompartmentModel()


class AnalysedNode(NamedTuple):
    grid: CellGrid
    region_um: shapely.Geometry
    true_follicles_um: list[shapely.Polygon]
    """By descending area."""

    def find_polygons(self, class_name, model=DEFAULT_MODEL, corrections=()):
        areas = find_compartments(self.grid, model, self.region_um, corrections).areas
        return [area.polygon_um for area in areas if area.class_name == class_name]

    def count_matches(self, polygons_um):
        return sum(
            any((true & polygon).area > 0.5 * (true | polygon).area for polygon in polygons_um)
            for true in self.true_follicles_um
        )

    def fit_model(self, *corrections):
        return fit_compartment_model([collect_examples(self.grid, corrections)])


def analyse_node(node, directory):
    save_slide(directory / "node.tif", render_node(node, np.random.default_rng(0)))
    is_follicle = np.isin(node.zones, (layout.GERMINAL_CENTRE, layout.NEOPLASTIC_FOLLICLE))
    contours, _ = cv2.findContours(np.uint8(is_follicle), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    follicles_um = [shapely.Polygon(contour[:, 0]).buffer(0) for contour in contours]
    with open_slide(directory / "node.tif") as slide:
        analysis = Pipeline.load().analyse_slide(slide)
        follicles_um.sort(key=lambda polygon: -polygon.area)
        return AnalysedNode(analysis.cell_grid, analysis.region_um, follicles_um)


@pytest.fixture(scope="module")
def reactive(tmp_path_factory):
    node = layout.generate_follicle_layout(950, np.random.default_rng(2))
    return analyse_node(node, tmp_path_factory.mktemp("reactive"))


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    node = layout.generate_follicle_layout(950, np.random.default_rng(2), has_mantles=False)
    return analyse_node(node, tmp_path_factory.mktemp("crowded"))


def test_default_finds_each_germinal_centre_inside_a_mantle(reactive):
    centres = reactive.find_polygons(GERMINAL_CENTRE)
    assert len(centres) == reactive.count_matches(centres) == len(reactive.true_follicles_um) > 1
    mantles = shapely.union_all(reactive.find_polygons(MANTLE))
    for centre in centres:
        assert (centre.buffer(20).exterior & mantles).length > 0.7 * centre.length


def test_cells_without_coarse_types_give_the_same_follicles(reactive):
    blocks = [
        block._replace(sums=block.sums[..., :MEASUREMENT_CHANNEL_COUNT])
        for block in reactive.grid.blocks
    ]
    untyped = reactive._replace(grid=replace(reactive.grid, blocks=blocks))
    taught = reactive.fit_model(AreaCorrection(reactive.true_follicles_um[0], NEOPLASTIC))
    for name, model in (GERMINAL_CENTRE, DEFAULT_MODEL), (NEOPLASTIC, taught):
        follicles = untyped.find_polygons(name, model)
        assert len(follicles) == untyped.count_matches(follicles) == len(untyped.true_follicles_um)


def test_diffuse_lesion_has_neither_follicles_nor_mantles(tmp_path):
    node = layout.generate_node_layout(layout.SYNTHETIC_CLASSES[2], 700, np.random.default_rng(3))
    analysed = analyse_node(node, tmp_path)
    x, y, radius = node.lesion_um
    lesion = shapely.Point(x, y).buffer(0.8 * radius)
    for name in GERMINAL_CENTRE, MANTLE:
        assert not shapely.intersects(lesion, analysed.find_polygons(name)).any()


def test_one_corrected_follicle_relabels_crowded_follicles_but_not_reactive_ones(crowded, reactive):
    correction = AreaCorrection(crowded.true_follicles_um[0], NEOPLASTIC)
    assert len(crowded.find_polygons(NEOPLASTIC, corrections=[correction])) == 1
    model = CompartmentModel.deserialise(crowded.fit_model(correction).serialise())
    assert model == crowded.fit_model(correction) != DEFAULT_MODEL
    follicles = crowded.find_polygons(NEOPLASTIC, model, [correction])
    assert len(follicles) == crowded.count_matches(follicles)
    assert len(follicles) >= 0.8 * len(crowded.true_follicles_um) > 4
    assert not crowded.find_polygons(GERMINAL_CENTRE, model, [correction])
    assert not reactive.find_polygons(NEOPLASTIC, model)
    assert len(reactive.find_polygons(GERMINAL_CENTRE, model)) == len(reactive.true_follicles_um)


def test_class_that_is_no_follicle_replaces_most_similar_follicles(crowded):
    model = crowded.fit_model(AreaCorrection(crowded.true_follicles_um[0], "Tumour"))
    tumour = shapely.union_all(crowded.find_polygons("Tumour", model))
    expected = shapely.union_all(crowded.true_follicles_um)
    assert (tumour & expected).area > 0.6 * (tumour | expected).area
    assert len(crowded.find_polygons(GERMINAL_CENTRE, model)) < len(crowded.true_follicles_um) / 4


def test_deleted_follicle_is_removed_with_its_mantle(reactive):
    deleted, *others = reactive.find_polygons(GERMINAL_CENTRE)
    rejections = [AreaCorrection(deleted, GERMINAL_CENTRE, is_rejection=True)]
    assert len(reactive.find_polygons(GERMINAL_CENTRE, corrections=rejections)) == len(others)
    mantles = reactive.find_polygons(MANTLE, corrections=rejections)
    assert not shapely.intersects(deleted.centroid.buffer(50), mantles).any()


@pytest.mark.parametrize("seed", range(4))
def test_random_corrections_keep_their_outlines_and_areas_stay_disjoint(reactive, seed):
    rng = np.random.default_rng(seed)
    names = [GERMINAL_CENTRE, MANTLE, "Interfollicular", "Necrosis", NEOPLASTIC]
    corrections = [
        # Random vertices give self-intersecting polygons too.
        AreaCorrection(shapely.Polygon(rng.uniform(100, 850, (5, 2))), str(name), None, index == 2)
        for index, name in enumerate(rng.permutation(names))
    ]
    last = AreaCorrection(shapely.Point(rng.uniform(300, 600, 2)).buffer(45), NEOPLASTIC)
    compartments = find_compartments(
        reactive.grid, DEFAULT_MODEL, reactive.region_um, [*corrections, last]
    )
    polygons = [area.polygon_um for area in compartments.areas]
    assert shapely.is_valid(polygons).all()
    assert shapely.union_all(polygons).area == pytest.approx(shapely.area(polygons).sum())
    (area,) = [area for area in compartments.areas if area.polygon_um.equals(last.polygon_um)]
    assert area.is_corrected and area.class_name == NEOPLASTIC


def test_follicle_on_the_edge_of_a_selection_is_cut(reactive):
    centre = reactive.true_follicles_um[0].centroid
    selection = reactive.region_um & shapely.box(0, 0, centre.x, 1e4)
    compartments = find_compartments(reactive.grid, DEFAULT_MODEL, selection)
    (area,) = [area for area in compartments.areas if area.polygon_um.distance(centre) < 1]
    assert area.class_name == GERMINAL_CENTRE and area.is_cut
    assert all(selection.buffer(1e-6).contains(area.polygon_um) for area in compartments.areas)


def test_correction_outside_the_tissue_teaches_nothing(reactive):
    assert not reactive.fit_model(AreaCorrection(shapely.box(-90, -90, 0, 0), "Tumour")).is_custom


def test_damaged_model_is_rejected():
    with pytest.raises(QulymphError, match="damaged"):
        CompartmentModel.deserialise(b"not a model")
