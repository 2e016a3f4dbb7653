import numpy as np
import pytest

from qulymph.data.synthetic.rendering import save_slide
from qulymph.features.encoders.encoder import Encoder
from qulymph.pipeline.pipeline import Pipeline
from qulymph.slides.slide import open_slide
from qulymph.subtyping.model_config import ModelConfig

PATCH_PX = 266


def list_scored_patches(rgb, path, requires_cells):
    save_slide(path, rgb)
    config = ModelConfig("image", (Encoder.fetch(),), requires_cells=requires_cells)
    with open_slide(path) as slide:
        analysis = Pipeline.load(device="cpu").analyse_slide(slide)
        bag = analysis.build_bag([config])
        assert analysis.has_bag(config) == (bag is not None)
    return bag.patches.coordinates.tolist() if bag else []


@pytest.mark.parametrize("requires_cells", [False, True])
def test_patch_with_ink_is_not_scored(requires_cells, pixels, tmp_path):
    rgb = pixels[400 : 400 + PATCH_PX, 300 : 300 + 2 * PATCH_PX].copy()
    assert list_scored_patches(rgb, tmp_path / "a.tif", requires_cells) == [[0, 0], [1, 0]]
    rgb[80:180, 80:180] = rgb[80:180, 80:180] * np.array([0.45, 0.85, 0.6])
    assert list_scored_patches(rgb, tmp_path / "b.tif", requires_cells) == [[1, 0]]


@pytest.mark.parametrize("requires_cells", [False, True])
@pytest.mark.parametrize(("width_px", "expected"), [(100, []), (390, [[0, 0]])])
def test_patch_mostly_outside_the_image_is_not_scored(
    requires_cells, width_px, expected, pixels, tmp_path
):
    rgb = pixels[400 : 400 + PATCH_PX, 300 : 300 + width_px]
    assert list_scored_patches(rgb, tmp_path / "a.tif", requires_cells) == expected
