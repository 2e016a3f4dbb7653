"""Edits to an image's objects in QuPath become corrections, and retraining learns from them."""

import re
import shutil

import numpy as np
import pytest
from factories import run_command
from qupath_helpers import create_project, run_in_image, run_script, write_script

import qulymph

pytestmark = pytest.mark.qupath

SMALL_TYPE = "Small round (by shape)"
COUNT_CELLS_BY_CLASS = "cells.countBy { it.classification }"
LABEL_FORTY_BLASTS = """
    cells.findAll { it.classification.startsWith('Large') }.shuffled(new Random(0)).take(40)
        .each { it.classification = 'Blast' }.collect { [it.ROI.centroidX, it.ROI.centroidY] }"""
LIST_CORRECTED_BLASTS = """
    cells.findAll { it.measurements['Corrected'] == 1 && it.classification == 'Blast' }
        .collect { [it.ROI.centroidX, it.ROI.centroidY] }"""


@pytest.fixture
def project(slide, tmp_path):
    """A project with one analysed copy of `slide`."""
    slide_copy = shutil.copy(slide, tmp_path / "node.tif")
    project_path = create_project(tmp_path / "lab" / "project", [slide_copy])
    qulymph.annotate(project_path)
    return project_path


def list_sources_and_labels(project):
    """Collect the project's edits, and return each active correction's (source, label)."""
    corrections = qulymph.corrections(project).active
    return [(correction.source, correction.label) for correction in corrections]


def format_point_roi(cell_index):
    """Return a Groovy expression for a point one pixel to the right of a cell's centroid."""
    roi = f"cells[{cell_index}].ROI"
    return f"ROIs.createPointsROI({roi}.centroidX + 1, {roi}.centroidY, ImagePlane.defaultPlane)"


def format_add_annotation(roi, class_name):
    """Return a Groovy statement that adds a classified annotation with the expression `roi`."""
    annotation = f"PathObjects.createAnnotationObject({roi}, PathClass.fromString('{class_name}'))"
    return f"hierarchy.addObject({annotation})"


def test_labels_train_new_class_and_survive_move_reanalysis_and_revert(project, home):
    initial_counts = run_in_image(project, COUNT_CELLS_BY_CLASS)
    labelled_positions = sorted(run_in_image(project, LABEL_FORTY_BLASTS, save=True))
    retrain_result = run_command("retrain", project)
    retrained_counts = run_in_image(project, COUNT_CELLS_BY_CLASS)
    assert retrain_result.exit_code == 0
    assert re.search(r"^Blast +40 +\d+%", retrain_result.stdout, re.MULTILINE)
    assert retrained_counts["Blast"] == pytest.approx(initial_counts["Large (by shape)"], rel=0.3)
    assert retrained_counts[SMALL_TYPE] > 0.99 * initial_counts[SMALL_TYPE]

    shutil.rmtree(home / "cache" / "analyses")
    project = project.parent.rename(project.parent.with_name("moved")) / project.name
    qulymph.annotate(project, redo=True)
    assert run_in_image(project, COUNT_CELLS_BY_CLASS) == retrained_counts
    assert sorted(run_in_image(project, LIST_CORRECTED_BLASTS)) == labelled_positions

    correction = qulymph.corrections(project).active[0]
    withdraw_result = run_command("corrections", project, "--withdraw", correction.id[:10])
    assert withdraw_result.exit_code == 0
    assert "39 corrections" in withdraw_result.stdout
    assert qulymph.retrain(project, back=True).model is None
    assert run_in_image(project, COUNT_CELLS_BY_CLASS)["Blast"] == 39
    assert len(run_in_image(project, LIST_CORRECTED_BLASTS)) == 39


def test_scan_records_only_edits_that_target_cells(project):
    run_in_image(
        project,
        """def addAnnotation = { roi, name -> hierarchy.addObject(PathObjects.createAnnotationObject(roi, PathClass.fromString(name))) }
        def createPoint = { cell -> ROIs.createPointsROI(cell.ROI.centroidX + 1, cell.ROI.centroidY, ImagePlane.defaultPlane) }
        addAnnotation(ROIs.createRectangleROI(300, 300, 200, 200), 'LBC')
        addAnnotation(createPoint(cells[100]), 'Tumor')
        addAnnotation(createPoint(cells[200]), 'Mitosis')
        addAnnotation(createPoint(cells[300]), 'CC')
        addAnnotation(ROIs.createEllipseROI(600, 600, 30, 20), 'LBC')
        cells[400].name = 'renamed'
        cells[500].setPathClass(PathClass.fromString('By a classifier'), 0.9)
        cells[600].pathClass = PathClass.fromString(cells[600].classification + ': Positive')
        cells[700].pathClass = null
        cells[800].classification = 'Tumor'
        hierarchy.removeObject(cells[900], true)""",
        save=True,
    )
    for _ in range(2):
        (result,) = qulymph.annotate(project)
        assert sorted(list_sources_and_labels(project)) == [
            ("deleted", None),
            ("drawn", "LBC"),
            ("point", "CC"),
            ("relabelled", "Tumor"),
        ]
        assert result.summary["corrections"] == {"labelled": 3, "deleted": 1, "areas": 0}
        run_in_image(project, "0", save=True)  # A new file version forces another scan.
    ellipse_area_um2 = run_in_image(
        project, "cells.find { it.classification == 'LBC' }.measurements['Area µm^2']"
    )
    assert ellipse_area_um2 == pytest.approx(np.pi * 7.5 * 5, rel=0.03)

    measurements, contained_classes = run_in_image(
        project,
        """def area = hierarchy.annotationObjects.find { it.ROI.getArea() == 40000 }
        [area.measurements, cells.findAll { area.ROI.contains(it.ROI.centroidX, it.ROI.centroidY) }*.classification]""",
    )
    small_count = contained_classes.count(SMALL_TYPE)
    area_mm2 = 0.01
    expected_values = {
        "count": small_count,
        "per mm^2": small_count / area_mm2,
        "share": small_count / len(contained_classes),
    }
    for name, expected in expected_values.items():
        assert measurements[f"qulymph {name}: {SMALL_TYPE}"] == pytest.approx(expected, rel=0.03)


