"""Retraining keeps a model's subtypes, and changes nothing unless it succeeds."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from factories import add_corrections, run_expecting_error
from pyarrow import parquet

import qulymph
from qulymph.cells.segmenters.unet import SHIPPED_WEIGHTS, UnetSegmenter
from qulymph.data.synthetic.rendering import save_slide
from qulymph.progress import Stage
from qulymph.storage.settings import load_corrections

SMALL_TYPE = 0
LARGE_TYPE = 2
CROP_OFFSET_PX = 300
CROP_SIZE_PX = 540
SAMPLE_DIRECTORY = Path(__file__).parents[1] / "samples"


@pytest.fixture(scope="module")
def crop(pixels, tmp_path_factory):
    path = tmp_path_factory.mktemp("crop") / "crop.tif"
    window = slice(CROP_OFFSET_PX, CROP_OFFSET_PX + CROP_SIZE_PX)
    save_slide(path, pixels[window, window])
    return path


def sample_centres_px(node, cell_type, cell_count):
    """Return the centres of random cells of `cell_type`, in the crop's pixels."""
    centres_px = node.centres_um[node.cell_types == cell_type] / 0.5 - CROP_OFFSET_PX
    is_inside = ((centres_px > 20) & (centres_px < CROP_SIZE_PX - 20)).all(1)
    return np.random.default_rng(0).permutation(centres_px[is_inside])[:cell_count]


def read_model_state(output_directory):
    """Return the settings, which hold the current model and the history, and the model files."""
    directory = output_directory / "qulymph"
    paths = [*directory.glob("settings.json"), *directory.glob("models/**/*")]
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_retraining_an_external_model_keeps_its_probabilities(crop, node, model, tmp_path):
    add_corrections(tmp_path, crop, sample_centres_px(node, LARGE_TYPE, 20), "LBC")
    add_corrections(tmp_path, crop, sample_centres_px(node, SMALL_TYPE, 2), "Large (by shape)")
    expected = qulymph.annotate(crop, model=model, out=tmp_path)[0].summary
    assert expected["probabilities"]

    first = qulymph.retrain(crop, results=tmp_path, model=model)
    summary = first.results[0].summary
    assert summary["probabilities"] == expected["probabilities"]
    assert summary["cell_types"]["LBC"] > 1.5 * expected["cell_types"]["LBC"]
    # The training slides' medians appear only beside the cell types that they refer to.
    displayed, original = first.results[0].report.read_text("utf-8").split("subtype model types")
    assert 'class="median" title' in original and 'class="median" title' not in displayed

    weights = safetensors.numpy.load_file(SHIPPED_WEIGHTS)
    name = max(weights, key=lambda key: weights[key].size)
    weights[name] *= 0.9
    metadata = {"settings": UnetSegmenter().settings.to_json()}
    safetensors.numpy.save_file(weights, tmp_path / "w.safetensors", metadata)
    add_corrections(tmp_path, crop, sample_centres_px(node, SMALL_TYPE, 30)[2:], "RM")
    second = qulymph.retrain(crop, results=tmp_path, weights=tmp_path / "w.safetensors")
    summary = second.results[0].summary
    assert summary["made_by"]["settings"] != expected["made_by"]["settings"]
    assert summary["probabilities"] == expected["probabilities"]
    assert summary["cell_types"]["RM"] > 60

    qulymph.export(crop, tmp_path / "tables", results=tmp_path)
    patches = parquet.read_table(tmp_path / "tables/patches.parquet")
    assert np.sum(patches["Count: RM"]) == summary["cell_types"]["RM"]
    for subtype, score in expected["scores"].items():
        assert np.sum(patches[f"Attention: {subtype}"]) == pytest.approx(score, abs=1e-5)

    for previous_model in first.model.folder, model.resolve():
        assert qulymph.retrain(crop, results=tmp_path, back=True).model.folder == previous_model
    (second.model.folder / "graph-segmenter.safetensors").write_bytes(b"")
    assert "has changed" in run_expecting_error("annotate", crop, "--model", second.model.folder)


