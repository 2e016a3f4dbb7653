"""The compartments stage of `SlideAnalysis`."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from PIL import Image

from qulymph.compartments.classes import AreaCorrection
from qulymph.features.cell_models import CellModels
from qulymph.pipeline.analysis import create_analysis
from qulymph.slides.slide import open_slide


def test_compartments_lie_in_the_selection_and_follow_area_corrections(slide):
    selection_um = shapely.box(150, 150, 400, 400)
    correction = AreaCorrection(shapely.box(200, 200, 300, 300), "Necrosis")
    with open_slide(slide) as opened_slide:
        analysis = create_analysis(opened_slide, CellModels(), selection_um=selection_um)
        corrected = replace(analysis, area_corrections=[correction])
        assert corrected.key == analysis.key
        areas_mm2 = corrected.compartments.get_area_mm2_by_class()
        assert "Necrosis" not in analysis.compartments.get_area_mm2_by_class()
    assert areas_mm2["Necrosis"] == pytest.approx(0.01, rel=0.25)
    for area in corrected.compartments.areas:
        assert selection_um.buffer(0.01).covers(area.polygon_um)


def test_blank_slide_has_no_compartments_and_no_reference(tmp_path):
    Image.fromarray(np.full((600, 600, 3), 245, np.uint8)).save(tmp_path / "blank.png")
    with open_slide(tmp_path / "blank.png", 0.5) as slide:
        analysis = create_analysis(slide, CellModels())
        assert analysis.compartments.areas == []
        assert not analysis.lymphocyte_reference.is_measured
