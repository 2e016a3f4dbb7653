"""Rejection of slides that are not brightfield H&E."""

import cv2
import numpy as np
import pytest
import shapely
from factories import run_expecting_error
from pyarrow import parquet

import qulymph
from qulymph.data.synthetic.rendering import save_slide
from qulymph.features.cell_models import CellModels
from qulymph.pipeline.analysis import create_analysis
from qulymph.slides.slide import open_slide


def recolour_image(rgb, nuclear_colour, background_colour):
    """Map the dark and light pixels of `rgb` to two other colours."""
    darkness = np.clip((200 - rgb[..., :1].astype(float)) / 130, 0, 1)
    blended = darkness * nuclear_colour + (1 - darkness) * np.array(background_colour)
    return blended.astype(np.uint8)


OTHER_STAINS = {
    "DAPI": ((20, 20, 255), (2, 2, 14), "fluorescence"),
    "magenta fluorescence": ((140, 5, 160), (6, 3, 8), "fluorescence"),
    "DAB": ((110, 65, 35), (205, 210, 225), "immunohistochemistry"),
    "haematoxylin alone": ((70, 90, 150), (200, 210, 225), "no pink"),
    "grey": ((60, 60, 60), (200, 200, 200), "no pink"),
}


@pytest.mark.parametrize("name", OTHER_STAINS)
def test_other_stain_is_rejected_without_output(name, pixels, tmp_path):
    *colours, expected_reason = OTHER_STAINS[name]
    save_slide(tmp_path / "a.tif", recolour_image(pixels[300:832, 300:832], *colours))
    message = run_expecting_error("annotate", tmp_path / "a.tif", "--out", tmp_path / "out")
    assert "not brightfield H&E" in message and expected_reason in message
    assert not list((tmp_path / "out").rglob("*"))


def test_real_immunohistochemistry_is_rejected(tmp_path):
    from skimage.data import immunohistochemistry

    save_slide(tmp_path / "a.tif", immunohistochemistry()[:100, :100])
    message = run_expecting_error("annotate", tmp_path / "a.tif", "--out", tmp_path)
    assert "immunohistochemistry" in message


def test_rejected_slide_is_skipped_unless_any_stain_is_set(pixels, tmp_path, monkeypatch):
    save_slide(tmp_path / "a.tif", rgb := pixels[300:600, 300:600])
    save_slide(tmp_path / "b.tif", recolour_image(rgb, *OTHER_STAINS["haematoxylin alone"][:2]))
    save_slide(tmp_path / "c.tif", (rgb * (1, 0.95, 0.7)).astype(np.uint8))  # Yellow illumination.
    cells = parquet.read_table(qulymph.export(tmp_path, tmp_path / "tables")[0])
    assert set(cells["slide"].to_pylist()) == {"a.tif", "c.tif"}
    monkeypatch.setenv("QULYMPH_ANY_STAIN", "1")
    assert qulymph.annotate(tmp_path / "b.tif", out=tmp_path)[0].summary["cells"] > 100


def test_he_with_ink_and_unscanned_black_is_accepted(pixels, tmp_path):
    rgb = cv2.copyMakeBorder(pixels, 0, 0, 0, 2000, cv2.BORDER_CONSTANT, value=0)
    rgb[:700, :700] = recolour_image(rgb[:700, :700], (10, 90, 40), (60, 170, 110))
    save_slide(tmp_path / "a.tif", rgb)
    with open_slide(tmp_path / "a.tif") as slide:
        for selection_um in None, shapely.box(0, 0, 266, 266):
            analysis = create_analysis(slide, CellModels(), selection_um=selection_um)
            analysis.validate_stain()
            assert analysis.tissue.area_mm2 > 0.01


@pytest.mark.parametrize("name", ["sj-03-2810_011", "sj-03-5521_009", "sj-05-3362-R2_007"])
def test_least_saturated_real_he_is_accepted(name, data):
    with open_slide(next(data.glob(f"nia_reduced/*/{name}.jpg")), 1.67) as slide:
        analysis = create_analysis(slide, CellModels())
        analysis.validate_stain()
        assert analysis.tissue.area_mm2 > 0.3
