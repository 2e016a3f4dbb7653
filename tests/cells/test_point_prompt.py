"""Outlining a nucleus at a click, on a synthetic slide."""

import numpy as np
import pytest
import shapely
from factories import render_nuclei

from qulymph.cells.point_prompt import outline_nucleus
from qulymph.data.synthetic.rendering import save_slide
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.slides.slide import open_slide
from qulymph.storage.corrections import MANUAL_POLYGON_SOURCE, Correction, CorrectionStore

CENTRES_PX = [(150, 100), (12, 12), (288, 188)]
PIPELINE = Pipeline()


@pytest.fixture
def nuclei_slide(tmp_path):
    save_slide(tmp_path / "nuclei.tif", render_nuclei((300, 200), CENTRES_PX))
    with open_slide(tmp_path / "nuclei.tif") as slide:
        yield slide


def outline_at(slide, position_px):
    return outline_nucleus(slide, position_px, PIPELINE.cell_models.segmenter)


@pytest.mark.parametrize("centre_px", CENTRES_PX)
def test_off_centre_click_outlines_the_nucleus(nuclei_slide, centre_px):
    polygon = shapely.Polygon(outline_at(nuclei_slide, np.add(centre_px, (2, -1))))
    assert polygon.is_valid
    assert polygon.centroid.coords[0] == pytest.approx(centre_px, abs=1.5)
    detections = PIPELINE.analyse_slide(nuclei_slide).load_cells().to_polygons_um()
    expected_area_um2 = np.median(shapely.area(detections))
    assert polygon.area * nuclei_slide.mpp.prod() == pytest.approx(expected_area_um2, rel=0.3)


@pytest.mark.parametrize(
    ("position_px", "expected"), [((70, 150), "no nucleus"), ((301, 50), "outside the image")]
)
def test_click_without_a_nucleus_is_refused(nuclei_slide, position_px, expected):
    with pytest.raises(QulymphError, match=expected):
        outline_at(nuclei_slide, position_px)


def test_later_of_a_deletion_and_an_identical_outline_applies(nuclei_slide, tmp_path):
    vertices_px = outline_at(nuclei_slide, CENTRES_PX[0]).tolist()
    identity = PIPELINE.analyse_slide(nuclei_slide).slide_identity
    position = identity, "nuclei.tif", *shapely.Polygon(vertices_px).centroid.coords[0]
    store = CorrectionStore(tmp_path / "corrections")
    cell_counts = []
    for source, polygon_px in (
        ("deleted", None),
        (MANUAL_POLYGON_SOURCE, vertices_px),
        ("deleted", None),
    ):
        store.add([Correction(*position, None, source, polygon_px)])
        cell_counts.append(
            len(PIPELINE.analyse_slide(nuclei_slide, corrections=store).load_cells())
        )
    assert cell_counts == [2, 3, 2]
