"""The panel in a real window: its next step, its heatmaps and its lists."""

import numpy as np
import pytest
from PIL import Image
from qupath_helpers import create_project

pytestmark = pytest.mark.qupath

PANEL_HELPERS = """
    fireMenuItem('Show the panel')
    def panel = findNode(gui.stage.scene.root, javafx.scene.Parent) { it.id == 'qulymph-panel' }
    def waitForText = { String text -> waitUntil { readText(panel).contains(text) }; readText(panel) }
    def chooseLayer = { String layer -> runOnUi { findNode(panel, ComboBox).value = layer } }
    def selectItem = { int index -> runOnUi { panel.lookup('#qulymph-items').selectionModel.select(index) } }
    def readSummary = { new ResultFiles(gui.imageData,
        ImageSession.getResultsDirectory(gui.project.getEntry(gui.imageData), gui.imageData)).summary }
    def countDrawnCells = { CellLabels.findCells(gui.imageData).count { gui.overlayOptions.showObjectPredicate.test(it) } }
"""
TISSUE_AREA = np.s_[250:550, 750:1050]
"""The rows and columns of a screenshot that show the middle of the slide."""


def run_in_panel(window, code, **variables):
    return window.run(PANEL_HELPERS + code, **variables)


def capture_tissue(window, path):
    window.save_screenshot(path)
    return np.asarray(Image.open(path).convert("RGB"), float)[TISSUE_AREA]


def test_next_steps_lead_from_no_project_to_counts(window, slide, tmp_path):
    run_in_panel(window, "waitForText('Create a project')")
    window.open_project(create_project(tmp_path / "project", [slide, slide]), None)
    code = """
        pressButton(panel, 'Open the first image')
        pressButton(panel, 'Analyse this image')
        [waitForText('Review cells'), readSummary()]
    """
    text, summary = run_in_panel(window, code)
    assert f"{summary['cells']:,.0f} cells in" in text
    assert f"{summary['cell_types']['Large (by shape)']:,.0f}" in text.splitlines()
    run_in_panel(window, "pressButton(panel, 'Skip'); waitForText('Enter diagnoses')")
    text = run_in_panel(window, "saveImage(); pressButton(panel, '>'); waitForText('Not analysed')")
    assert "Large (by shape)" not in text
    code = """
        pressButton(panel, 'Analyse this image'); waitForText('cells in'); waitForIdle()
        chooseLayer('Count: Large (by shape)')
        saveImage(); pressButton(panel, '<')
        waitForText('cells in')
    """
    assert "Count: Large (by shape)" in run_in_panel(window, code)


def test_heatmap_leaves_tissue_visible_and_nothing_when_off(window, follicle_project, tmp_path):
    window.open_project(follicle_project)
    run_in_panel(window, "waitForText('cells in'); pressButton(panel, 'Cells')")
    tissue = capture_tissue(window, tmp_path / "tissue.png")

    text = run_in_panel(window, "chooseLayer('Share: Large (by shape)'); waitForText('Opacity')")
    assert "Percentage of the cells nearby" in text
    tinted = capture_tissue(window, tmp_path / "tinted.png")
    assert np.abs(tinted - tissue).mean() > 15
    edges = [np.diff(image.mean(2)).ravel() for image in (tinted, tissue)]
    assert np.corrcoef(*edges)[0, 1] > 0.9

    run_in_panel(window, "runOnUi { findNode(panel, Slider).value /= 3 }")
    faint = capture_tissue(window, tmp_path / "faint.png")
    assert np.abs(faint - tissue).mean() == pytest.approx(np.abs(tinted - tissue).mean() / 3, 0.2)

    code = "runOnUi { findNode(panel, Slider).value *= 3 }; chooseLayer(''); countDrawnCells()"
    assert run_in_panel(window, code) > 0
    assert "Opacity" not in run_in_panel(window, "pressButton(panel, 'Cells'); readText(panel)")
    np.testing.assert_array_equal(capture_tissue(window, tmp_path / "off.png"), tissue)
    run_in_panel(window, "pressButton(panel, 'Cells')")


def test_clicking_an_item_shows_it_with_its_explanation(window, follicle_project):
    window.open_project(follicle_project)
    code = """
        waitForText('cells in')
        pressButton(panel, 'Follicles'); selectItem(1)
        def follicle = [text: readText(panel), x: gui.viewer.centerPixelX, isSelected: gui.viewer.selectedObject != null]
        pressButton(panel, 'Large cells'); selectItem(0)
        def isolatedCount = countDrawnCells()
        pressButton(panel, 'Back to the whole slide'); pressButton(panel, 'Regions')
        [follicle, isolatedCount, countDrawnCells(), readSummary()]
    """
    follicle, isolated_count, restored_count, summary = run_in_panel(window, code)
    expected = summary["follicles"][1]
    assert not follicle["isSelected"]
    assert expected["sentence"] in follicle["text"]
    assert follicle["x"] == pytest.approx(expected["x"], abs=expected["diameter_px"] / 4)
    assert (isolated_count, restored_count) == (0, summary["cells"])


def test_subtype_leads_to_its_attention_and_regions(window, model, tmp_path):
    window.open_project(create_project(tmp_path / "project", [model.parent / "held-out.tif"]))
    code = """
        chooseFile(path); fireMenuItem('Choose a model'); waitForIdle()
        pressButton(panel, 'Analyse this image')
        pressButton(panel, 'Show the evidence')
        selectItem(0)
        def result = [waitForText('Against'), findNode(panel, ComboBox).value, readSummary()]
        chooseLayer('')
        result
    """
    text, layer, summary = run_in_panel(window, code, path=model)
    subtype = summary["subtype"]
    assert f"{subtype}, {summary['probabilities'][subtype]:.0%}" in text
    assert layer == f"Attention: {subtype}"
    assert summary["regions"][0]["sentence"] in text
    assert "Here\nSlide\nTraining" in text
