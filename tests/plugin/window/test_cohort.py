"""The cohort table and the plans of Analyse project, Train and Measure, in QuPath's window."""

import pytest
from PIL import Image
from qupath_helpers import create_project

from qulymph.qupath.entries import read_entries
from qulymph.storage.models import open_model
from qulymph.storage.settings import get_current_model

pytestmark = pytest.mark.qupath

HELPERS = """
    def waitForCheck = { root -> findNode(root, Label) { it.id == 'status' && !it.text }; readText(root) }
    def findCell = { root, id -> findNode(root, TextField) { it.id == id } }
    def typeText = { root, id, text -> def field = findCell(root, id); runOnUi { field.requestFocus(); field.text = text } }
"""
FIELD_COUNT = 5


@pytest.fixture
def project(window, pixels, tmp_path):
    """An open project of photographs, which have no pixel size."""
    paths = [tmp_path / f"field {index}.png" for index in range(FIELD_COUNT)]
    for index, path in enumerate(paths):
        start = 300 + 40 * index
        Image.fromarray(pixels[start : start + 300, start : start + 300]).save(path)
    project = create_project(tmp_path / "project", paths)
    window.open_project(project)
    return project


def import_table(window, table_path, rows, button=""):
    table_path.write_text("\n".join(["File name;Diagnosis;Patient ID;Pixel size", *rows]))
    code = """
        fireMenuItem('Cohort table')
        def root = waitForWindow('Import a spreadsheet')
        chooseFile(path)
        pressButton(root, 'Import a spreadsheet')
        def question = button ? waitForWindow('differs from') : null
        def questionText = question ? readText(question) : ''
        if (question)
            pressButton(question, button)
        [questionText, waitForCheck(root)]
    """
    return window.run(HELPERS + code, timeout=60, path=table_path, button=button)


def test_typed_values_are_saved_and_survive_an_import(window, project, tmp_path):
    code = """
        fireMenuItem('Cohort table')
        def root = waitForWindow('Import a spreadsheet')
        def initialText = waitForCheck(root)
        typeText(root, 'diagnosis-0', 'MCL')
        pressKey(root, KeyCode.ENTER)
        assert runOnUi { root.scene.focusOwner.id } == 'diagnosis-1'
        typeText(root, 'mpp-0', '0,46')
        pressKey(root, KeyCode.ENTER)
        typeText(root, 'site-1', 'Bern')
        pressButton(root, 'Close')
        [initialText, gui.imageData.server.pixelCalibration.pixelWidthMicrons]
    """
    initial_text, open_image_mpp = window.run(HELPERS + code, timeout=60)
    assert "No pixel size: field 0.png, field 1.png" in initial_text
    first, second, *_ = read_entries(project)
    assert (first.metadata, second.metadata) == ({"diagnosis": "MCL"}, {"site": "Bern"})
    assert open_image_mpp == 0.46 and first.declared_mpp == (0.46, 0.46)

    rows = ["field 0.png;FL;H-01;0,5", "field 1;FL;H-1;0,5", "field 2;CLL;;40x"]
    question, text = import_table(window, tmp_path / "table.csv", rows, "Keep")
    assert "MCL in the project, FL in the spreadsheet" in question
    assert "H-01 and H-1 may be one patient" in text and "No case: field 2.png" in text
    assert "mpp '40x'" in window.run("readText(waitForWindow('Imported from'))", timeout=10)
    first, second, *_ = read_entries(project)
    assert first.metadata == {"diagnosis": "MCL", "case": "H-01"}
    assert second.metadata == {"diagnosis": "FL", "case": "H-1", "site": "Bern"}
    assert (first.declared_mpp, second.declared_mpp) == ((0.46, 0.46), (0.5, 0.5))


def test_import_before_the_first_check_asks_before_replacing_a_pixel_size(
    window, project, tmp_path
):
    table_path = tmp_path / "table.csv"
    table_path.write_text("file,mpp\nfield 0.png,0.25")
    code = """
        def latch = new java.util.concurrent.CountDownLatch(1)
        runOnUi {
            qupath.lib.scripting.QP.setPixelSizeMicrons(gui.imageData, 0.5, 0.5, null)
            BackgroundTask.start('Delaying the requests', { latch.await() }) {}
        }
        fireMenuItem('Cohort table')
        def root = waitForWindow('Import a spreadsheet')
        chooseFile(path)
        pressButton(root, 'Import a spreadsheet')
        fireMenuItem('Cohort table') // This supersedes the first check, as regaining the focus does.
        latch.countDown()
        readText(waitForWindow('differs from'))
    """
    question = window.run(code, timeout=30, path=table_path)
    assert "0.5 in the project, 0.25 in the spreadsheet" in question


