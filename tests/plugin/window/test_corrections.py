"""Reviewing cells, adding nuclei and retraining, through the menu."""

import pytest

from qulymph.cells.colours import CLASS_COLOURS
from qulymph.storage.settings import load_corrections

pytestmark = pytest.mark.qupath

HELPERS = """
    import javafx.event.Event
    import javafx.scene.input.MouseButton
    import javafx.scene.input.MouseEvent
    hierarchy = gui.imageData.hierarchy
    getSelectedCell = { runOnUi { hierarchy.selectionModel.selectedObject } }
    getCentre = { [it.ROI.centroidX, it.ROI.centroidY] }
    listAddedNuclei = { runOnUi { hierarchy.annotationObjects.findAll { ObjectIds.isUserCreated(it) } } }
    clickImage = { double x, double y ->
        runOnUi {
            gui.viewer.setDownsampleFactor(0.25)
            gui.viewer.setCenterPixelLocation(x, y)
            def point = gui.viewer.view.localToScene(gui.viewer.view.width / 2, gui.viewer.view.height / 2)
            Event.fireEvent(gui.viewer.view, new MouseEvent(MouseEvent.MOUSE_CLICKED, point.x, point.y, 0, 0,
                    MouseButton.PRIMARY, 1, false, false, false, false, false, false, false, false, false, true, null))
        }
        waitForIdle()
    }
    retrain = { fireMenuItem('Retrain from'); waitForIdle(); waitForWindow() }
"""


@pytest.fixture
def run_in_project(window, follicle_project):
    window.open_project(follicle_project)
    return lambda code, **variables: window.run(HELPERS + code, **variables)


def list_corrections(project):
    return load_corrections(project.parent).list_active()


def test_review_keys_label_reject_and_undo(run_in_project, follicle_project):
    outcome = run_in_project("""
        runOnUi { gui.overlayOptions.fillDetections = true }
        fireMenuItem('Review next')
        def review = waitForWindow('Not a cell')
        def outcome = [text: readText(review), isFilled: gui.overlayOptions.fillDetections]
        def cells = [KeyCode.DIGIT1, KeyCode.X, KeyCode.SPACE, KeyCode.DELETE].collect { key ->
            getSelectedCell().tap { pressKey(review, key) }
        }
        pressKey(review, KeyCode.BACK_SPACE)
        runOnUi { review.lookup('.text-field').with { text = 'Blast'; onAction.handle(null) } }
        def badCell = getSelectedCell()
        pressKey(review, KeyCode.B)
        waitForWindow('The outline is removed')
        clickImage(*getCentre(badCell))
        pressKey(review, KeyCode.SPACE)
        def presentCells = CellLabels.findCells(gui.imageData)
        outcome + [centres: (cells + badCell).collect(getCentre), nextText: readText(review),
                   isPresent: (cells + badCell).collect { it in presentCells }]
    """)
    assert "LBC (large B cell)" in outcome["text"]
    assert not outcome["isFilled"]
    assert outcome["isPresent"] == [True, False, True, True, False]
    assert "4 reviewed" in outcome["nextText"]
    corrections = list_corrections(follicle_project)
    assert len(corrections) == 5
    by_content = {(correction.source, correction.label): correction for correction in corrections}
    expected_cell_indices = {
        ("review", "LBC"): 0,
        ("not a cell", None): 1,
        ("review", "Blast"): 3,
        ("bad outline", None): 4,
        ("drawn", None): 4,
    }
    for content, index in expected_cell_indices.items():
        correction = by_content[content]
        assert [correction.x, correction.y] == pytest.approx(outcome["centres"][index], abs=4)
    assert tuple(by_content["review", "Blast"].colour) in CLASS_COLOURS