@pytest.mark.parametrize("version", ["0.2.0", "0.4.0"])
def test_retraining_a_released_model_keeps_its_graph_cell_classifier(version, tmp_path):
    with tarfile.open(SAMPLE_DIRECTORY / f"{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    slide = tmp_path / "slide.tif"
    results_directory = tmp_path / "results"
    positions_px = [
        (correction.x, correction.y)
        for correction in load_corrections(results_directory).list_active()
        if correction.label == "LBC"
    ]
    add_corrections(results_directory, slide, positions_px, "Renamed")
    expected = qulymph.annotate(slide, out=results_directory)[0].summary
    summary = qulymph.retrain(slide, results=results_directory).results[0].summary
    assert summary["scores"] == expected["scores"] != {}
    assert "LBC" not in summary["made_by"]["model"]["cell_types"]


def test_failed_retraining_changes_nothing(crop, node, model, tmp_path):
    arguments = "retrain", crop, "--results", tmp_path, "--model", model
    assert "No cell has a label" in run_expecting_error(*arguments)
    assert read_model_state(tmp_path) == {}
    add_corrections(tmp_path, crop, sample_centres_px(node, LARGE_TYPE, 20), "LBC")
    qulymph.retrain(crop, results=tmp_path)
    expected = read_model_state(tmp_path)
    assert json.loads(expected[tmp_path / "qulymph/settings.json"])["earlier"] == [None]

    assert "--recall" in run_expecting_error(*arguments, "--recall", "Unknown")
    assert "absent.csv" in run_expecting_error(*arguments, "--cohort", tmp_path / "absent.csv")
    for name in "ab":  # The table is valid, so the refit fails after the classifier is staged.
        (tmp_path / f"{name}.tif").write_text(name)
    (tmp_path / "cohort.csv").write_text("file,diagnosis\na.tif,A\nb.tif,B\n")
    error = run_expecting_error(*arguments, "--cohort", tmp_path / "cohort.csv", line_count=2)
    assert "a.tif" in error and "b.tif" in error
    assert read_model_state(tmp_path) == expected


def test_interrupted_retraining_restores_the_reclassified_slides(crop, node, tmp_path):
    slides = [crop, shutil.copy(crop, tmp_path / "copy.tif")]
    add_corrections(tmp_path, crop, sample_centres_px(node, LARGE_TYPE, 20), "LBC")
    qulymph.annotate(slides, out=tmp_path)
    expected_table = (tmp_path / "results.csv").read_bytes()

    def interrupt_after_first_slide(stage, done, total):
        if stage == Stage.SLIDES:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qulymph.retrain(slides, results=tmp_path, progress=interrupt_after_first_slide)
    assert read_model_state(tmp_path) == {}
    assert (tmp_path / "results.csv").read_bytes() == expected_table
    assert [result.skipped for result in qulymph.annotate(slides, out=tmp_path)] == [True, True]


def test_retraining_after_withdrawing_every_label_removes_the_learned_types(crop, node, tmp_path):
    expected = qulymph.annotate(crop, out=tmp_path)[0].summary["cell_types"]
    corrections = add_corrections(tmp_path, crop, sample_centres_px(node, LARGE_TYPE, 20), "LBC")
    first = qulymph.retrain(crop, results=tmp_path)
    qulymph.corrections(tmp_path, withdraw=[correction.id for correction in corrections])
    second = qulymph.retrain(crop, results=tmp_path)
    assert second.scores is None and second.results[0].summary["cell_types"] == expected
    assert "No cell has a label" in run_expecting_error("retrain", crop, "--results", tmp_path)

    shutil.rmtree(first.model.folder)
    expected_state = read_model_state(tmp_path)
    assert "model-1" in run_expecting_error("retrain", crop, "--results", tmp_path, "--back")
    assert read_model_state(tmp_path) == expected_state
