"""The results and error messages of `annotate` and `demo`."""

import csv
import json
import re
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from factories import (
    compute_centroids,
    parse_geometries,
    read_features,
    render_nuclei,
    run_command,
    run_expecting_error,
)
from PIL import Image
from pyarrow import parquet

import qulymph
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.data.synthetic.rendering import save_slide


def get_measurements(tiles, name):
    """Return the measurement `name` of each heatmap tile."""
    return np.array([tile["properties"]["measurements"][name] for tile in tiles])


def compute_cleaved_fraction(type_counts):
    """Return the fraction of cleaved cells in a summary's `cell_types`."""
    return type_counts["Cleaved (by shape)"] / sum(type_counts.values())


def count_graph_edges(slide_path):
    """Export the slide and return the number of edges in its cell graphs."""
    edges_path = qulymph.export(slide_path, slide_path.with_suffix(""))[2]
    return parquet.read_table(edges_path).num_rows


def truncate_file(path):
    """Delete the second half of a file."""
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_output_files_agree_with_summary(demo):
    summary = json.loads((demo.folder / "summary.json").read_bytes())
    cells = read_features(demo.folder, "cells*.geojson.gz")
    tiles = read_features(demo.folder, "heatmap*")
    type_names = [cell["properties"]["classification"]["name"] for cell in cells]
    assert summary == demo.summary
    assert summary["cells"] == len(cells)
    for name, count in summary["cell_types"].items():
        assert count == type_names.count(name) == get_measurements(tiles, f"Count: {name}").sum()
    exponential_sum = np.exp(list(summary["scores"].values())).sum()
    for name, score in summary["scores"].items():
        assert get_measurements(tiles, f"Attention: {name}").sum() == pytest.approx(score, abs=1e-9)
        assert summary["probabilities"][name] == pytest.approx(np.exp(score) / exponential_sum)
    assert shapely.is_valid(parse_geometries(read_features(demo.folder, "*.geojson*"))).all()


def test_demo_attention_locates_planted_lesion(demo):
    lesion_feature = json.loads((demo.folder.parents[1] / "held-out.lesion.geojson").read_bytes())
    (lesion,) = parse_geometries([lesion_feature])
    tiles = read_features(demo.folder, "heatmap.geojson")
    subtype = demo.summary["subtype"]
    assert subtype == "Synthetic follicular"
    top_indices = np.argsort(-get_measurements(tiles, "Attention: Synthetic follicular"))[:10]
    assert shapely.contains_xy(lesion, compute_centroids(tiles)[top_indices]).all()
    region = parse_geometries(read_features(demo.folder, "regions.geojson"))[0]
    assert region.intersection(lesion).area > 0.75 * region.area
    top_fraction = compute_cleaved_fraction(demo.summary["top_patches"][subtype]["cell_types"])
    assert top_fraction > 2 * compute_cleaved_fraction(demo.summary["cell_types"])


def test_command_and_python_function_give_same_summary(slide, model, tmp_path):
    assert run_command("annotate", slide, "--model", model, "--out", tmp_path / "a").exit_code == 0
    (result,) = qulymph.annotate(slide, model=model, out=tmp_path / "b")
    assert json.loads((tmp_path / "a/node/summary.json").read_bytes()) == result.summary


def test_annotate_without_model_reports_counts_and_hot_spots(slide, node, tmp_path):
    (result,) = qulymph.annotate(slide, out=tmp_path)
    assert "subtype" not in result.summary
    features = read_features(result.folder, "regions.geojson")
    top_region = parse_geometries(features)[0]
    x, y, radius = np.array(node.lesion_um) / 0.5
    assert top_region.centroid.distance(shapely.Point(x, y)) < radius
    for region, feature in zip(result.summary["regions"], features, strict=True):
        match = re.search(r"([\d,]+) are (.+), against ([\d,]+) in", region["sentence"])
        count = int(match[1].replace(",", ""))
        baseline_count = int(match[3].replace(",", ""))
        assert region["class"].endswith(match[2])
        assert count > baseline_count
        measured_count = feature["properties"]["measurements"]["Cells of the type"]
        assert count == pytest.approx(measured_count, 0.1)