@pytest.mark.parametrize("menu_item", ["Retrain from", "Analyse this image"])
def test_review_confirmation_survives_an_import_and_a_running_task(
    menu_item, run_in_project, follicle_project
):
    script = """
        fireMenuItem('Review next')
        def review = waitForWindow('Not a cell')
        def cell = getSelectedCell()
        def confirmedClass = cell.classification
        pressKey(review, KeyCode.ENTER)
        // An import reclassifies an unedited cell in place.
        runOnUi { CellLabels.setSyncedClass(cell, PathClass.fromString('CC'), false) }
        def latch = new java.util.concurrent.CountDownLatch(1)
        runOnUi {
            BackgroundTask.start('Another task', { latch.await() }) {}
            def stage = review.scene.window
            stage.fireEvent(new javafx.stage.WindowEvent(stage, javafx.stage.WindowEvent.WINDOW_CLOSE_REQUEST))
        }
        latch.countDown()
        pressButton(waitForWindow('still working'), 'OK')
        waitForIdle()
        assert ReviewDialog.isOpen()
        fireMenuItem(menuItem)
        waitUntil { !ReviewDialog.isOpen() }
        waitForIdle()
        confirmedClass
    """
    confirmed_class = run_in_project(script, menuItem=menu_item)
    (correction,) = list_corrections(follicle_project)
    assert (correction.source, correction.label) == ("review", confirmed_class)


def test_clicked_nuclei_become_cells_unless_they_are_undone(run_in_project, follicle_project):
    outcome = run_in_project("""
        def cells = CellLabels.findCells(gui.imageData).findAll { it.classification.startsWith('Large') }
        def (added, undone, outlined) = [0.25, 0.5, 0.75].collect { cells[it * cells.size() as int] }
        runOnUi { hierarchy.removeObjects([added, undone], true) }
        fireMenuItem('Add missed nuclei')
        def dialog = waitForWindow('Click the middle')
        clickImage(*getCentre(outlined))
        def refusal = waitForWindow('outlined already')
        pressButton(refusal, 'OK')
        runOnUi { findNode(dialog, ComboBox).editor.text = 'lbc' }
        [added, undone].each { clickImage(*getCentre(it)) }
        pressButton(dialog, 'Undo')
        waitForIdle()
        pressButton(dialog, 'Close')
        clickImage(*getCentre(undone))
        fireMenuItem('Analyse this image')
        waitForIdle()
        def findClasses = { original -> CellLabels.findCells(gui.imageData).findAll {
            it.ROI.contains(*getCentre(original)) }*.classification }
        [added: findClasses(added), undone: findClasses(undone), annotationCount: listAddedNuclei().size(),
         areaRatio: listAddedNuclei()[0].ROI.getArea() / added.ROI.getArea()]
    """)
    assert (outcome["added"], outcome["undone"], outcome["annotationCount"]) == (["LBC"], [], 1)
    assert outcome["areaRatio"] == pytest.approx(1, abs=0.4)
    sources = sorted(correction.source for correction in list_corrections(follicle_project))
    assert sources == ["deleted", "deleted", "drawn"]


def test_retraining_shows_a_table_and_offers_the_weakest_class(run_in_project):
    outcome = run_in_project("""
        def cells = CellLabels.findCells(gui.imageData).shuffled(new Random(0))
        def labelled = [['Large', 'LBC', 30], ['Small', 'Lymphocyte', 30], ['Cleaved', 'CC', 2]].collectMany {
            type, name, count ->
            cells.findAll { it.classification.startsWith(type) }.take(count).each {
                it.pathClass = PathClass.fromString(name)
            }
        }
        cells.each { it.measurements['Mine'] = 1d }
        runOnUi { hierarchy.fireObjectClassificationsChangedEvent(this, labelled) }
        def result = retrain()
        def text = readText(result)
        pressButton(result, 'Review CC')
        waitForWindow('Not a cell')
        def newCells = CellLabels.findCells(gui.imageData)
        [text: text, lymphocyteCount: newCells.count { it.classification == 'Lymphocyte' },
         editedCount: newCells.count { ObjectIds.isEdited(it) },
         lostMeasurementCount: newCells.count { !it.measurements.containsKey('Mine') }]
    """)
    assert "Label next: CC. Not learned yet: label at least 1 more." in outcome["text"]
    assert "CC (centrocyte)\n2\nnot measured" in outcome["text"]
    assert "LBC (large B cell)\n30\n" in outcome["text"]
    assert outcome["lymphocyteCount"] > 1000
    assert (outcome["editedCount"], outcome["lostMeasurementCount"]) == (0, 0)