def test_script_api_labels_confirms_withdraws_and_retrains(scripts, project, tmp_path):
    code = """
        def findCells = { getDetectionObjects().findAll { !it.tile } }
        def countCorrected = { findCells().findAll { it.measurements['Corrected'] }.countBy { it.classification } }
        def area = PathObjects.createAnnotationObject(ROIs.createRectangleROI(300, 300, 100, 100), getPathClass('Custom'))
        Qulymph.labelCells([area])
        int labelCount = countCorrected().Custom
        def largeCells = findCells().findAll { it.classification.startsWith('Large') }.take(6)
        Qulymph.confirm(largeCells)
        def labelledCell = findCells().find { it.classification == 'Custom' }
        assert Qulymph.withdraw([labelledCell]) == 1
        assert labelledCell.classification.endsWith('(by shape)')
        assert countCorrected() == [Custom: labelCount - 1, 'Large (by shape)': 6]
        println Qulymph.retrain()
        assert findCells().count { it.classification == 'Custom' } > 2 * labelCount
        Qulymph.retrain(back: true)
        assert findCells().count { it.classification == 'Custom' } == labelCount - 1
        println 'Assertions passed'
    """
    output = run_script(project, write_script(tmp_path, code))
    assert "held out by patch" in output
    assert "Assertions passed" in output


def test_latest_label_takes_precedence_regardless_of_source(project):
    def apply_edit(code):
        """Save the edit, analyse, and return the corrected cells' classes in order of x."""
        run_in_image(project, code + "; 0", save=True)
        qulymph.annotate(project)
        return run_in_image(
            project, "cells.findAll { it.measurements['Corrected'] }*.classification"
        )

    assert apply_edit("cells[500].classification = 'LBC'") == ["LBC"]
    assert apply_edit(format_add_annotation(format_point_roi(500), "CC")) == ["CC"]
    assert apply_edit("cells[500].classification = 'LBC'") == ["LBC"]
    point_annotation = "hierarchy.annotationObjects.find { it.ROI.isPoint() }"
    assert apply_edit(f"{point_annotation}.ROI = {format_point_roi(900)}") == ["LBC", "CC"]
    assert apply_edit(f"{point_annotation}.ROI = {format_point_roi(100)}") == ["CC", "LBC"]
    ellipse = "ROIs.createEllipseROI(cells[1500].ROI.centroidX - 6, cells[1500].ROI.centroidY - 6, 12, 12)"
    replace_cell = (
        format_add_annotation(ellipse, "RM") + "; hierarchy.removeObject(cells[1500], true)"
    )
    assert apply_edit(replace_cell) == ["CC", "LBC", "RM"]


@pytest.mark.parametrize(
    "code",
    [
        "cells.each { it.classification = it.ROI.getArea() > 90 ? 'Big' : 'Tiny' }",
        "cells.take(20).each { it.classification = 'Positive' }",
        "PathObjectTools.convertToPoints(hierarchy, cells.take(20).collect { PathObjects.createDetectionObject(it.ROI, PathClass.fromString('RM')) }, true, false)",
        format_add_annotation("ROIs.createEllipseROI(500, 500, 70, 70)", "LBC"),
    ],
    ids=["threshold", "intensity class", "converted points", "large ellipse"],
)
def test_scan_ignores_program_output_and_area_annotations(project, code):
    run_in_image(project, code + "; 0", save=True)
    assert qulymph.corrections(project).active == []


def test_reshaping_editable_cell_corrects_polygon_without_label(scripts, slide, tmp_path):
    project = create_project(tmp_path / "project", [slide])
    code = """
        def selection = [PathObjects.createAnnotationObject(ROIs.createRectangleROI(400, 400, 100, 100))]
        Qulymph.analyse(selection: selection, editable: true)
        def cells = getAnnotationObjects().findAll { 'Solidity' in it.measurements.keySet() }.sort { it.ROI.centroidX }
        cells.take(2).each { it.ROI = it.ROI.scale(1.1, 1.1, it.ROI.centroidX, it.ROI.centroidY) }
        cells[1].classification = 'CC'
        cells[2].classification = 'RM'
        Qulymph.analyse(selection: selection, editable: true)
    """
    run_script(project, write_script(tmp_path, code))
    expected = {("drawn", None), ("drawn", "CC"), ("relabelled", "RM")}
    assert set(list_sources_and_labels(project)) == expected