def test_40x_slide_gives_same_patches_and_cells_as_20x(pixels, tmp_path):
    save_slide(tmp_path / "20x.tif", pixels[:700, :700])
    upsampled = cv2.resize(pixels[:700, :700], None, fx=2, fy=2, interpolation=cv2.INTER_LANCZOS4)
    save_slide(tmp_path / "40x.tif", upsampled, 0.25)
    result_20x, result_40x = qulymph.annotate(tmp_path, out=tmp_path / "out")
    assert result_40x.summary["cells"] == pytest.approx(result_20x.summary["cells"], rel=0.03)
    edge_count_20x = count_graph_edges(tmp_path / "20x.tif")
    assert count_graph_edges(tmp_path / "40x.tif") == pytest.approx(edge_count_20x, rel=0.06)
    assert edge_count_20x > 3 * result_20x.summary["cells"]
    centres_20x = compute_centroids(read_features(result_20x.folder, "heatmap*"))
    centres_40x = compute_centroids(read_features(result_40x.folder, "heatmap*"))
    assert centres_40x == pytest.approx(2 * centres_20x)


def test_moved_slide_is_segmented_again_only_with_redo(slide, tmp_path, monkeypatch):
    (first,) = qulymph.annotate(slide, out=tmp_path / "a")
    segmented_tiles = []
    segment_tile = UnetSegmenter.segment_tile

    def record_tile(segmenter, padded_tile):
        segmented_tiles.append(padded_tile.tile)
        return segment_tile(segmenter, padded_tile)

    monkeypatch.setattr(UnetSegmenter, "segment_tile", record_tile)
    moved_path = shutil.copy(slide, tmp_path / "node.tif")
    assert qulymph.annotate(moved_path, out=tmp_path / "a")[0].skipped
    (second,) = qulymph.annotate(moved_path, out=tmp_path / "b")
    assert second.summary["made_by"]["key"] == first.summary["made_by"]["key"]
    assert not segmented_tiles
    assert read_features(second.folder, "cells*") == read_features(first.folder, "cells*")
    assert not qulymph.annotate(moved_path, out=tmp_path / "a", redo=True)[0].skipped
    assert len(segmented_tiles) == len(set(segmented_tiles)) > 0


def test_corrupt_cache_entries_are_recomputed(pixels, tmp_path, home):
    save_slide(tmp_path / "a.tif", pixels[300:600, 300:601])
    existing_paths = set(home.rglob("*"))
    (first,) = qulymph.annotate(tmp_path / "a.tif", out=tmp_path / "a")
    new_paths = set(home.rglob("*")) - existing_paths
    entries = [path for path in new_paths if path.parent.parent.name == "analyses"]
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9] + b"123456789")
    assert qulymph.annotate(tmp_path / "a.tif", out=tmp_path / "b")[0].summary == first.summary


def test_changed_slide_replaces_generated_files_and_keeps_user_files(pixels, tmp_path):
    save_slide(tmp_path / "a.tif", pixels[300:600, 300:600])
    (first,) = qulymph.annotate(tmp_path / "a.tif", out=tmp_path)
    shutil.copy(first.folder / "cells-001.geojson.gz", first.folder / "cells-002.geojson.gz")
    user_file = first.folder / "cells-001-corrected.geojson.gz"
    user_file.write_text("user content")
    save_slide(tmp_path / "a.tif", pixels[300:500, 300:600])
    (second,) = qulymph.annotate(tmp_path / "a.tif", out=tmp_path)
    assert len(read_features(second.folder, "cells-00?.*")) == second.summary["cells"]
    assert second.summary["cells"] < first.summary["cells"]
    assert user_file.read_text() == "user content"


@pytest.mark.parametrize(("nucleus_count", "reason"), [(0, "No tissue"), (99, "100 cells")])
def test_insufficient_tissue_gives_result_with_no_call(model, tmp_path, nucleus_count, reason):
    if nucleus_count:
        positions_px = (np.argwhere(np.ones((10, 10))) * 25 + 20)[:nucleus_count]
        rgb = render_nuclei((266, 266), positions_px)
    else:
        rgb = np.full((300, 300, 3), 244, np.uint8)
    save_slide(tmp_path / "a.tif", rgb)
    command = run_command("annotate", tmp_path / "a.tif", "--model", model, "--out", tmp_path)
    assert command.exit_code == 0
    summary = json.loads((tmp_path / "a/summary.json").read_bytes())
    assert summary["subtype"] is None
    assert reason in summary["no_call"]
    assert summary["cells"] == len(read_features(tmp_path / "a", "cells*")) == nucleus_count


def test_synthetic_model_makes_no_call_on_slide_not_marked_synthetic(model, pixels, tmp_path):
    Image.fromarray(pixels[200:800, 200:800]).save(tmp_path / "a.png")
    (result,) = qulymph.annotate(tmp_path / "a.png", model=model, mpp=0.5, out=tmp_path)
    assert result.summary["subtype"] is None
    assert not result.summary["probabilities"]
    assert "synthetic" in result.summary["no_call"]
    assert result.summary["cells"] > 500


