"""Compartments are annotations in QuPath, and the user's edits to them are area corrections."""

import pytest
from factories import read_features
from qupath_helpers import run_in_image, run_script, write_script

import qulymph

pytestmark = pytest.mark.qupath

GROOVY_HELPERS = """
    def findByClass = { name -> hierarchy.annotationObjects.findAll { it.classification == name }.sort { -it.ROI.getArea() } }
    def findByName = { name -> hierarchy.annotationObjects.find { it.name == name } }
    def findClassesAt = { x, y -> hierarchy.annotationObjects.findAll { it.ROI.contains(x, y) }*.classification }
    def addSquare = { x, y, size, name -> PathObjects.createAnnotationObject(
        ROIs.createRectangleROI(x, y, size, size), PathClass.fromString(name)).tap { hierarchy.addObject(it) } }
"""
LIST_ANNOTATION_IDS = "hierarchy.annotationObjects*.ID*.toString().sort()"


def edit_image(project, code):
    return run_in_image(project, GROOVY_HELPERS + code, save=True)


def query_image(project, code):
    return run_in_image(project, GROOVY_HELPERS + code)


def list_area_labels(project):
    """Collect the project's edits, and return each area correction's (label, is_rejection)."""
    return sorted((area.label, area.is_rejection) for area in qulymph.corrections(project).areas)


def run_assertions(project, directory, code):
    """Run Groovy `code` with the plugin, on the open image, and require its assertions to pass."""
    prefix = "import qulymph.core.*\ndef hierarchy = getCurrentHierarchy()" + GROOVY_HELPERS
    script = write_script(directory, prefix + code + "\nprintln 'Assertions passed'")
    output = run_script(project, script)
    assert "Assertions passed" in output, output


def test_unedited_compartments_are_imported_and_never_become_labels(follicle_project):
    project = follicle_project
    results_directory = project.parent / "data/1/qulymph"
    expected_classes = [
        feature["properties"]["classification"]["name"]
        for file_name in ("compartments.geojson", "fields.geojson", "regions.geojson")
        for feature in read_features(results_directory, file_name)
    ]
    classes = query_image(project, "hierarchy.annotationObjects*.classification")
    assert sorted(classes) == sorted(expected_classes)
    assert "Counted field" in classes
    is_follicle_locked, is_background_locked, measurement_count = query_image(
        project,
        """def follicle = findByName('Follicle 1')
        [follicle.locked, findByClass('Interfollicular')*.locked.every(), follicle.measurements.size()]""",
    )
    assert (is_follicle_locked, is_background_locked) == (False, True)
    assert measurement_count > 3

    # None of these changes is a correction.
    expected_ids = edit_image(
        project,
        """findByName('Follicle 1').with { name = 'Ask a colleague'; description = 'Polarity?'; locked = true }
        findByName('Follicle 2').setPathClass(PathClass.fromString('Tumor'), 0.9)
        addSquare(500, 500, 600, 'DLBCL')
        hierarchy.resolveHierarchy()
        """
        + LIST_ANNOTATION_IDS,
    )
    (result,) = qulymph.annotate(project, redo=True)
    assert list_area_labels(project) == []
    assert query_image(project, LIST_ANNOTATION_IDS) == expected_ids
    assert query_image(project, "findByName('Ask a colleague').description") == "Polarity?"
    assert query_image(project, "findByName('Follicle 2').classification") == "Germinal centre"
    cell_count, counted_cells, expected_count = query_image(
        project,
        """def area = findByClass('DLBCL')[0]
        [cells.size(), area.measurements['qulymph cells'], cells.count { area.ROI.contains(it.ROI.centroidX, it.ROI.centroidY) }]""",
    )
    assert cell_count == result.summary["cells"]
    assert counted_cells == pytest.approx(expected_count, abs=3)


def test_reclassified_follicle_teaches_the_others_and_survives_going_back(follicle_project):
    project = follicle_project
    x, y = edit_image(
        project,
        """findByName('Follicle 1').with {
            classification = 'Neoplastic follicle'; description = 'Monotonous'; [ROI.centroidX, ROI.centroidY] }""",
    )
    count_taught = "findByClass('Neoplastic follicle').size()"
    qulymph.retrain(project)
    assert query_image(project, count_taught) >= 2
    qulymph.retrain(project, back=True)
    qulymph.annotate(project, redo=True)
    assert query_image(project, count_taught) == 1
    assert list_area_labels(project) == [("Neoplastic follicle", False)]
    classes = query_image(project, f"findClassesAt({x}, {y})")
    assert "Neoplastic follicle" in classes and "Germinal centre" not in classes
    assert query_image(project, "hierarchy.annotationObjects*.description.findAll()") == [
        "Monotonous"
    ]


