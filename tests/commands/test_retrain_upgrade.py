"""Workspaces of 0.5 and earlier keep their segmenter until `retrain --upgrade` replaces it."""

import json
import shutil

import numpy as np
import pytest
import shapely
from factories import add_corrections, run_command, run_expecting_error
from qupath_helpers import run_in_image
from stored_samples import extract_archive

import qulymph
from qulymph.cells.segmenters.unet import LEGACY_WEIGHTS, SHIPPED_WEIGHTS
from qulymph.filesystem import compute_file_digest
from qulymph.progress import Stage
from qulymph.storage.settings import get_current_model, load_corrections, set_current_model

LEGACY_SETTINGS = compute_file_digest(LEGACY_WEIGHTS), "absolute"
CURRENT_SETTINGS = compute_file_digest(SHIPPED_WEIGHTS), "relative"


def get_cell_settings(result):
    settings = result.summary["made_by"]["settings"]
    return settings["segmenter"], settings["cell_rules"]


def get_pipeline_settings(workspace_directory):
    cell_models = qulymph.Pipeline.load(workspace_directory=workspace_directory).cell_models
    return cell_models.segmenter.identity, cell_models.cell_classifier.rules


def extract_results(archive_name, directory):
    """Return the sample's slide, its results directory and the summary that 0.5.0 wrote."""
    extract_archive(archive_name, directory)
    summary = json.loads((directory / "results/slide/summary.json").read_bytes())
    return directory / "slide.tif", directory / "results", summary


def test_results_without_a_model_are_kept_upgraded_and_reverted(tmp_path):
    slide, results_directory, stored = extract_results("no-model-0.5.0", tmp_path)
    assert stored["made_by"]["settings"]["segmenter"] == LEGACY_SETTINGS[0]
    output = run_command("annotate", slide, "--out", results_directory)
    assert "retrain --upgrade" in output.stderr
    (expected,) = qulymph.annotate(slide, out=results_directory)
    assert get_cell_settings(expected) == LEGACY_SETTINGS
    # CPUs round int8 differently.
    assert expected.summary["cell_types"] == pytest.approx(stored["cell_types"], abs=4, rel=0.03)
    assert get_cell_settings(qulymph.annotate(slide, out=tmp_path / "new")[0]) == CURRENT_SETTINGS

    corrections = qulymph.corrections(results_directory).active
    upgraded = qulymph.retrain(slide, results=results_directory, upgrade=True)
    (result,) = upgraded.results
    assert get_cell_settings(result) == CURRENT_SETTINGS
    assert qulymph.corrections(results_directory).active == corrections
    assert result.summary["corrections"]["labelled"] >= 24 - upgraded.unmatched_count >= 20
    assert set(upgraded.scores.classes) == {"LBC", "RM"}
    arguments = "retrain", slide, "--results", results_directory, "--upgrade"
    assert "already in use" in run_expecting_error(*arguments)

    (reverted,) = qulymph.retrain(slide, results=results_directory, back=True).results
    assert reverted.summary["made_by"]["key"] == expected.summary["made_by"]["key"]


def test_retraining_without_upgrade_keeps_the_legacy_segmenter(tmp_path):
    slide, results_directory, _ = extract_results("no-model-0.5.0", tmp_path)
    retraining = qulymph.retrain(slide, results=results_directory)
    assert get_cell_settings(retraining.results[0]) == LEGACY_SETTINGS
    assert retraining.unmatched_count is None

    set_current_model(results_directory, None)  # As "Use no model" does.
    assert get_pipeline_settings(results_directory) == CURRENT_SETTINGS


@pytest.mark.parametrize("removed_directory", ["slide", "qulymph"])
def test_either_results_or_corrections_identify_a_legacy_workspace(removed_directory, tmp_path):
    _, results_directory, _ = extract_results("no-model-0.5.0", tmp_path)
    shutil.rmtree(results_directory / removed_directory)
    assert get_pipeline_settings(results_directory) == LEGACY_SETTINGS


