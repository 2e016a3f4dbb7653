"""Stored results, tables and corrections apply only while their inputs are unchanged."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import shapely
import tifffile
from factories import (
    add_corrections,
    compute_centroids,
    read_features,
    run_command,
    run_expecting_error,
)
from pyarrow import parquet

import qulymph
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.filesystem import create_directory_atomically
from qulymph.progress import Stage
from qulymph.runtime.executors import WorkerPool
from qulymph.slides.slide import EquivalentView, Frame, open_slide
from qulymph.storage.cache import compute_identity
from qulymph.storage.corrections import Correction
from qulymph.storage.identity import resolve_slide_identity
from qulymph.storage.settings import load_corrections


@pytest.fixture
def write_slide(pixels, tmp_path):
    """A function that writes a one-patch slide; `offset` shifts its content by that many rows."""

    def write_tiff(name, offset=0, mpp=0.5, **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        tags = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER", "metadata": None}
        rgb = pixels[400 + offset : 666 + offset, 400:666]
        tifffile.imwrite(path, rgb, tile=(128, 128), **tags, **options)
        return path

    return write_tiff


def read_rows(path, key_column):
    """Return the rows of a CSV file by their value in `key_column`."""
    with path.open(encoding="utf-8-sig") as table:
        return {row[key_column]: row for row in csv.DictReader(table)}


def count_labels(slide, output_directory):
    """Annotate `slide` and return the number of cells that corrections label."""
    return qulymph.annotate(slide, out=output_directory)[0].summary["corrections"]["labelled"]


def label_cells(slide, output_directory, count=5):
    """Annotate `slide` and label its first `count` cells."""
    (result,) = qulymph.annotate(slide, out=output_directory)
    positions_px = compute_centroids(read_features(result.folder, "cells*"))[:count]
    add_corrections(output_directory, slide, positions_px, "LBC")
    assert count_labels(slide, output_directory) == count


def measure_exported_mpp(slide, results_directory, output_directory):
    """Export `slide` and return the pixel size that its cells' coordinates imply."""
    qulymph.export(slide, output_directory, results=results_directory)
    cells = parquet.read_table(output_directory / "cells.parquet").to_pandas()
    return (cells.x_um / cells.x_px).median()


@pytest.mark.parametrize("name", ["cells-001.geojson.gz", "report.html", "summary.json"])
def test_corrupt_result_file_is_rewritten(name, write_slide, tmp_path):
    slide = write_slide("a.tif")
    path = qulymph.annotate(slide, out=tmp_path)[0].folder / name
    expected = path.read_bytes()
    corrupt = expected.replace(b'"cells": ', b'"cells": 9', 1) if path.suffix == ".json" else b"0"
    path.write_bytes(corrupt)
    assert not qulymph.annotate(slide, out=tmp_path)[0].skipped
    assert path.read_bytes() == expected
    assert qulymph.annotate(slide, out=tmp_path)[0].skipped


@pytest.mark.parametrize("change", ["reader", "precision", "code", "environment"])
def test_result_is_outdated_by_change_to_any_input(change, write_slide, tmp_path, monkeypatch):
    slide = write_slide("a.tif")
    qulymph.annotate(slide, out=tmp_path)
    segmented_tiles = []
    segment_tile = UnetSegmenter.segment_tile

    def record_tile(segmenter, padded_tile):
        segmented_tiles.append(padded_tile.tile)
        return segment_tile(segmenter, padded_tile)

    def open_with_newer_reader(*args, **kwargs):
        opened_slide = open_slide(*args, **kwargs)
        opened_slide.reader.version = ("newer",)
        return opened_slide

    monkeypatch.setattr(UnetSegmenter, "segment_tile", record_tile)
    if change == "reader":
        monkeypatch.setattr("qulymph.workspace.directory.open_slide", open_with_newer_reader)
    elif change == "precision":
        monkeypatch.setattr("qulymph.storage.cache.describe_runtime", lambda device: ("bfloat16",))
    elif change == "code":
        monkeypatch.setattr("qulymph.pipeline.provenance.get_code_version", lambda: "newer")
    else:
        monkeypatch.setenv("QULYMPH_ANY_STAIN", "1")
    assert not qulymph.annotate(slide, out=tmp_path)[0].skipped
    assert bool(segmented_tiles) == (change in ("reader", "precision"))


