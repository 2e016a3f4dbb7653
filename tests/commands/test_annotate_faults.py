"""After a system fault, `annotate` gives a clear error or a correct result, and loses no data."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from factories import add_corrections, read_features
from PIL import Image

import qulymph
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.data.synthetic.rendering import save_slide
from qulymph.progress import Stage
from qulymph.runtime.inference import compile_openvino_network

TIMEOUT_SECONDS = 300
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's rlimits and signals")


def build_command(*arguments, setup_code=""):
    """Return the argv of a process that executes `setup_code` and then the command line."""
    code = f"{setup_code}\nfrom qulymph.cli.main import main\nmain()"
    return [sys.executable, "-c", code, *map(str, arguments)]


def run_with_rlimit(resource_name, limit, *arguments):
    """Run a command that must fail without a traceback under an rlimit, and return its stderr."""
    setup_code = (
        f"import resource; resource.setrlimit(resource.RLIMIT_{resource_name}, ({limit}, {limit}))"
    )
    command = build_command(*arguments, setup_code=setup_code)
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    return process.stderr


def read_files(directory):
    """Return the content of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_strip_slide(pixels, path, row_offset):
    """Write a slide of ten small tiles. A unique `row_offset` ensures that none is cached."""
    save_slide(path, np.tile(pixels[500 + row_offset : 560 + row_offset, 28:1092], (1, 10, 1)))
    return path


@linux_only
def test_full_disk_leaves_previous_results_and_corrections_intact(slide, tmp_path):
    add_corrections(tmp_path, slide, [(500, 500)], "LBC")
    qulymph.annotate(slide, out=tmp_path)
    add_corrections(tmp_path, slide, [(600, 600)], "CC")
    expected = read_files(tmp_path)
    assert "has room" in run_with_rlimit("FSIZE", 60_000, "annotate", slide, "--out", tmp_path)
    export_arguments = ["corrections", tmp_path, "--export", tmp_path / "a.json"]
    assert "has room" in run_with_rlimit("FSIZE", 100, *export_arguments)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize(("fault", "row_offset"), [("deleted", 8), ("overwritten", 14)])
def test_slide_changed_during_analysis_fails_without_corrupting_cache(
    fault, row_offset, pixels, tmp_path
):
    if fault == "deleted" and os.name == "nt":
        pytest.skip("Windows cannot delete an open file")
    original = write_strip_slide(pixels, tmp_path / "original.tif", row_offset)
    slide = shutil.copy(original, tmp_path / "a.tif")

    def update_slide(stage, done, total):
        if stage != Stage.NUCLEUS_DETECTION or done > 0:
            return
        if fault == "deleted":
            slide.unlink()
        else:
            save_slide(slide, pixels[::-1])

    with pytest.raises(qulymph.SlidesFailed, match=r"a\.tif vanished or changed"):
        qulymph.annotate(slide, out=tmp_path / "out", progress=update_slide)
    assert not list((tmp_path / "out").iterdir())
    assert qulymph.annotate(original, out=tmp_path / "out")[0].summary["cells"] > 1000


@linux_only
def test_sigint_leaves_no_partial_output(pixels, tmp_path):
    slide = write_strip_slide(pixels, tmp_path / "a.tif", 30)
    output_directory = tmp_path / "out"
    setup_code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = build_command("annotate", slide, "--out", output_directory, setup_code=setup_code)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(Stage.NUCLEUS_DETECTION in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        lines = [line.strip() for line in process.stderr if Stage.NUCLEUS_DETECTION not in line]
        assert list(filter(None, lines)) == ["Aborted!"]
    assert process.returncode == 1
    assert not list(output_directory.iterdir())
    assert qulymph.annotate(slide, out=output_directory)[0].summary["cells"] > 1000


def test_concurrent_runs_into_one_directory_leave_consistent_result(pixels, tmp_path):
    slide = tmp_path / "a.tif"
    save_slide(slide, pixels[303:700, 305:700])
    commands = [
        build_command("annotate", slide, "--out", tmp_path, "--mpp", mpp) for mpp in (0.5, 0.5, 0.3)
    ]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(subprocess.call, commands)) == [0, 0, 0]
    summary = json.loads((tmp_path / "a/summary.json").read_bytes())
    tiles = read_features(tmp_path / "a", "heatmap*")
    tile_counts = [sum(tile["properties"]["measurements"].values()) for tile in tiles]
    assert len(read_features(tmp_path / "a", "cells*")) == summary["cells"]
    assert sum(tile_counts) == summary["cells"]


def test_corrupt_cached_network_is_converted_again(pixels, tmp_path, monkeypatch):
    import torch

    class MeanColourNetwork(torch.nn.Linear):
        def forward(self, rgb):
            return (super().forward(rgb.float().mean((1, 2))),)

    monkeypatch.setenv("QULYMPH_HOME", str(tmp_path))
    module = MeanColourNetwork(3, 50)
    rgb = pixels[None, :16, :16]
    expected = compile_openvino_network(lambda: module, "mean", 16)(rgb)
    (weights_path,) = tmp_path.rglob("*.bin")
    weights_path.write_bytes(bytes(weights_path.stat().st_size))
    assert np.array_equal(compile_openvino_network(lambda: module, "mean", 16)(rgb), expected)
    assert qulymph.cache().items["networks"] == 1
    assert qulymph.cache(clear=True).items["networks"] == 0


