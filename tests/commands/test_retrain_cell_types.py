"""Retraining the cell classifier from corrections."""

from dataclasses import replace

import pytest
from correction_helpers import (
    LARGE,
    SMALL,
    SPINDLE,
    read_classified_cells,
    sample_positions_px,
    write_seam_slide,
)
from factories import add_corrections, run_expecting_error
from scipy.spatial import KDTree

import qulymph
from qulymph.data.synthetic.rendering import SYNTHETIC_MPP, save_slide
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import ANALYSIS_MPP
from qulymph.storage.models import open_model, save_with_cell_models


def test_one_labelled_class_relabels_only_similar_cells_without_reading_tiles(
    slide, node, tmp_path, monkeypatch
):
    centroids, initial_names = read_classified_cells(qulymph.annotate(slide, out=tmp_path)[0])
    _, nucleus_indices = KDTree(node.centres_um).query(centroids * SYNTHETIC_MPP)
    is_large = node.cell_types[nucleus_indices] == LARGE
    add_corrections(tmp_path, slide, sample_positions_px(node, LARGE, 40), "Blast")
    add_corrections(tmp_path, slide, sample_positions_px(node, SMALL, 1), "Lone")
    qulymph.annotate(slide, out=tmp_path)  # Reads the slide's fingerprint, once.
    requested_mpps = []
    read_region = Slide.read_region

    def record_read(slide, x, y, width, height, mpp):
        requested_mpps.append(mpp)
        return read_region(slide, x, y, width, height, mpp)

    monkeypatch.setattr(Slide, "read_region", record_read)
    outcome = qulymph.retrain(slide, results=tmp_path)
    assert ANALYSIS_MPP not in requested_mpps  # Only the report's pictures are read.
    _, class_names = read_classified_cells(outcome.results[0])
    assert (class_names[is_large] == "Blast").mean() > 0.8
    assert (class_names == initial_names)[~is_large].mean() > 0.99
    assert (class_names == "Lone").sum() == 1
    assert outcome.scores.classes["Blast"]["recall_after"] > 0.7
    assert qulymph.annotate(slide, out=tmp_path)[0].skipped

    (reverted,) = qulymph.retrain(slide, results=tmp_path, back=True).results
    assert reverted.summary["cell_types"]["Blast"] == pytest.approx(40, abs=2)
    error = run_expecting_error("retrain", slide, "--results", tmp_path, "--back")
    assert "no earlier model" in error


def test_labels_override_the_classifier_and_inherited_stages_still_apply(slide, node, tmp_path):
    other_directory = tmp_path / "other"
    for cell_type, label in (LARGE, "LBC"), (SMALL, "RM"):
        add_corrections(other_directory, slide, sample_positions_px(node, cell_type, 60), label)
    inherited = qulymph.retrain(slide, results=other_directory)
    outlier_position = sample_positions_px(node, SMALL, 1)
    add_corrections(tmp_path, slide, sample_positions_px(node, SPINDLE, 20), "Stroma")
    add_corrections(tmp_path, slide, outlier_position, "LBC")
    (result,) = qulymph.retrain(slide, results=tmp_path, model=inherited.model.folder).results
    centroids, class_names = read_classified_cells(result)
    _, outlier_index = KDTree(centroids).query(outlier_position)
    assert class_names[outlier_index] == "LBC"
    assert (class_names == "Stroma").sum() > 20
    expected_count = inherited.results[0].summary["cell_types"]["RM"]
    assert (class_names == "RM").sum() == pytest.approx(expected_count, 0.05)


def test_retrain_rejects_too_few_labels_and_unknown_recall_classes(tmp_path):
    slide_path = write_seam_slide(tmp_path / "seam.tif")
    arguments = "retrain", slide_path, "--results", tmp_path
    assert "No cell has a label" in run_expecting_error(*arguments)
    add_corrections(tmp_path, slide_path, [(500, 100)], "CC")
    assert "3 labelled cells" in run_expecting_error(*arguments)
    assert "--recall" in run_expecting_error(*arguments, "--recall", "CCC")
    assert not (tmp_path / "qulymph/models").exists()


def test_retrain_with_a_cohort_refits_the_subtype_classifier(slide, node, model, tmp_path):
    cohort_table = model.parent / "cohort.csv"
    original = open_model(model)
    # The table lists slides, so the refitted model must replace this bag type.
    training = replace(original.metadata.training, bag_type="cores")
    cell_models = original.load_cell_models("cpu")
    compartments = original.load_compartments()
    base = save_with_cell_models(tmp_path / "base", original, cell_models, compartments, training)
    add_corrections(tmp_path, slide, sample_positions_px(node, LARGE, 40), "LBC")
    (initial_result,) = qulymph.annotate(slide, model=base.folder, out=tmp_path)
    assert initial_result.summary["subtype"] == "Synthetic diffuse"
    assert "--model" in run_expecting_error("retrain", slide, "--results", tmp_path)

    outcome = qulymph.retrain(slide, results=tmp_path, model=base.folder, cohort=cohort_table)
    assert outcome.model.metadata.training.bag_type == "slides"
    assert outcome.model.metadata.graph_cells is None
    summary = outcome.results[0].summary
    assert summary["subtype"] == "Synthetic diffuse"
    assert summary["top_patches"]["Synthetic diffuse"]["cell_types"]["LBC"] > 40
    assert [path.name for path in (tmp_path / "qulymph/models").iterdir()] == ["model-1"]
    reverted = qulymph.retrain(slide, results=tmp_path, back=True)
    assert reverted.model.folder == base.folder.resolve()


def test_retrain_with_resnet34_features_stores_the_cell_encoder(pixels, node, tmp_path):
    slide_path = tmp_path / "crop.tif"
    save_slide(slide_path, pixels[:400, :400])
    is_small_in_crop = (node.cell_types == SMALL) & (node.centres_um < 190).all(1)
    positions_px = node.centres_um[is_small_in_crop] / SYNTHETIC_MPP
    add_corrections(tmp_path, slide_path, positions_px[::5], "RM")
    outcome = qulymph.retrain(slide_path, results=tmp_path, features="resnet34")
    assert "resnet34" in outcome.model.metadata.cell_encoder["hub_id"]
    assert outcome.results[0].summary["cell_types"]["RM"] > 0.5 * len(positions_px)