def test_slide_with_same_stem_does_not_use_or_replace_other_result(write_slide, tmp_path):
    first = write_slide("1/HE.tif")
    second = write_slide("2/HE.tif", 100)
    results_directory = tmp_path / "out"
    (result,) = qulymph.annotate(first, out=results_directory, mpp=0.4)
    message = run_expecting_error("annotate", second, "--out", results_directory)
    assert "results of another slide" in message
    assert json.loads((result.folder / "summary.json").read_bytes()) == result.summary
    exported_mpp = measure_exported_mpp(second, results_directory, tmp_path / "tables")
    assert exported_mpp == pytest.approx(0.5)
    moved_path = shutil.move(first, tmp_path / "HE.tif")
    assert qulymph.annotate(moved_path, out=results_directory, mpp=0.4)[0].skipped


@pytest.mark.parametrize(
    ("override", "new_mpp", "expected"), [(None, 0.4, 0.4), (0.45, 0.4, 0.4), (0.45, 0.5, 0.45)]
)
def test_stored_mpp_override_applies_until_declared_mpp_changes(
    override, new_mpp, expected, write_slide, tmp_path
):
    qulymph.annotate(write_slide("a.tif"), out=tmp_path, mpp=override)
    slide = write_slide("a.tif", mpp=new_mpp, description="edited")
    assert measure_exported_mpp(slide, tmp_path, tmp_path / "tables") == pytest.approx(expected)


def test_corrections_apply_to_edited_file_only_if_pixels_match(write_slide, tmp_path, caplog):
    slide = write_slide("a.tif", description="Jane Doe")
    label_cells(slide, tmp_path)
    original = shutil.copy(slide, tmp_path / "original.tif")
    ids = [correction.id for correction in qulymph.corrections(tmp_path).active]
    tifffile.tiffcomment(slide, "de-identified")
    recompressed = write_slide("b.tif", compression="jpeg", compressionargs={"level": 80})
    assert [count_labels(path, tmp_path) for path in (slide, original, recompressed)] == [5, 5, 5]
    assert [correction.id for correction in qulymph.corrections(tmp_path).active] == ids
    assert "do not apply" not in caplog.text
    assert count_labels(write_slide("a.tif", offset=30), tmp_path) == 0
    assert "5 corrections were made on another image named a.tif" in caplog.text


def test_exported_corrections_apply_to_deidentified_copy(write_slide, tmp_path):
    label_cells(write_slide("a.tif", description="Jane Doe"), tmp_path / "sender")
    qulymph.corrections(tmp_path / "sender", export=tmp_path / "labels.json")
    (tmp_path / "recipient").mkdir()
    qulymph.corrections(tmp_path / "recipient", merge=tmp_path / "labels.json")
    assert count_labels(write_slide("deidentified-17.tif"), tmp_path / "recipient") == 5


def test_corrections_in_equivalent_frame_are_translated_once(write_slide, tmp_path):
    store = load_corrections(tmp_path)
    view = EquivalentView(Frame(300, 300), "", (-10, -20))
    with open_slide(write_slide("a.tif")) as slide:
        old_identity = compute_identity(slide, view.frame, "")
        active = Correction(old_identity, "a", 40, 50, "CC", "point")
        withdrawn = Correction(old_identity, "a", 90, 50, "CC", "point")
        store.add([active, withdrawn])
        store.withdraw([withdrawn.id])
        slide.equivalent_views = [view]
        identity = resolve_slide_identity(store, slide)
        assert resolve_slide_identity(store, slide) == identity
    store = load_corrections(tmp_path)
    (translated,) = store.list_active()
    assert (translated.slide_identity, translated.x, translated.y) == (identity, 30, 30)
    assert [correction.x for correction in store.list_history(identity)] == [30, 80]


def test_tables_are_updated_by_later_runs_of_their_slides(write_slide, model, tmp_path):
    output_directory = tmp_path / "out"
    first = write_slide("a.tif")
    second = tmp_path / "b.tif"
    second.write_bytes(first.read_bytes()[:3000])
    (tmp_path / "new.csv").write_text("file,case\na.tif,P1\nb.tif,P1\n")
    with pytest.raises(qulymph.SlidesFailed):
        qulymph.annotate(tmp_path / "new.csv", model=model, out=output_directory)

    def read_statuses():
        rows = read_rows(output_directory / "results.csv", "slide")
        return [row["status"] for row in rows.values()]

    assert read_statuses() == ["analysed", "failed"]
    assert read_rows(output_directory / "cases.csv", "case")["P1"]["failed_slides"] == "1"
    qulymph.annotate(write_slide("b.tif", 100), model=model, out=output_directory)
    assert read_statuses() == ["current", "analysed"]
    assert read_rows(output_directory / "cases.csv", "case")["P1"]["failed_slides"] == "0"
    qulymph.annotate(write_slide("unrelated.tif", 50), out=output_directory)
    assert read_statuses() == ["current", "analysed"]
    qulymph.annotate(second, out=output_directory)
    assert read_statuses() == ["outdated", "analysed"]
    assert not (output_directory / "cases.csv").exists()


