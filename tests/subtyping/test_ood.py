import cv2
import numpy as np
import pytest
from subtyping_factories import render_synthetic_slide

import qulymph
from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES
from qulymph.data.synthetic.rendering import save_slide


@pytest.mark.parametrize(
    ("transform", "mpp", "reason"),
    [
        (lambda rgb: cv2.GaussianBlur(rgb, (0, 0), 2.5), 0.5, "blurred"),
        (lambda rgb: cv2.convertScaleAbs(rgb, alpha=0.55), 0.5, "stain is darker"),
        (lambda rgb: (rgb * (0.75, 1, 1)).astype(np.uint8), 0.5, "another hue"),
        (lambda rgb: rgb, 0.3, "Check the pixel size"),
        (lambda rgb: rgb[::2, ::2], 1.0, "too coarse"),
    ],
)
def test_out_of_distribution_slide_gets_no_call_with_the_reason(
    transform, mpp, reason, model, tmp_path
):
    save_slide(tmp_path / "a.tif", transform(render_synthetic_slide(SYNTHETIC_CLASSES[1])), mpp)
    (result,) = qulymph.annotate(tmp_path / "a.tif", model=model, out=tmp_path)
    assert result.summary["subtype"] is None
    assert reason in result.summary["no_call"]
    assert reason in result.report.read_text("utf-8")
    # Blurred tissue is excluded, which leaves no patch to score.
    assert bool(result.summary["scores"]) == (reason != "blurred")
    for name in "summary.json", "regions.geojson", "report.html":
        assert "Evidence for" not in (result.folder / name).read_text("utf-8")
