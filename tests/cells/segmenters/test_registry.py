"""The segmenter registry."""

import pytest

import qulymph
from qulymph.cells.segmenters.registry import SEGMENTERS, SegmenterSpec, create_segmenter
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.features.cell_models import CellModels
from qulymph.storage.models import save_model
from qulymph.subtyping.training_record import TrainingRecord


class CustomSegmenter(UnetSegmenter):
    name = "custom"


def test_unknown_name_raises_an_error_that_lists_the_segmenters():
    with pytest.raises(qulymph.QulymphError, match="'stardist'; choose qulymph or hovernet"):
        create_segmenter("stardist", None, "cpu")


def test_newly_registered_segmenter_round_trips_through_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{UnetSegmenter.__module__}.Custom", CustomSegmenter, raising=False)
    spec = SegmenterSpec(f"{UnetSegmenter.__module__}:Custom", ("custom.safetensors",))
    monkeypatch.setitem(SEGMENTERS, "custom", spec)
    cell_models = CellModels(create_segmenter("custom", None, "cpu"))
    model = save_model(
        tmp_path / "model", cell_models, TrainingRecord(label_count=0), is_synthetic=False
    )
    loaded = model.load_cell_models("cpu").segmenter
    assert isinstance(loaded, CustomSegmenter)
    assert loaded.weights == model.folder / "custom.safetensors"
    assert loaded.cache_key == cell_models.segmenter.cache_key