def test_interrupted_batch_leaves_no_stale_table(write_slide, tmp_path):
    slides = [write_slide("a.tif"), write_slide("b.tif", 100)]
    qulymph.annotate(slides, out=tmp_path)

    def raise_after_first_slide(stage, done, total):
        if stage == Stage.SLIDES and done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qulymph.annotate(slides, out=tmp_path, mpp=0.4, workers=1, progress=raise_after_first_slide)
    assert not (tmp_path / "results.csv").exists()


def test_failed_row_is_not_updated_by_other_slide_with_same_name(write_slide, tmp_path):
    valid_path = write_slide("A/x.tif")
    corrupt_path = tmp_path / "A/1.tif"
    corrupt_path.write_bytes(b"damaged")
    with pytest.raises(qulymph.SlidesFailed):
        qulymph.annotate([valid_path, corrupt_path], out=tmp_path / "out")
    qulymph.annotate(write_slide("B/1.tif", 100), out=tmp_path / "out")
    assert read_rows(tmp_path / "out/results.csv", "slide")["1.tif"]["status"] == "failed"


def test_worker_death_counts_as_failed_slide_of_its_case(write_slide, tmp_path, monkeypatch):
    write_slide("a.tif")
    (tmp_path / "new.csv").write_text("file,case\na.tif,P1\n")

    def report_worker_death(pool, jobs, cores_per_job, progress, on_worker_death):
        yield 0, on_worker_death(0, "its worker died")

    monkeypatch.setattr(WorkerPool, "run_jobs", report_worker_death)
    with pytest.raises(qulymph.SlidesFailed) as failure:
        qulymph.annotate(tmp_path / "new.csv", out=tmp_path / "out")
    (case,) = qulymph.case_results(failure.value.results)
    assert (case.case, case.failed_slides, case.subtype) == ("P1", 1, None)


def test_deidentified_copy_in_other_directory_reuses_results_directory(write_slide, tmp_path):
    label_cells(write_slide("raw/a.tif", description="Jane Doe"), tmp_path)
    assert count_labels(write_slide("deidentified/a.tif"), tmp_path) == 5


def test_retrain_keeps_regions_passed_to_annotate(write_slide, tmp_path):
    slide = write_slide("a.tif")
    label_cells(slide, tmp_path)
    regions_path = tmp_path / "regions.geojson"
    regions_path.write_text(shapely.to_geojson(shapely.box(0, 0, 150, 266)))
    (before,) = qulymph.annotate(slide, out=tmp_path, regions=regions_path)
    (after,) = qulymph.retrain(slide, results=tmp_path).results
    count_before = sum(before.summary["own_regions"][""]["cell_types"].values())
    count_after = sum(after.summary["own_regions"][""]["cell_types"].values())
    assert count_before == count_after > 50


def test_locked_output_file_leaves_previous_result_intact(write_slide, tmp_path, monkeypatch):
    slide = write_slide("a.tif")
    directory = qulymph.annotate(slide, out=tmp_path)[0].folder
    expected = {path: path.read_bytes() for path in directory.iterdir()}
    rename = Path.rename

    def rename_as_on_windows(path, target):
        if path == directory / "report.html":
            raise PermissionError(13, "The file is being used by another process")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_as_on_windows)
    message = run_expecting_error("annotate", slide, "--out", tmp_path, "--redo")
    assert "close it in other programs" in message
    assert {path: path.read_bytes() for path in directory.iterdir()} == expected


def test_targets_expand_wildcards_but_not_brackets(write_slide, tmp_path):
    for name in "lame[1].tif", "lame1.tif", "cas 1 .tif", "qulymph.tif":
        write_slide(f"slides/{name}")
    targets = [tmp_path / "slides" / name for name in ("lame[1].tif", "cas*", "qul?mph.tif")]
    assert run_command("annotate", *targets, "--out", tmp_path / "out").exit_code == 0
    directory_names = {path.parent.name for path in tmp_path.glob("out/*/summary.json")}
    assert directory_names == {"lame[1]", "cas 1", "qulymph_tif"}


@pytest.mark.parametrize("name", ["notes.txt", "metrics.json"])
def test_file_created_concurrently_in_output_directory_is_preserved(name, tmp_path):
    target = tmp_path / "out"

    def write_output():
        with create_directory_atomically(target) as directory:
            (directory / "metrics.json").write_text("generated")
            target.mkdir()
            (target / name).write_text("user content")

    if name == "metrics.json":
        with pytest.raises(qulymph.QulymphError, match="therefore in"):
            write_output()
    else:
        write_output()
    contents = sorted(path.read_text() for path in tmp_path.glob("out*/*"))
    assert contents == ["generated", "user content"]