def allocate_with_numpy():
    """Request an impossible allocation from NumPy."""
    np.empty(2**50)


def allocate_with_opencv():
    """Request an impossible allocation from OpenCV."""
    cv2.resize(np.zeros((2, 2, 4)), (2**23, 2**23))


def allocate_with_torch():
    """Request an impossible allocation from torch."""
    import torch

    torch.empty(2**50)


@pytest.mark.parametrize(
    "allocate", [allocate_with_numpy, allocate_with_opencv, allocate_with_torch]
)
def test_failed_allocation_is_reported_as_out_of_memory(allocate, slide, tmp_path, monkeypatch):
    monkeypatch.setattr(UnetSegmenter, "segment_tile", lambda *_: allocate())
    with pytest.raises(qulymph.SlidesFailed, match=r"not enough memory for node\.tif"):
        qulymph.annotate(slide, out=tmp_path, mpp=0.51)


def write_huge_png(path):
    """Write a small file that decodes to 196 million pixels."""
    Image.new("1", (14_000, 14_000)).save(path)


def write_tiff_with_false_size(path, size_px, **layout):
    """Write a 32 x 32 TIFF whose header declares `size_px` square."""
    rgb = np.zeros((32, 32, 3), np.uint8)
    tifffile.imwrite(path, rgb, compression="zlib", metadata=None, **layout)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tags = tiff.pages[0].tags
        for name in "ImageWidth", "ImageLength", "RowsPerStrip":
            if name in tags:
                tags[name].overwrite(size_px, dtype="I")


def write_wide_tiff(path):
    """Write a valid TIFF that is 2,048,000 pixels wide."""
    tiles = iter([imagecodecs.zlib_encode(bytes(256 * 256 * 3))] * 8000)
    layout = {"shape": (256, 256 * 8000, 3), "dtype": "u1", "tile": (256, 256), "metadata": None}
    tifffile.imwrite(path, tiles, compression="zlib", **layout)


def write_zipped_zeros(path, member_name, megabytes):
    """Write a ZIP archive with one member of `megabytes` of zeros."""
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(member_name, "w") as member,
    ):
        for _ in range(megabytes):
            member.write(bytes(10**6))


# By file name: a function that writes the file, and the expected part of the error message.
OVERSIZED_FILES = {
    "a.png": (write_huge_png, "170,000,000 pixels"),
    "strip.tif": (lambda path: write_tiff_with_false_size(path, 100_000), "170,000,000 pixels"),
    "wide.tif": (write_wide_tiff, "1,000,000 pixels"),
    "tiled.tif": (
        lambda path: write_tiff_with_false_size(path, 2_000_000, tile=(32, 32)),
        "truncated",
    ),
    "a.csv": (lambda path: path.write_text("file,case\n" + "a.tif,1\n" * 100_001), "100,000 rows"),
    "a.xlsx": (lambda path: write_zipped_zeros(path, "xl/workbook.xml", 60), "50 MB"),
    "a.zip": (lambda path: write_zipped_zeros(path, "a.geojson", 501), "500 MB"),
}


@linux_only
@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_oversized_input_is_rejected_within_two_gigabytes(name, slide, tmp_path):
    write_file, expected_message = OVERSIZED_FILES[name]
    path = tmp_path / name
    write_file(path)
    arguments = [slide, "--regions", path] if name == "a.zip" else [path, "--mpp", 0.5]
    stderr = run_with_rlimit("DATA", 2 * 10**9, "annotate", *arguments, "--out", tmp_path / "out")
    assert expected_message in stderr


def test_peak_memory_does_not_grow_with_slide_size(pixels, tmp_path, monkeypatch):
    """Compares one texture at 4,096 and 16,384 px square, reusing one network output for speed."""
    outputs = []
    predict_maps = UnetSegmenter.predict_maps

    def predict_maps_once(segmenter, padded_tile):
        if not outputs:
            texture = np.tile(pixels[500:596, 500:596], (13, 13, 1))
            outputs.append(predict_maps(segmenter, padded_tile._replace(rgb=texture)))
        maps, features = outputs[0]
        height, width = padded_tile.rgb.shape[:2]
        return maps[:, :height, :width].copy(), features[:, : height // 3, : width // 3]

    monkeypatch.setattr(UnetSegmenter, "predict_maps", predict_maps_once)
    # With several threads, a peak depends on which of their allocations happen to overlap.
    monkeypatch.setattr("qulymph.runtime.threads.WORKER_COUNT", 1)
    monkeypatch.setenv("QULYMPH_HOME", str(tmp_path))
    encoded_tile = imagecodecs.jpeg8_encode(pixels[400:656, 400:656])
    for size_px in 4096, 16_384:
        tifffile.imwrite(
            tmp_path / f"{size_px}.tif",
            iter([encoded_tile] * (size_px // 256) ** 2),
            shape=(size_px, size_px, 3),
            dtype="u1",
            tile=(256, 256),
            compression="jpeg",
        )
    # The first run imports and compiles, which must not count towards a peak.
    qulymph.annotate(tmp_path / "4096.tif", mpp=0.1, out=tmp_path)
    peak_bytes = {}
    for size_px in 4096, 16_384:
        tracemalloc.start()
        (result,) = qulymph.annotate(tmp_path / f"{size_px}.tif", mpp=0.25, out=tmp_path)
        _, peak_bytes[size_px] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert result.summary["cells"] > 100_000
    assert peak_bytes[16_384] < 1.5 * peak_bytes[4096]
