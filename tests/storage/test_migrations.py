"""Every release must open all data that earlier ones stored. See CONTRIBUTING.md."""

import json

import pytest
from factories import run_expecting_error
from qupath_helpers import run_in_image
from stored_samples import SAMPLE_DIRECTORY, extract_archive, extract_release_sample

import qulymph
from qulymph.storage.models import open_model, save_model

RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in SAMPLE_DIRECTORY.glob("[0-9]*.xz"))
ARCHIVED_METHODS = (
    *("image", "graph", "hact", "concat", "pathomic", "mcat-g2i", "mcat-i2g", "mutual"),
    *("moe", "weg-moe", "cnn", "ensemble"),
)


def approximate_counts(cell_counts):
    """Allow for CPUs that round int8 differently."""
    return pytest.approx(cell_counts, abs=4, rel=0.03)


@pytest.mark.parametrize("version", RELEASES)
def test_release_sample_reproduces_its_recorded_results(version, tmp_path):
    slide_path, results_directory, model_directory = extract_release_sample(version, tmp_path)
    expected = json.loads((results_directory / "slide/summary.json").read_bytes())
    has_settings = (results_directory / "qulymph/settings.json").exists()
    model = None if has_settings else model_directory
    (result,) = qulymph.annotate(slide_path, model=model, out=results_directory)
    summary = result.summary
    assert summary["cell_types"] == approximate_counts(expected["cell_types"])
    assert summary["scores"] == pytest.approx(expected["scores"], rel=0.1)
    assert summary["made_by"]["model"]["key"] == expected["made_by"]["model"]["key"]
    if has_settings:
        assert summary["corrections"] == {"areas": 0} | expected["corrections"]
        assert len(qulymph.corrections(results_directory).areas) == summary["corrections"]["areas"]
        labels = {correction.label for correction in qulymph.corrections(results_directory).active}
        assert labels == {"LBC", "Réactive", None}


@pytest.fixture(scope="module")
def methods_sample(tmp_path_factory):
    directory = tmp_path_factory.mktemp("methods")
    extract_archive("methods-0.4.0", directory)
    return directory


@pytest.mark.xdist_group("methods_sample")
@pytest.mark.parametrize("method", ARCHIVED_METHODS)
def test_stored_model_of_each_method_gives_its_recorded_scores(method, methods_sample, tmp_path):
    expected = json.loads((methods_sample / "expected.json").read_bytes())[method]
    model_directory = methods_sample / "models" / method
    (result,) = qulymph.annotate(methods_sample / "slide.tif", model=model_directory, out=tmp_path)
    assert result.summary["cell_types"] == approximate_counts(expected["cell_types"])
    assert result.summary["scores"] == pytest.approx(expected["scores"], rel=0.1)


def test_stored_models_of_format_6_give_their_recorded_scores(tmp_path):
    extract_archive("methods-0.7.0", tmp_path)
    for method, expected in json.loads((tmp_path / "expected.json").read_bytes()).items():
        model_directory = tmp_path / "models" / method
        (result,) = qulymph.annotate(
            tmp_path / "slide.tif", model=model_directory, out=tmp_path / method
        )
        assert result.summary["scores"] == pytest.approx(expected["scores"], rel=0.1, abs=0.1)


@pytest.mark.xdist_group("methods_sample")
@pytest.mark.parametrize("method", ARCHIVED_METHODS)
def test_saving_a_stored_model_again_writes_the_same_names(method, methods_sample, tmp_path):
    model = open_model(methods_sample / "models" / method)
    saved = save_model(
        tmp_path / "model",
        model.load_cell_models("cpu"),
        model.metadata.training,
        is_synthetic=model.metadata.is_synthetic,
        subtype_classifier=model.load_subtype_classifier("cpu"),
        class_profiles=model.metadata.class_profiles,
    )
    for file in model.folder.glob("*.safetensors"):
        assert (saved.folder / file.name).read_bytes() == file.read_bytes(), file.name
    expected = json.loads((model.folder / "model.json").read_bytes())["card"]
    expected["recipe"] |= {"imported_features": None, "transmil": True}  # Added by format 6.
    actual = json.loads((saved.folder / "model.json").read_bytes())["card"]
    assert json.dumps(actual) == json.dumps(
        expected | {"graph_cells": None, "cell_rules": "absolute"}
    )


@pytest.mark.qupath
def test_stored_project_keeps_its_edited_deleted_and_unloaded_cells(tmp_path, monkeypatch):
    """The first image also has edits that were saved but not yet stored as corrections."""
    extract_archive("project-0.4.0", tmp_path)
    monkeypatch.setenv("QULYMPH_MOST_CELLS", "900")
    project = tmp_path / "project/project.qpproj"
    expected_summaries = json.loads((tmp_path / "expected.json").read_bytes())
    for result, expected in zip(qulymph.annotate(project), expected_summaries, strict=True):
        assert result.summary["corrections"] == {"areas": 0} | expected["corrections"]
        assert result.summary["cell_types"] == approximate_counts(expected["cell_types"])
    names = run_in_image(project, "hierarchy.getAllObjects(false)*.name")
    assert (names.count("Look again"), names.count("Mine")) == (1, 1)
    for index in 0, 1:
        assert run_in_image(project, "cells.count { it.classification == 'LBC' }", index) == 5


@pytest.mark.parametrize("pattern", ["model.json", "summary.json", "corrections/*.json"])
def test_newer_format_is_rejected_and_left_unchanged(pattern, tmp_path):
    slide_path, results_directory, _ = extract_release_sample("0.4.0", tmp_path)
    file = next(results_directory.rglob(pattern))
    text = json.dumps(json.loads(file.read_bytes()) | {"format": 99})
    file.write_text(text)
    error = run_expecting_error("annotate", slide_path, "--out", results_directory, "--redo")
    assert "newer qulymph" in error
    assert file.read_text() == text
