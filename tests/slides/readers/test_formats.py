"""Each supported format, through `open_slide` and the commands."""

import base64
import io
import re
from functools import partial
from itertools import product

import cv2
import numpy as np
import openslide
import pytest
import slide_files
import tifffile
from factories import run_expecting_error
from PIL import Image

import qulymph
from qulymph.slides.slide import open_slide
from qulymph.storage.cache import compute_identity
from qulymph.storage.corrections import Correction
from qulymph.storage.settings import load_corrections

WRITERS = {
    "jpeg.svs": slide_files.write_svs,
    "jpeg2000.svs": partial(slide_files.write_svs, compression=33005),
    **{
        f"{name}.tif": partial(slide_files.write_generic_tiff, compression=name)
        for name in ("none", "jpeg", "lzw", "zlib", "zstd", "jpeg2000", "webp")
    },
    "philips.tiff": slide_files.write_philips_tiff,
    "a.mrxs": slide_files.write_mrxs,
    "a.dcm": slide_files.write_dicom,
    "a.ome.tif": slide_files.write_ome_tiff,
    "planar.ome.tif": partial(slide_files.write_ome_tiff, planar=True),
    "imagej.tif": slide_files.write_imagej_tiff,
    "strips.tif": partial(slide_files.write_generic_tiff, tile=None, compression="lzw"),
}
UNSUPPORTED_BY_OPENSLIDE = (
    "jpeg2000.tif",
    "webp.tif",
    "a.ome.tif",
    "planar.ome.tif",
    "imagej.tif",
    "strips.tif",
)


@pytest.fixture
def rgb(pixels):
    return pixels[400:656, 300:812]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_matches_its_source_and_openslide(name, rgb, tmp_path):
    WRITERS[name](tmp_path / name, rgb)
    with open_slide(tmp_path / name) as slide:
        assert slide.mpp == pytest.approx([0.5, 0.5]) and slide.size_um == pytest.approx([256, 128])
        actual = slide.read_region(100, 60, 300, 150, 0.5)
        coarse = slide.read_region(50, 30, 150, 75, 1.0)
    source = rgb[60:210, 100:400]
    tolerance = 5 if "jpeg." in name else 0
    assert np.abs(actual - source.astype(int)).mean() <= tolerance
    coarse_source = slide_files.downsample_by_two(source).astype(int)
    assert np.abs(coarse - coarse_source).mean() <= tolerance + 1
    if name not in UNSUPPORTED_BY_OPENSLIDE:
        with openslide.OpenSlide(tmp_path / name) as reference:
            expected = np.asarray(reference.read_region((100, 60), 0, (300, 150)), int)[..., :3]
            assert float(reference.properties["openslide.mpp-x"]) == pytest.approx(0.5)
        assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "TCGA-CR-7395-jp2k-no-mpp.svs"])
def test_real_slide_matches_openslide(name, data):
    with (
        openslide.OpenSlide(path := data / "slides" / name) as reference,
        open_slide(path) as slide,
    ):
        expected = np.asarray(reference.read_region((900, 1000), 0, (300, 200)), int)[..., :3]
        declared_mpp = reference.properties.get("openslide.mpp-x")
        assert slide.reader.mpp == (declared_mpp and (float(declared_mpp),) * 2)
        assert np.abs(slide.reader.read_region(0, 900, 1000, 300, 200) - expected).max() <= 1


def test_real_low_resolution_dicom_is_rejected(data, tmp_path):
    message = run_expecting_error(
        "annotate", data / "slides/camelyon-low-power.dcm", "--out", tmp_path
    )
    assert "20x or 40x" in message


def test_dicom_series_is_annotated_as_one_slide(rgb, tmp_path):
    slide_files.write_dicom(tmp_path / "a.dcm", rgb)
    slide_files.write_dicom(tmp_path / "b.dcm", rgb[::-1])
    results = qulymph.annotate(tmp_path, out=tmp_path / "out")
    assert [result.name for result in results] == ["a.dcm", "b.dcm"]


def test_mrxs_requires_its_directory_and_ignores_file_manager_metadata(rgb, tmp_path):
    slide_files.write_mrxs(tmp_path / "a.mrxs", rgb)
    qulymph.annotate(tmp_path / "a.mrxs", out=tmp_path / "out")
    for name in ".DS_Store", "Thumbs.db":
        (tmp_path / "a" / name).write_text("x")
    assert qulymph.annotate(tmp_path / "a.mrxs", out=tmp_path / "out")[0].skipped
    with open_slide(tmp_path / "a.mrxs") as slide:  # As 0.3.0 stored a correction.
        files = [slide.path, *sorted((tmp_path / "a").glob("*.*"))]
        identity = compute_identity(slide, slide.frame, "", files)
        stored = Correction(identity, "a.mrxs", 99, 99, None, "deleted")
    load_corrections(tmp_path / "out").add([stored])
    for name in "Thumbs.db", ".DS_Store":
        (result,) = qulymph.annotate(tmp_path / "a.mrxs", out=tmp_path / "out")
        assert result.summary["corrections"]["deleted"] == 1
        (tmp_path / "a" / name).unlink()
    (tmp_path / "a").rename(tmp_path / "b")
    message = run_expecting_error("annotate", tmp_path / "a.mrxs", "--out", tmp_path / "out")
    assert "only a preview" in message


