import csv
import json

import cv2
import numpy as np
import pytest
from qupath_helpers import create_project, run_in_image, run_script, write_script

import qulymph
from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES, generate_node_layout
from qulymph.data.synthetic.rendering import render_node, save_slide

pytestmark = pytest.mark.qupath
FAST_TRAINING_OPTIONS = {"method": "cnn", "backbones": ["resnet18"]}


@pytest.fixture(scope="module")
def tissue_array(tmp_path_factory):
    """Six small nodes in a row, follicular and diffuse alternately."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("array") / "array.tif"
    nodes = [
        render_node(generate_node_layout(SYNTHETIC_CLASSES[1 + n % 2], 532, rng), rng)
        for n in range(6)
    ]
    save_slide(path, np.hstack(nodes))
    return path


def test_tma_cores_are_trained_on_and_predicted_separately(scripts, tissue_array, tmp_path):
    project = create_project(tmp_path / "project", [tissue_array])
    cores = """
        hierarchy.setTMAGrid(DefaultTMAGrid.create((0..5).collect { n ->
            PathObjects.createTMACoreObject(1064 * n, 0, 1064, 1064, false).tap {
                it.name = "A-$n"; it.caseID = "P$n"; it.metadata['Diagnosis'] = n % 2 ? 'Diffuse' : 'Follicular' }
        }, 6)); 0"""
    run_in_image(project, cores, save=True)
    model = qulymph.train(project, tmp_path / "m", bags="cores", **FAST_TRAINING_OPTIONS)
    assert model.metadata.training.case_count == 6 and model.metadata.classes == [
        "Diffuse",
        "Follicular",
    ]
    assert "each on its own" in qulymph.annotate(project, model=model.folder)[0].summary["no_call"]
    run_script(project, scripts / "analyse_cores.groovy")
    probabilities = (
        "hierarchy.getTMAGrid().getTMACoreList()*.measurements*.get('qulymph probability: Diffuse')"
    )
    assert [probability > 0.5 for probability in run_in_image(project, probabilities)] == [
        False,
        True,
    ] * 3


def test_annotations_are_bags_and_are_compared_with_the_top_patches(
    scripts, tissue_array, tmp_path
):
    project = create_project(tmp_path / "project", [tissue_array])
    areas = """
        ['Follicular', 'Diffuse', 'Follicular', 'Diffuse', 'Ignore*', null].eachWithIndex { className, n ->
            hierarchy.addObject(PathObjects.createAnnotationObject(ROIs.createRectangleROI(1064 * n, 0, 1064, 1064), PathClass.fromString(className)))
        }
        entry.metadata['case'] = 'P1'"""
    run_in_image(project, areas, save=True)
    model = qulymph.train(project, tmp_path / "m", bags="annotations", **FAST_TRAINING_OPTIONS)
    assert (model.metadata.training.slide_count, model.metadata.training.case_count) == (4, 1)
    (result,) = qulymph.annotate(project, model=model.folder)
    assert set(result.summary["own_regions"]) == {"Follicular", "Diffuse", ""}
    assert qulymph.annotate(project)[0].skipped
    with (project.parent / "qulymph/cases.csv").open(encoding="utf-8-sig") as table:
        assert [row["case"] for row in csv.DictReader(table)] == ["P1"]

    labels = "cells.findAll { it.classification.startsWith('Large') }.take(9).each { it.classification = 'LBC' }; 0"
    run_in_image(project, labels, save=True)
    assert "LBC\t9" in run_script(project, write_script(tmp_path, "println Qulymph.retrain()"))
    metadata = json.loads((project.parent / "qulymph/models/model-1/model.json").read_bytes())[
        "card"
    ]
    assert (metadata["training"]["bags"], metadata["cell_types"][-1]) == ("annotations", "LBC")
    assert metadata["classes"] == ["Diffuse", "Follicular"]


def test_qupath_and_python_give_equal_probabilities(scripts, demo, model, tmp_path):
    project = create_project(tmp_path / "project", [model.parent / "held-out.tif"])
    run_script(project, scripts / "analyse_image.groovy", model)
    summary = json.loads((project.parent / "data/1/qulymph/summary.json").read_bytes())
    assert summary["probabilities"] == pytest.approx(demo.summary["probabilities"], abs=1e-6)


def test_a_photograph_gets_a_heatmap_and_no_sizes(tissue_array, tmp_path):
    nodes = np.hsplit(cv2.imread(str(tissue_array)), 6)
    for index, node in enumerate(nodes):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        cv2.imwrite(str(tmp_path / "ab"[index % 2] / f"{index}.png"), node)
    model = qulymph.train(tmp_path, tmp_path / "m", **FAST_TRAINING_OPTIONS)
    project = create_project(tmp_path / "project", [tmp_path / "b/1.png"])
    (result,) = qulymph.annotate(project, model=model.folder)
    attention = run_in_image(
        project, "hierarchy.tileObjects.sum { it.measurements['Attention: b'] }"
    )
    assert attention == pytest.approx(result.summary["scores"]["b"], abs=1e-4) and attention > 0
    assert "qulymph tissue mm^2" not in run_in_image(
        project, "hierarchy.rootObject.measurements.keySet()"
    )
