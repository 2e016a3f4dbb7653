"""Quality warnings. Defects are simulated on real H&E; real special stains are not covered."""

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from factories import run_command
from pyarrow import parquet
from qupath_helpers import create_project, run_in_image
from slide_files import read_real_node, scale_density, write_lossless_tiff

import qulymph
from qulymph.cells.scale_checks import LEGACY_LIMITS, STUDENT_LIMITS, check_nuclei
from qulymph.data.synthetic.rendering import save_slide
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.quality import find_warnings
from qulymph.slides.appearance import PatchAppearance
from qulymph.slides.slide import open_slide

HAEMATOXYLIN, EOSIN, RESIDUAL = STAIN_VECTORS = np.array(
    [[0.651, 0.701, 0.290], [0.216, 0.801, 0.558], [0.316, -0.598, 0.737]]
)


def replace_stains(rgb, haematoxylin=HAEMATOXYLIN, eosin=EOSIN):
    concentrations = -np.log((rgb + 1.0) / 256) @ np.linalg.inv(STAIN_VECTORS)
    density = concentrations @ np.array([haematoxylin, eosin, RESIDUAL])
    return (256 * np.exp(-density) - 1).clip(0, 255).astype(np.uint8)


def check_slide(path, selection_px=None):
    with open_slide(path) as slide:
        return find_warnings(Pipeline.load(device="cpu").analyse_slide(slide, selection_px))


@pytest.fixture(scope="module")
def follicle(data):
    return read_real_node(data, 3950, 1000, 400)


STAIN_DEFECTS = {
    "faded": (lambda rgb: scale_density(rgb, 0.12), "very faint"),
    "weak haematoxylin": (lambda rgb: replace_stains(rgb, HAEMATOXYLIN / 4), "red or brown"),
    "reddish": (lambda rgb: replace_stains(rgb, [0.44, 0.78, 0.44]), "red or brown"),
    "BGR": (lambda rgb: rgb[..., ::-1], "swapped colour channels"),
    "PAS": (lambda rgb: replace_stains(rgb, eosin=[0.44, 2.43, 0.39]), "PAS"),
    "trichrome": (lambda rgb: replace_stains(rgb, [0.5, 0.7, 0.5], [0.8, 0.59, 0.1]), "trichrome"),
    "Giemsa": (lambda rgb: replace_stains(rgb, [0.83, 0.51, 0.2], [0.09, 0.95, 0.28]), "Giemsa"),
    "silver": (
        lambda rgb: np.where(rgb[..., :1] < 90, np.uint8(40), scale_density(rgb, 0.5)),
        "silver",
    ),
    "grey": (lambda rgb: rgb[..., [1, 1, 1]], "no pink or purple"),
}


@pytest.mark.parametrize("name", STAIN_DEFECTS)
def test_stain_defect_produces_its_warning(follicle, name, tmp_path, monkeypatch):
    monkeypatch.setenv("QULYMPH_ANY_STAIN", "1")
    transform, expected_message = STAIN_DEFECTS[name]
    (warning,) = check_slide(write_lossless_tiff(tmp_path / "a.tif", transform(follicle)))
    assert expected_message in warning


@pytest.mark.parametrize(
    ("mpp", "expected_message"),
    [((0.25, 0.25), "too small"), ((0.5, 0.25), "stretches"), ((0.5, 0.75), "stretches")],
)
def test_wrong_pixel_size_produces_its_warning(follicle, mpp, expected_message, tmp_path):
    (warning,) = check_slide(write_lossless_tiff(tmp_path / "a.tif", follicle, mpp))
    assert expected_message in warning


@pytest.mark.parametrize(
    ("area_um2", "sharpness", "legacy_count", "student_count"),
    [(9, 1.0, 0, 1), (41, 0.3, 0, 1), (48, 0.4, 1, 0)],
)
def test_legacy_segmenter_keeps_its_size_limits(area_um2, sharpness, legacy_count, student_count):
    patches = [PatchAppearance(np.ones(3), np.ones(3), 0.5, 0.1, 0.0, sharpness, 1.0)]
    arguments = np.full(1000, area_um2), 0.1, 0.5, patches
    assert len(check_nuclei(*arguments, LEGACY_LIMITS)) == legacy_count
    assert len(check_nuclei(*arguments, STUDENT_LIMITS)) == student_count