def test_reshaped_and_deleted_follicles_are_stored_once(follicle_project):
    project = follicle_project
    expected_area, x, y = edit_image(
        project,
        """def reshaped = findByName('Follicle 1'), deleted = findByName('Follicle 2')
        reshaped.ROI = RoiTools.buffer(reshaped.ROI, 40)
        hierarchy.removeObject(deleted, true)
        [reshaped.ROI.getArea(), deleted.ROI.centroidX, deleted.ROI.centroidY]""",
    )
    for _ in range(2):
        qulymph.annotate(project, redo=True)
        assert list_area_labels(project) == [("Germinal centre", False), ("Germinal centre", True)]
    area = query_image(project, "findByName('Follicle 1').ROI.getArea()")
    assert area == pytest.approx(expected_area, rel=0.1)
    assert "Germinal centre" not in query_image(project, f"findClassesAt({x}, {y})")


def test_clearing_all_annotations_is_no_correction(follicle_project):
    expected_ids = query_image(follicle_project, LIST_ANNOTATION_IDS)
    edit_image(follicle_project, "hierarchy.removeObjects(hierarchy.annotationObjects, true); 0")
    qulymph.annotate(follicle_project, redo=True)
    assert list_area_labels(follicle_project) == []
    assert query_image(follicle_project, LIST_ANNOTATION_IDS) == expected_ids


def test_own_class_is_taught_on_request_and_withdrawn_with_its_annotation(
    scripts, follicle_project, tmp_path
):
    code = """
        def necrosis = addSquare(800, 800, 200, 'Necrosis')
        assert Qulymph.analyse().corrections.areas == 0
        Qulymph.teachAreas([necrosis])
        assert Qulymph.analyse().corrections.areas == 1
        assert findClassesAt(900, 900).count('Necrosis') == 2
        removeObject(necrosis)
        assert Qulymph.analyse().corrections.areas == 0
        assert !findByClass('Necrosis')
        addObject(necrosis)
        addSquare(500, 500, 100, 'Mantle')
        assert Qulymph.analyse().corrections.areas == 2
    """
    run_assertions(follicle_project, tmp_path, code)
    assert list_area_labels(follicle_project) == [("Mantle", False), ("Necrosis", False)]


def test_edits_during_an_analysis_are_kept(scripts, follicle_project, tmp_path):
    code = """
        def image = getCurrentImageData()
        def reclassified = findByName('Follicle 1'), deleted = findByName('Follicle 2')
        def editAtImport = { stage, completedCount, totalCount ->
            if (stage.startsWith('Adding the results') && completedCount) {
                reclassified.classification = 'Neoplastic follicle'
                removeObject(deleted)
            }
        }
        new ImageSession(project: getProject(), entry: getProjectEntry(), findOpenImage: { image },
            redo: true, progress: editAtImport).analyse()
        assert findByName('Follicle 1').is(reclassified) && !findByName('Follicle 2')
    """
    run_assertions(follicle_project, tmp_path, code)
    assert list_area_labels(follicle_project) == [
        ("Germinal centre", True),
        ("Neoplastic follicle", False),
    ]


def test_selections_and_cell_labels_leave_compartments_unchanged(
    scripts, follicle_project, tmp_path
):
    code = """
        def listCompartmentIds = { hierarchy.annotationObjects.findAll { ObjectIds.isCompartment(it) }*.ID.toSet() }
        def countCorrected = { getDetectionObjects().count { it.measurements['Corrected'] } }
        def expectedIds = listCompartmentIds()
        def follicle = findByName('Follicle 1')
        Qulymph.analyse(selection: [follicle])
        assert listCompartmentIds() == expectedIds

        Qulymph.labelCells([follicle, findByName('Field 1')])
        assert countCorrected() == 0

        // In Selection mode, QuPath's tools reclassify every object under a click.
        ClassChangeLog.attach(getCurrentImageData()) { it.run() }
        def background = findByClass('Interfollicular')[0]
        background.classification = 'Tumor'
        def tool = Class.forName('qupath.lib.gui.viewer.tools.handlers.PointsToolEventHandler')
            .declaredConstructors[0].tap { accessible = true }.newInstance()
        hierarchy.fireObjectClassificationsChangedEvent(tool, [background])
        assert background.classification == 'Interfollicular'

        follicle.classification = 'CC'
        Qulymph.labelCells([follicle])
        int labelCount = countCorrected()
        2.times { assert Qulymph.analyse().corrections.areas == 0 }
        assert labelCount > 50 && countCorrected() == labelCount
        assert listCompartmentIds() == expectedIds

        Qulymph.removeResults()
        assert hierarchy.annotationObjects.isEmpty()
    """
    run_assertions(follicle_project, tmp_path, code)
    assert list_area_labels(follicle_project) == []