def test_merging_legacy_corrections_keeps_the_new_segmenter(tmp_path):
    _, results_directory, _ = extract_results("no-model-0.5.0", tmp_path)
    (tmp_path / "new").mkdir()
    assert qulymph.corrections(tmp_path / "new", merge=results_directory).merged_count == 25
    assert get_pipeline_settings(tmp_path / "new") == CURRENT_SETTINGS


def test_upgrade_needs_no_label_and_counts_corrections_without_a_nucleus(tmp_path):
    slide, results_directory, _ = extract_results("no-model-0.5.0", tmp_path)
    shutil.rmtree(results_directory / "qulymph")
    retraining = qulymph.retrain(slide, results=results_directory, upgrade=True)
    assert get_cell_settings(retraining.results[0]) == CURRENT_SETTINGS
    assert (retraining.scores, retraining.unmatched_count) == (None, 0)

    qulymph.retrain(slide, results=results_directory, back=True)
    with qulymph.open_slide(slide) as opened_slide:
        cells = qulymph.Pipeline.load().analyse_slide(opened_slide).load_cells()
        centres_px = cells.centres_um / opened_slide.mpp
        grid_px = np.mgrid[5:530:5, 5:260:5].reshape(2, -1).T
        points_um = shapely.points(grid_px * opened_slide.mpp)
    distances_um = shapely.distance(shapely.union_all(cells.to_polygons_um()), points_um)
    gap_px = grid_px[distances_um.argmax()]
    add_corrections(results_directory, slide, [centres_px[0], gap_px], "LBC")
    output = run_command("retrain", slide, "--results", results_directory, "--upgrade")
    assert "no nucleus for 1 of them" in output.stdout
    assert len(load_corrections(results_directory).list_active()) == 2


def test_upgrade_keeps_the_cells_of_a_subtype_classifier_that_is_not_refitted(tmp_path):
    slide, results_directory, _ = extract_results("0.5.0", tmp_path)
    (expected,) = qulymph.annotate(slide, out=results_directory)
    assert get_cell_settings(expected)[1] == "absolute"
    retraining = qulymph.retrain(slide, results=results_directory, upgrade=True)
    (result,) = retraining.results
    assert get_cell_settings(result) == CURRENT_SETTINGS
    assert result.summary["scores"] == expected.summary["scores"] != {}
    assert retraining.model.metadata.graph_cells.cell_rules == "absolute"


def test_interrupted_upgrade_restores_the_legacy_results(tmp_path):
    slide, results_directory, _ = extract_results("no-model-0.5.0", tmp_path)
    shutil.rmtree(results_directory / "qulymph")
    slides = [slide, shutil.copy(slide, tmp_path / "copy.tif")]
    qulymph.annotate(slides, out=results_directory)

    def interrupt_after_first_slide(stage, done, total):
        if stage == Stage.SLIDES:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qulymph.retrain(
            slides, results=results_directory, upgrade=True, progress=interrupt_after_first_slide
        )
    assert get_current_model(results_directory) is None
    for result in qulymph.annotate(slides, out=results_directory):
        assert result.skipped and get_cell_settings(result) == LEGACY_SETTINGS


@pytest.mark.qupath
def test_upgrading_a_stored_project_keeps_its_labels_and_objects(tmp_path):
    extract_archive("project-0.4.0", tmp_path)
    project = tmp_path / "project/project.qpproj"
    results = qulymph.retrain(project, upgrade=True).results
    assert [get_cell_settings(result) for result in results] == [CURRENT_SETTINGS] * 2
    names = run_in_image(project, "hierarchy.getAllObjects(false)*.name")
    assert (names.count("Look again"), names.count("Mine")) == (1, 1)
    count_labels = "cells.count { it.classification == 'LBC' && it.measurements['Corrected'] }"
    assert [run_in_image(project, count_labels, index) for index in (0, 1)] == [5, 5]
    results = qulymph.retrain(project, back=True).results
    assert [get_cell_settings(result) for result in results] == [LEGACY_SETTINGS] * 2