def test_doubled_pixel_size_warns_of_large_nuclei(data, tmp_path):
    rgb = cv2.imread(data / "nia_full/CLL/sj-03-2810_002.jpg")[:266, :266, ::-1]
    assert check_slide(write_lossless_tiff(tmp_path / "a.tif", rgb)) == []
    (warning,) = check_slide(write_lossless_tiff(tmp_path / "b.tif", rgb, (1.0, 1.0)))
    assert "too large" in warning


def test_correct_anisotropic_pixel_size_produces_no_warning(follicle, tmp_path):
    rgb = cv2.resize(follicle, None, fx=2, fy=1, interpolation=cv2.INTER_CUBIC)
    assert check_slide(write_lossless_tiff(tmp_path / "a.tif", rgb, (0.25, 0.5))) == []


def test_absent_nuclei_warn_for_a_slide_but_not_for_a_selection(follicle, tmp_path):
    texture = cv2.GaussianBlur(
        np.random.default_rng(0).normal(0, 1, (400, 400)), (0, 0), 0.7, None, 40
    )
    density = (0.9 + 0.3 * texture / texture.std()).clip(0.1)[..., None] * [0.4, 0.8, 0.4]
    stroma = (255 * np.exp(-density)).astype(np.uint8)
    (warning,) = check_slide(write_lossless_tiff(tmp_path / "a.tif", stroma))
    assert "Almost no nuclei" in warning
    path = write_lossless_tiff(tmp_path / "b.tif", np.hstack([stroma, follicle]))
    assert check_slide(path, shapely.box(0, 0, 380, 400)) == []


def test_selection_inherits_the_warning_of_its_slide(follicle, tmp_path):
    path = write_lossless_tiff(tmp_path / "a.tif", follicle[..., ::-1])
    (warning,) = check_slide(path, shapely.box(0, 0, 100, 100))
    assert "swapped colour channels" in warning


def test_warning_appears_in_every_output(follicle, tmp_path, caplog):
    paths = [
        write_lossless_tiff(tmp_path / "normal.tif", follicle),
        write_lossless_tiff(tmp_path / "pale.tif", scale_density(follicle, 0.12)),
    ]
    output_directory = tmp_path / "results"
    normal, pale = qulymph.annotate(paths, out=output_directory)
    assert normal.summary["warnings"] == [] and normal.note == ""
    assert "unreliable" not in normal.report.read_text("utf-8")
    (warning,) = pale.summary["warnings"]
    report = pale.report.read_text("utf-8")
    assert pale.note == warning and report.index(warning) < report.index("<img")
    assert "All patches (unreliable)" in report
    assert warning in (output_directory / "results.csv").read_text("utf-8")
    rerun = run_command("annotate", *paths, "--out", output_directory)
    assert rerun.exit_code == 0 and rerun.stdout.count("[already current]") == 2
    assert rerun.stdout.count("UNRELIABLE") == rerun.stdout.count(warning) == 1
    cells = parquet.read_table(
        qulymph.export(paths, tmp_path / "tables", results=output_directory)[0]
    )
    flags = set(zip(cells["slide"].to_pylist(), cells["unreliable"].to_pylist(), strict=True))
    assert flags == {("normal.tif", False), ("pale.tif", True)} and warning in caplog.text


def test_slide_with_a_warning_gets_no_subtype(demo, model, pixels, tmp_path):
    save_slide(tmp_path / "a.tif", pixels)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        for name, factor in ("XResolution", 1.1), ("YResolution", 0.9):
            tag = file.pages.first.tags[name]
            tag.overwrite((round(factor * tag.value[0] / tag.value[1]), 1))
    (result,) = qulymph.annotate(tmp_path / "a.tif", model=model, out=tmp_path)
    assert result.summary["warnings"] and result.summary["probabilities"]
    assert result.summary["subtype"] is None and "quality check" in result.summary["no_call"]
    assert demo.summary["warnings"] == []


@pytest.mark.qupath
def test_qupath_entry_has_the_warning_until_the_pixel_size_is_corrected(follicle, tmp_path):
    slide = write_lossless_tiff(tmp_path / "a.tif", follicle, (0.25, 0.25))
    project = create_project(tmp_path / "project", [slide])
    query = "[entry.metadata, hierarchy.rootObject.measurements]"
    (result,) = qulymph.annotate(project)
    metadata, measurements = run_in_image(project, query)
    assert result.summary["warnings"][0] in metadata["qulymph warning"]
    assert measurements["qulymph counts unreliable"] == 1
    qulymph.annotate(project, mpp=0.5)
    metadata, measurements = run_in_image(project, query)
    assert "qulymph warning" not in metadata and "qulymph counts unreliable" not in measurements