def test_long_table_keeps_each_value_in_its_row(window, pixels, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(30)]
    for index, path in enumerate(paths):
        Image.fromarray(pixels[300 + index : 340 + index, 300:340]).save(path)
    project = create_project(tmp_path / "project", paths)
    window.open_project(project, image_index=None)
    code = """
        fireMenuItem('Cohort table')
        def root = waitForWindow('Import a spreadsheet')
        waitForCheck(root)
        typeText(root, 'mpp-2', '0.25')
        pressKey(root, KeyCode.ENTER)
        typeText(root, 'mpp-1', '0.5')
        pressButton(root, 'Fill')
        waitForCheck(root)
        typeText(root, 'site-0', 'Bern')
        def tableView = findNode(root, TableView)
        runOnUi { tableView.scrollTo(29); tableView.layout(); tableView.scrollTo(0); tableView.layout() }
        typeText(root, 'case-0', '')
        30.times { index ->
            runOnUi { root.scene.focusOwner.text = "P$index" }
            pressKey(root, KeyCode.ENTER)
        }
        pressButton(root, 'Close')
    """
    window.run(HELPERS + code, timeout=60)
    entries = read_entries(project)
    assert [entry.metadata.pop("case", "") for entry in entries] == [
        f"P{index}" for index in range(30)
    ]
    assert [entry.metadata for entry in entries] == [{"site": "Bern"}] + [{}] * 29
    expected_mpps = [None, (0.5, 0.5), (0.25, 0.25)] + [(0.5, 0.5)] * 27
    assert [entry.declared_mpp for entry in entries] == expected_mpps


def test_project_analysis_starts_once_images_with_errors_are_left_out(window, project):
    code = """
        runOnUi { qupath.lib.scripting.QP.setPixelSizeMicrons(gui.imageData, 0.5, 0.5, null) }
        fireMenuItem('Analyse project')
        def root = waitForWindow('Leave out')
        def blockedText = waitForCheck(root)
        assert findNode(root, Button) { it.text == 'Start' }.disabled
        pressButton(root, 'Leave out')
        def planText = waitForCheck(root)
        pressButton(root, 'Start')
        [blockedText, planText, readText(waitForWindow('images are analysed'))]
    """
    blocked_text, plan_text, summary = window.run(HELPERS + code, timeout=90)
    assert "No pixel size: field 1.png, field 2.png, field 3.png, field 4.png" in blocked_text
    assert "the cells of 1 image." in plan_text and "Time: under a minute" in plan_text
    assert "1 of 1 images are analysed" in summary
    assert [path.parts[-3] for path in project.parent.glob("data/*/qulymph/summary.json")] == ["1"]


def test_training_uses_the_ticked_images_and_shows_one_progress(window, project, tmp_path):
    rows = [f"field {index};{'AB'[index % 2]};P{index};0.5" for index in range(FIELD_COUNT)]
    import_table(window, tmp_path / "table.csv", rows)
    code = """
        fireMenuItem('Measure its accuracy')
        def measureRoot = waitForWindow('Learn from')
        def measureText = waitForCheck(measureRoot)
        pressButton(measureRoot, 'Cancel')
        fireMenuItem('Train a model')
        def root = waitForWindow('Learn from')
        waitForCheck(root)
        def checkBox = findNode(root, CheckBox) { it.parent.index == 4 }
        runOnUi { checkBox.fire() }
        def planText = waitForCheck(root)
        pressButton(root, 'Start')
        def progressRoot = waitForWindow('Training a subtype model')
        def bar = findNode(progressRoot, ProgressBar)
        def fractions = [], progressLines = [] as Set
        waitUntil {
            fractions << bar.progress
            progressLines.addAll(readText(progressRoot).readLines())
            !BackgroundTask.isBusy()
        }
        [measureText, planText, fractions, progressLines, readText(waitForWindow())]
    """
    measure_text, plan_text, fractions, progress_lines, message = window.run(
        HELPERS + code, timeout=150
    )
    assert "Error: Too few cases (B: 2 cases)" in measure_text
    assert "4 images (A: 2 cases; B: 2 cases)" in plan_text and "Time: " in plan_text
    assert fractions == sorted(fractions) and 0 <= fractions[0] < fractions[-1]
    assert any(line.startswith("Training: part") for line in progress_lines)
    assert "now uses it" in message
    assert open_model(get_current_model(project.parent)).metadata.training.slide_count == 4
