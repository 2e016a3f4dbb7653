"""The default cell types and the cell classifier, through the segmenter."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from PIL import Image
from scipy.spatial import KDTree

from qulymph.cells.classifier import CellClassifier, build_classifier_inputs
from qulymph.cells.rule_based import (
    CLEAVED,
    EPITHELIAL,
    LARGE,
    SMALL_ROUND,
    STROMAL,
    CellRules,
    classify_by_shape,
)
from qulymph.cells.segmenters.imported import ImportedPolygons
from qulymph.cells.table import CellType
from qulymph.features.cell_models import CellModels
from qulymph.pipeline.analysis import create_analysis
from qulymph.slides.slide import open_slide
from qulymph.training.cell_classifier import ClassifierTrainingSet, fit_classifier_stages


def analyse_cells(path, mpp=None, cell_models=None, **options):
    """Return the cells and the lymphocyte reference of an analysis."""
    with open_slide(path, mpp) as slide:
        analysis = create_analysis(slide, cell_models or CellModels(), **options)
        return analysis.load_cells(), analysis.lymphocyte_reference


def test_synthetic_nuclei_get_their_types(slide, node):
    cells, reference = analyse_cells(slide)
    true_types = node.cell_types[KDTree(node.centres_um).query(cells.centres_um)[1]]
    modal_types = [np.bincount(cells.rule_types[true_types == i]).argmax() for i in range(4)]
    assert modal_types[:3] == [SMALL_ROUND, CLEAVED, LARGE]
    # The segmenter has seen no synthetic stroma, so either non-lymphoid type is accepted.
    assert modal_types[3] in (STROMAL, EPITHELIAL)
    assert reference.diameter_um == pytest.approx(5.6, rel=0.15)


def test_absolute_rules_give_the_four_types_of_stored_models(slide):
    cell_models = CellModels(cell_classifier=CellClassifier(rules=CellRules.ABSOLUTE))
    cells, _ = analyse_cells(slide, cell_models=cell_models)
    assert len(cell_models.cell_classifier.cell_types) == 4
    assert np.array_equal(cells.rule_types, classify_by_shape(cells))


def test_selection_of_large_cells_gets_the_types_of_the_whole_slide(slide, node):
    x, y, _ = node.lesion_um
    selected, selection_reference = analyse_cells(
        slide, selection_um=shapely.Point(x, y).buffer(40), redo=True
    )
    cells, reference = analyse_cells(slide)
    assert selection_reference == reference
    assert np.mean(selected.rule_types == LARGE) > 0.5
    indices = KDTree(cells.centres_um).query(selected.centres_um)[1]
    assert np.mean(selected.type_names == cells.type_names[indices]) > 0.97


def test_selection_on_a_large_slide_samples_the_reference(data):
    path = data / "slides" / "node_with_follicles_20x.tif"
    germinal_centre, reference = analyse_cells(
        path, selection_um=shapely.Point(2145, 648).buffer(85)
    )
    paracortex, other_reference = analyse_cells(
        path, selection_um=shapely.box(1800, 1800, 1950, 1950)
    )
    assert reference == other_reference
    assert 9 < reference.area_um2 < 16
    large_share = np.mean(germinal_centre.rule_types == LARGE)
    assert large_share > max(0.03, 2 * np.mean(paracortex.rule_types == LARGE))


def test_imported_nuclei_have_their_own_reference(slide):
    cells, reference = analyse_cells(slide)
    cells = cells.select((cells.centres_um < 330).all(1))
    scale = 0.8
    smaller = replace(cells, vertices_um=cells.vertices_um * np.float32(scale))
    polygons = ImportedPolygons.from_polygons(smaller.to_polygons_um())
    imported, imported_reference = analyse_cells(slide, imported_polygons=polygons)
    assert imported_reference.area_um2 == pytest.approx(scale**2 * reference.area_um2, rel=0.1)
    assert np.mean(imported.rule_types == LARGE) == pytest.approx(
        np.mean(cells.rule_types == LARGE), abs=0.03
    )


def compute_aspect_ratios(cells):
    """Return the width over the height of each cell's bounding box."""
    left, top, right, bottom = shapely.bounds(cells.to_polygons_um()).T
    return (right - left) / (bottom - top)


def measure_spindle_rates(path, rotated_path):
    """Return the rates at which three labels claim horizontal nuclei, and those nuclei rotated."""
    Image.open(path).rotate(90).save(rotated_path)
    cells, _ = analyse_cells(path, 0.25)
    rotated_cells, _ = analyse_cells(rotated_path, 0.25)

    x_um, y_um = cells.centres_um.T
    _, counterparts = KDTree(rotated_cells.centres_um).query(np.c_[y_um, 250 - x_um])
    # Both outlines must be elongated. Otherwise only the first set would be selected for its
    # shape, and even inputs that ignore orientation would claim fewer of the second.
    is_spindle = compute_aspect_ratios(cells) > 2
    is_spindle &= compute_aspect_ratios(rotated_cells)[counterparts] < 1 / 2
    horizontal = np.flatnonzero(is_spindle)
    vertical = counterparts[horizontal]
    inputs = build_classifier_inputs(cells)
    rng = np.random.default_rng(0)
    masks = np.array([rng.permutation(len(horizontal)) < 3 for _ in range(20)])
    training_set = ClassifierTrainingSet(
        inputs[horizontal],
        np.zeros(len(horizontal), int),
        [CellType("Spindle", (0, 0, 0))],
        inputs,
        cells.rule_types[horizontal],
        cells.rule_types,
    )
    horizontal_rates = []
    vertical_rates = []
    for stage, mask in zip(fit_classifier_stages(training_set, masks), masks, strict=True):
        classifier = CellClassifier((stage,))
        learned_index = len(classifier.cell_types) - 1
        # The three labelled nuclei are excluded in both orientations.
        horizontal_types = classifier.predict_types(cells)[horizontal[~mask]]
        vertical_types = classifier.predict_types(rotated_cells)[vertical[~mask]]
        horizontal_rates.append(np.mean(horizontal_types == learned_index))
        vertical_rates.append(np.mean(vertical_types == learned_index))
    return np.mean(horizontal_rates), np.mean(vertical_rates)


def test_horizontal_spindle_nuclei_teach_vertical_ones(data, tmp_path):
    # The three training images of CoNSeP with the most spindle nuclei.
    paths = [data / "nuclei" / "consep" / f"train_{number}.jpg" for number in (1, 23, 24)]
    rates = [measure_spindle_rates(path, tmp_path / f"{path.stem}.png") for path in paths]
    horizontal_rate, vertical_rate = np.mean(rates, 0)
    assert horizontal_rate > 0.1
    assert vertical_rate >= 0.8 * horizontal_rate
