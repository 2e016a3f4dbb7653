"""The cohort table, the overall progress and a batch's summary, tested without a window."""

import json

import pytest
from PIL import Image
from qupath_helpers import create_project, run_in_image

from qulymph.qupath.entries import read_entries
from qulymph.qupath.jvm import load_java_class, load_plugin_class, to_java_path
from qulymph.reporting.explanation import TRAINING_SLIDE_NOTE

pytestmark = pytest.mark.qupath


def convert_to_java(value):
    """Return nested dictionaries and lists as the Java collections that Gson creates."""
    gson = load_java_class("qupath.lib.io.GsonTools").getInstance()
    return gson.fromJson(json.dumps(value), load_java_class("java.lang.Object"))


@pytest.fixture
def project(slide, pixels, tmp_path):
    Image.fromarray(pixels[:200, :200]).save(tmp_path / "field.png")
    return create_project(tmp_path / "project", [slide, tmp_path / "field.png"])


@pytest.fixture
def table(project):
    java_project = load_java_class("qupath.lib.projects.ProjectIO").loadProject(
        to_java_path(project).toFile(), load_java_class("java.awt.image.BufferedImage")
    )
    return load_plugin_class("CohortTable")(java_project)


def store_values(table, values_by_entry):
    table.storeValues(convert_to_java(values_by_entry))


def test_pixel_size_becomes_the_calibration_and_a_blank_restores_the_files(project, table):
    run_in_image(
        project,
        "hierarchy.addObject(PathObjects.createAnnotationObject("
        "ROIs.createRectangleROI(0, 0, 9, 9, null)))",
        index=1,
        save=True,
    )
    file_mpp = run_in_image(project, "image.server.pixelCalibration.pixelWidthMicrons")
    store_values(table, {"1": {"mpp": "0.31"}, "2": {"mpp": " 0,25 µm", "case": " 007 "}})
    first, second = read_entries(project)
    assert (first.declared_mpp, second.declared_mpp) == ((0.31, 0.31), (0.25, 0.25))
    assert second.metadata == {"case": "007"}
    code = "[image.server.pixelCalibration.pixelHeightMicrons, hierarchy.annotationObjects.size()]"
    assert run_in_image(project, code, index=1) == [0.25, 1]
    store_values(table, {"1": {"mpp": ""}, "2": {"mpp": "", "case": ""}})
    first, second = read_entries(project)
    assert (first.declared_mpp, second.declared_mpp) == ((file_mpp, file_mpp), None)
    assert second.metadata == {}


@pytest.mark.parametrize("text", ["40x", "0", "-1", "1.2.3"])
def test_invalid_pixel_size_stays_in_its_cell_until_it_is_corrected(project, table, text):
    store_values(table, {"2": {"mpp": text, "diagnosis": "FL"}})
    assert table.getValue(table.getProject().getImageList()[1], "mpp") == text
    (problem,) = table.listRejectedValues()
    assert f"'{text}' of field.png" in str(problem.message())
    entry = read_entries(project)[1]
    assert (entry.declared_mpp, entry.metadata) == (None, {"diagnosis": "FL"})
    store_values(table, {"2": {"mpp": ".5"}})
    assert [str(problem.message()) for problem in table.listRejectedValues()] == []


def test_import_reports_the_values_that_it_would_replace(project, table):
    table.getProject().getImageList()[0].getMetadata().put("Diagnosis ", "FL")
    store_values(table, {"1": {"case": "7", "mpp": "0.5"}})
    values = {"1": {"diagnosis": "MCL", "case": "7", "mpp": "0.500001", "site": "Bern"}}
    changes = table.listChanges(convert_to_java(values))
    assert [(change.oldText(), change.newText()) for change in changes] == [
        ("FL", "MCL"),
        ("", "Bern"),
    ]
    table.storeChanges(changes)
    assert read_entries(project)[0].metadata == {"Diagnosis ": "MCL", "case": "7", "site": "Bern"}


def test_queued_changes_skip_the_cells_that_were_edited_meanwhile(project, table):
    changes = table.listChanges(convert_to_java({"2": {"diagnosis": "FL", "site": "Bern"}}))
    store_values(table, {"2": {"diagnosis": "MCL"}})
    table.storeChanges(changes)
    assert read_entries(project)[1].metadata == {"diagnosis": "MCL", "site": "Bern"}


def create_progress(*step_seconds):
    steps = load_java_class("java.util.ArrayList")()
    for index, seconds in enumerate(step_seconds):
        steps.add(load_plugin_class("PlannedStep")(f"Step {index}", float(seconds)))
    return load_plugin_class("OverallProgress")(steps)


def test_overall_progress_weights_the_steps_by_their_duration():
    progress = create_progress(60, 540)
    assert progress.computeState(0.0, 0.0).remainingText() == "About 10 min left"
    progress.startStep(1, 60.0)
    state = progress.computeState(60.0, 0.0)
    assert (state.stepTitle(), state.fraction()) == ("Step 1", pytest.approx(0.1))
    assert progress.computeState(120.0, 3000.0).remainingText() == "About 50 min left"
    state = progress.computeState(900.0, 0.0)
    assert state.remainingText() == "Taking longer than estimated" and state.fraction() < 1


def test_overall_progress_adapts_to_a_slower_computer_without_moving_back():
    progress = create_progress(*[60] * 10)
    fractions = []
    for time in range(0, 901, 10):
        progress.startStep(time // 180, float(time))
        state = progress.computeState(float(time), 0.0)
        fractions.append(state.fraction())
    assert fractions == sorted(fractions) and fractions[-1] == pytest.approx(0.5, abs=0.1)
    assert state.remainingText() == "About 13 min left"


@pytest.mark.parametrize(
    ("seconds", "expected_text"),
    [
        (44, "under a minute"),
        (80, "about 1 min"),
        (1400, "about 25 min"),
        (5500, "about 1.5 hours"),
        (36500, "about 10 hours"),
    ],
)
def test_duration_is_rounded(seconds, expected_text):
    assert load_plugin_class("OverallProgress").formatDuration(float(seconds)) == expected_text


def test_summary_tallies_the_calls_and_gives_each_note_once():
    analysis = load_plugin_class("ProjectAnalysis")()
    shared = {"model_notes": ["It is synthetic."], "note": "It is synthetic. Already current."}
    for name, subtype in [("a", "FL"), ("b", "CLL"), ("c", "FL")]:
        analysis.addResult(name, convert_to_java(shared | {"subtype": subtype}))
    for name in "de":
        analysis.addResult(name, convert_to_java(shared | {"no_call": "Too little tissue."}))
    notes = [*shared["model_notes"], TRAINING_SLIDE_NOTE]
    analysis.addResult("t", convert_to_java({"subtype": "FL", "model_notes": notes}))
    assert not analysis.hasWarnings()
    analysis.addFailure("f: The disk is full.")
    assert analysis.hasWarnings()
    assert str(analysis.formatSummary()).split("\n\n") == [
        "6 of 7 images are analysed.",
        "Subtypes, for research only. CLL: 1; FL: 3; No call: 2. "
        "Calls on slides that the model was trained on: 1.",
        "d, e: No call. Too little tissue.",
        "Every image: It is synthetic.",
        f"t: {TRAINING_SLIDE_NOTE}",
        "f: The disk is full.",
    ]
