"""Artefact exclusion. Artefacts are simulated on real tissue; real ones are not covered."""

import cv2
import numpy as np
import pytest
import shapely
from factories import compute_centroids, parse_geometries, read_features

import qulymph
from qulymph.data.synthetic.rendering import save_slide
from qulymph.slides.slide import open_slide

BAND = np.s_[:, 400:560]
ARTEFACT_SIMULATIONS = {
    "blue pen": ("ink", lambda rgb: rgb * (0.25, 0.45, 0.85)),
    "green pen": ("ink", lambda rgb: rgb * (0.2, 0.7, 0.5)),
    "black pen": ("ink", lambda rgb: rgb * 0.12 + 15),
    "fold": ("fold", lambda rgb: rgb * rgb[::-1] / 255),
    "blur": ("blur", lambda rgb: cv2.GaussianBlur(rgb, (0, 0), 5)),
}


@pytest.fixture(scope="module")
def cortex(data):
    with open_slide(data / "slides/node_with_follicles_20x.tif") as node:
        return node.read_region(3300, 2300, 960, 480, 0.5)


def annotate_image(rgb, directory):
    """Return the result for `rgb`, and its (N, 2) cell centroids in pixels."""
    save_slide(directory / "a.tif", rgb)
    (result,) = qulymph.annotate(directory / "a.tif", out=directory)
    return result, compute_centroids(read_features(result.folder, "cells*"))


def test_dense_mantle_zone_is_not_excluded(cortex, tmp_path):
    result, centroids = annotate_image(cortex, tmp_path)
    assert result.summary["excluded_mm2"] == {} and len(centroids) > 3000


@pytest.mark.parametrize("name", ARTEFACT_SIMULATIONS)
def test_artefact_has_no_cells_and_is_reported(cortex, name, tmp_path):
    artefact_type, transform = ARTEFACT_SIMULATIONS[name]
    rgb = cortex.copy()
    rgb[BAND] = transform(cortex.astype(np.float32))[BAND]
    result, centroids = annotate_image(rgb, tmp_path)
    is_in_band, is_in_control_band = (np.abs(centroids[:, 0] - x) < 60 for x in (480, 200))
    assert is_in_control_band.sum() > 400 and is_in_band.sum() < 0.05 * is_in_control_band.sum()
    excluded = read_features(result.folder, "excluded.geojson")
    class_names = [feature["properties"]["classification"]["name"] for feature in excluded]
    assert f"Excluded ({artefact_type})" in class_names
    excluded_region = shapely.union_all(parse_geometries(excluded))
    assert excluded_region.within(shapely.box(360, 0, 600, 480))
    assert not shapely.contains_xy(excluded_region.buffer(-2), centroids).any()
    assert sum(result.summary["excluded_mm2"].values()) == pytest.approx(0.0192, rel=0.4)
    assert "Hatched" in result.report.read_text("utf-8") and "left out" in result.note


def test_erythrocytes_are_not_detected_as_cells(data, tmp_path):
    """The image is in the segmenter's training set, and contains a vessel full of erythrocytes."""
    image = data / "nuclei/consep/train_26.jpg"
    (result,) = qulymph.annotate(image, mpp=0.25, out=tmp_path)
    centroids = compute_centroids(read_features(result.folder, "cells*"))
    assert len(centroids) > 20 and (np.hypot(*(centroids - (325, 360)).T) < 55).sum() == 0