def write_truncated_tiff(path, rgb):
    """Write the first half of a slide."""
    save_slide(path, rgb)
    truncate_file(path)


def write_truncated_image(path, rgb):
    """Write the first half of an image in the format of the path's suffix."""
    Image.fromarray(rgb).save(path)
    truncate_file(path)


# By file name: a function that writes the file, and the expected part of the error message.
INVALID_FILES = {
    "missing.tif": (lambda path, rgb: None, "does not exist"),
    "empty.svs": (lambda path, rgb: path.touch(), "damaged"),
    "partial.tif": (write_truncated_tiff, "truncated"),
    "partial.jpg": (write_truncated_image, "truncated"),
    "uncalibrated.tif": (tifffile.imwrite, "--mpp"),
    "uncalibrated.png": (lambda path, rgb: Image.fromarray(rgb).save(path), "--mpp"),
    "coarse.tif": (lambda path, rgb: save_slide(path, rgb, 2.0), "20x or 40x"),
    "grey.png": (lambda path, rgb: Image.fromarray(rgb[..., 0]).save(path), "colour"),
    "uint16.tif": (lambda path, rgb: tifffile.imwrite(path, rgb.astype("u2")), "8-bit"),
    "cmyk.tif": (lambda path, rgb: Image.fromarray(rgb).convert("CMYK").save(path), "colour"),
    "pages.tif": (lambda path, rgb: tifffile.imwrite(path, np.stack([rgb, rgb])), "layout"),
    "notes.pdf": (lambda path, rgb: path.touch(), "format"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_gives_one_error_line_and_no_output(name, pixels, tmp_path):
    write_file, expected_message = INVALID_FILES[name]
    write_file(tmp_path / name, pixels)
    message = run_expecting_error("annotate", tmp_path / name, "--out", tmp_path / "out")
    assert name in message
    assert expected_message in message
    assert not list((tmp_path / "out").rglob("*"))


def test_corrupt_tile_found_during_analysis_leaves_no_output(slide, tmp_path):
    with tifffile.TiffFile(slide) as tiff:
        offset = tiff.pages[0].dataoffsets[12]
    content = bytearray(slide.read_bytes())
    content[offset : offset + 800] = bytes(800)
    (tmp_path / "a.tif").write_bytes(content)
    message = run_expecting_error("annotate", tmp_path / "a.tif", "--out", tmp_path / "out")
    assert "damaged" in message
    assert not list((tmp_path / "out").rglob("*"))


def test_batch_continues_after_failure_and_escapes_slide_names(pixels, tmp_path):
    names = ["=1+1.tif", "b.tif", "c & 'ü' [red].TIF"]
    for name in names:
        save_slide(tmp_path / name, pixels[300:600, 300:600])
    truncate_file(tmp_path / "b.tif")
    assert "b.tif" in run_expecting_error("annotate", tmp_path, "--out", tmp_path / "out")
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as table:
        rows = [(row["slide"], row["status"]) for row in csv.DictReader(table)]
    assert rows == [("'=1+1.tif", "analysed"), ("b.tif", "failed"), (names[2], "analysed")]
    report_path = tmp_path / "out" / names[2].removesuffix(".TIF") / "report.html"
    assert "c &amp; &#39;ü" in report_path.read_text("utf-8")


def test_slides_with_same_stem_are_rejected(tmp_path):
    assert "share" in run_expecting_error("annotate", tmp_path / "a/x.svs", tmp_path / "b/X.tif")


def test_annotate_uses_no_network_java_or_telemetry(slide, model, tmp_path):
    script = """if True:
        import sys
        events = []
        network_events = "socket.connect", "socket.getaddrinfo"
        sys.addaudithook(lambda event, _: event in network_events and events.append(event))
        import qulymph
        assert not {"torch", "numpy"} & set(sys.modules)
        qulymph.annotate(sys.argv[1], model=sys.argv[2], out=sys.argv[3], redo=True)
        assert not events
        assert "jpype" not in sys.modules
        assert not sys.modules["openvino_telemetry"]
    """
    assert subprocess.run([sys.executable, "-c", script, slide, model, tmp_path]).returncode == 0


def test_real_lymphoma_image_has_plausible_cell_density(data, tmp_path):
    (result,) = qulymph.annotate(data / "nia_full/CLL/sj-03-2810_002.jpg", mpp=0.5, out=tmp_path)
    assert result.summary["tissue_mm2"] == pytest.approx(1388 * 1040 / 4e6, rel=0.05)
    assert 10_000 < result.summary["cells"] / result.summary["tissue_mm2"] < 40_000
    assert shapely.is_valid(parse_geometries(read_features(result.folder, "*.geojson*"))).all()