@pytest.mark.parametrize("name", ["jpeg.svs", "a.ome.tif"])
def test_report_omits_the_slide_label(name, rgb, tmp_path):
    WRITERS[name](tmp_path / name, rgb)
    html = qulymph.annotate(tmp_path / name, out=tmp_path)[0].report.read_text("utf-8")
    encoded_images = re.findall(r"base64,([^\"]+)", html)
    assert len(encoded_images) > 3
    for encoded_image in encoded_images:
        image = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded_image))), int)
        assert (np.abs(image - slide_files.LABEL_IMAGE[0, 0]).max(2) < 40).mean() < 0.001


def test_tiff_with_several_scans_is_rejected(rgb, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(rgb)
        tiff.write(rgb[:200])
    assert "several images" in run_expecting_error("annotate", tmp_path / "a.ome.tif", "--mpp", 0.5)


def test_finest_series_is_selected_regardless_of_size_and_order(rgb, tmp_path):
    def build_mpp_options(mpp):
        return {"metadata": {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}}

    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for image, mpp in (np.tile(rgb, (3, 1, 1)), 8), (rgb, 0.5), (rgb[::2, ::2], 0.5):
            tiff.write(image, **build_mpp_options(mpp))
    with tifffile.TiffWriter(tmp_path / "b.tif") as tiff:
        tiff.write(rgb[:30, :40], subfiletype=1)
        tiff.write(rgb, resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
    tifffile.imwrite(
        tmp_path / "original.ome.tif", np.tile(rgb, (2, 2, 1)), **build_mpp_options(0.25)
    )
    stale = {"description": tifffile.tiffcomment(tmp_path / "original.ome.tif"), "metadata": None}
    tifffile.imwrite(tmp_path / "c.tif", rgb, resolution=(2e4, 2e4), resolutionunit=3, **stale)
    tifffile.imwrite(tmp_path / "d.ome.tif", rgb, **build_mpp_options(25_400 / 72))
    for name in "a.ome.tif", "b.tif", "c.tif", "d.ome.tif":
        with open_slide(tmp_path / name, default_mpp=0.5 if "d" in name else None) as slide:
            assert slide.size_um == pytest.approx([256, 128]), name


def test_imagej_unit_may_differ_between_axes(rgb, tmp_path):
    units = {"unit": "µm", "yunit": "mm"}
    tifffile.imwrite(tmp_path / "a.tif", rgb, imagej=True, resolution=(2, 2500), metadata=units)
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.mpp == pytest.approx([0.5, 0.4])


BYTE_COUNT_EDITS = {
    "shortened": lambda lengths: [length // 2 for length in lengths],
    "unlisted": lambda lengths: lengths[:1],
    "emptied": lambda lengths: [0, *lengths[1:]],
}


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize(
    ("segment_type", "damage"),
    [*product(["Strip"], BYTE_COUNT_EDITS), ("Tile", "shortened"), ("Tile", "unlisted")],
)
def test_truncated_tile_or_strip_is_an_error(segment_type, damage, compression, rgb, tmp_path):
    layout = {"tile": None, "rowsperstrip": 32} if segment_type == "Strip" else {}
    slide_files.write_generic_tiff(
        path := tmp_path / "a.tif", rgb, compression=compression, **layout
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            lengths = page.tags[f"{segment_type}ByteCounts"]
            lengths.overwrite(BYTE_COUNT_EDITS[damage](lengths.value))
    assert "truncated" in run_expecting_error("annotate", path, "--out", tmp_path / "out")


@pytest.mark.parametrize("layout", [{}, {"tile": None, "rowsperstrip": 32}])
@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd", "packbits"])
def test_black_border_is_not_reported_as_truncation(compression, layout, rgb, tmp_path):
    rgb = cv2.copyMakeBorder(rgb, 0, 10, 0, 10, cv2.BORDER_CONSTANT, value=0)
    slide_files.write_generic_tiff(tmp_path / "a.tif", rgb, compression=compression, **layout)
    with open_slide(tmp_path / "a.tif") as slide:
        assert np.array_equal(slide.read_region(0, 0, 522, 266, 0.5), rgb)


def test_lzw_ycbcr_is_rejected_and_transparency_is_white(rgb, tmp_path):
    Image.fromarray(rgb).convert("YCbCr").save(tmp_path / "a.tif", compression="tiff_lzw")
    assert "YCbCr" in run_expecting_error("annotate", tmp_path / "a.tif", "--mpp", 0.5)
    Image.new("RGBA", (9, 9)).save(tmp_path / "a.png")
    with open_slide(tmp_path / "a.png", 0.5) as slide:
        assert slide.read_region(0, 0, 9, 9, 0.5).min() == 255


@pytest.mark.parametrize("options", [{}, {"tile": (64, 64)}])
@pytest.mark.parametrize("dpi", [None, 72, 300])
def test_missing_pixel_size_is_an_error_unless_overridden(dpi, options, rgb, tmp_path):
    tags = {"resolution": (dpi, dpi), "resolutionunit": "INCH"} if dpi else {}
    tifffile.imwrite(path := tmp_path / "a.tif", rgb[:200, :200], **tags, **options)
    assert "--mpp" in run_expecting_error("annotate", path, "--out", tmp_path)
    (result,) = qulymph.annotate(path, mpp=0.5, out=tmp_path)
    assert result.summary["tissue_mm2"] == pytest.approx(0.01, rel=0.1) and result.summary["cells"]
