"""The public stages of `Pipeline` and `SlideAnalysis`."""

import pickle
import shutil
from collections import Counter
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
import shapely
from factories import add_corrections
from PIL import Image

import qulymph
from qulymph.cells.classifier import CellClassifier
from qulymph.data.annotations import Annotation
from qulymph.data.synthetic.rendering import save_slide
from qulymph.pipeline.provenance import compute_result_key
from qulymph.storage.settings import load_corrections
from qulymph.subtyping.no_call import NoCallReason


class ConstantCellClassifier(CellClassifier):
    """Assigns the first cell type to every cell."""

    def predict_types(self, cells):
        return np.zeros(len(cells), np.uint8)

    def serialise(self):
        return [], {"type": np.zeros(1)}


def replace_cell_classifier(pipeline):
    """Return a variant of `pipeline` that classifies cells differently."""
    cell_models = replace(pipeline.cell_models, cell_classifier=ConstantCellClassifier())
    return replace(pipeline, cell_models=cell_models)


def test_documented_example_agrees_with_annotate(demo, model, tmp_path, monkeypatch):
    shutil.copytree(model, tmp_path / "model")
    shutil.copy(model.parent / "held-out.tif", tmp_path / "a.svs")
    monkeypatch.chdir(tmp_path)

    pipeline = qulymph.Pipeline.load("model")
    with qulymph.open_slide("a.svs") as slide:
        analysis = pipeline.analyse_slide(slide)
        cells = analysis.load_cells().to_arrow()
        prediction = pipeline.predict_subtype(analysis.extract_bag())

    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.svs", "model"]
    assert Counter(cells["type"].to_pylist()) == Counter(demo.summary["cell_types"])
    probabilities = dict(zip(prediction.classes, prediction.probabilities, strict=True))
    assert probabilities == pytest.approx(demo.summary["probabilities"])
    assert prediction.no_call is None


def test_pipeline_variant_leaves_original_unchanged(model, slide):
    pipeline = qulymph.Pipeline.load(model)
    with pytest.raises(FrozenInstanceError):
        pipeline.skip_subtyping = True
    variant = replace(pipeline, skip_subtyping=True)
    assert pipeline.predicts_subtypes
    with qulymph.open_slide(slide) as opened_slide:
        assert variant.predict_slide(variant.analyse_slide(opened_slide)) == (None, None)


def test_pickled_pipeline_omits_loaded_subtype_classifier(model, slide):
    pipeline = qulymph.Pipeline.load(model)
    with qulymph.open_slide(slide) as opened_slide:
        bag = pipeline.analyse_slide(opened_slide).extract_bag()
    expected = pipeline.predict_subtype(bag)
    serialised = pickle.dumps(pipeline)
    assert b"SubtypeClassifier" not in serialised
    assert np.array_equal(pickle.loads(serialised).predict_subtype(bag).scores, expected.scores)


def test_corrections_apply_only_to_analysis_that_receives_them(slide, tmp_path):
    pipeline = qulymph.Pipeline.load()
    with qulymph.open_slide(slide) as opened_slide:
        cells = pipeline.analyse_slide(opened_slide).load_cells()
        add_corrections(tmp_path, slide, cells.centres_um[:3] / opened_slide.mpp, "LBC")
        corrected = pipeline.analyse_slide(opened_slide, corrections=load_corrections(tmp_path))
        assert np.flatnonzero(corrected.load_cells().type_names == "LBC").tolist() == [0, 1, 2]
        assert "LBC" not in pipeline.analyse_slide(opened_slide).load_cells().type_names


def test_load_cells_returns_only_cells_inside_selection(slide):
    selection_px = shapely.box(300, 300, 600, 500)
    with qulymph.open_slide(slide) as opened_slide:
        cells = qulymph.Pipeline.load().analyse_slide(opened_slide, selection_px).load_cells()
        centres_px = cells.centres_um / opened_slide.mpp
    assert len(cells) > 50
    assert shapely.contains_xy(selection_px, centres_px).all()


def test_blank_slide_has_no_cells_and_no_bag(model, tmp_path):
    save_slide(tmp_path / "blank.tif", np.full((300, 300, 3), 244, np.uint8))
    with qulymph.open_slide(tmp_path / "blank.tif") as slide:
        analysis = qulymph.Pipeline.load(model).analyse_slide(slide)
        assert analysis.load_cells().to_arrow().num_rows == 0
        with pytest.raises(qulymph.QulymphError, match="has no patch of 100 cells"):
            analysis.extract_bag()


def test_pipeline_without_model_extracts_bag_but_cannot_predict(slide):
    pipeline = qulymph.Pipeline.load()
    with qulymph.open_slide(slide) as opened_slide:
        bag = pipeline.analyse_slide(opened_slide).extract_bag()
    assert len(bag.patches) > 0
    with pytest.raises(qulymph.QulymphError, match="no subtype classifier"):
        pipeline.predict_subtype(bag)


def test_predict_subtype_rejects_synthetic_model_on_real_slide(model, pixels, tmp_path):
    Image.fromarray(pixels[200:800, 200:800]).save(tmp_path / "a.png")
    pipeline = qulymph.Pipeline.load(model)
    with qulymph.open_slide(tmp_path / "a.png", mpp_override=0.5) as slide:
        bag = pipeline.analyse_slide(slide).extract_bag()
    with pytest.raises(qulymph.QulymphError, match="trained on synthetic slides"):
        pipeline.predict_subtype(bag)
    with pytest.raises(qulymph.QulymphError, match="trained on synthetic slides"):
        pipeline.predict_subtype(bag.take(np.arange(1)))
    with pytest.raises(qulymph.QulymphError, match="source is None"):
        pipeline.predict_subtype(replace(bag, source=None))


def test_uncalibrated_model_gives_no_prediction_for_calibrated_slide(model, slide, monkeypatch):
    pipeline = qulymph.Pipeline.load(model)
    uncalibrated_config = replace(pipeline.model_config, uncalibrated=True)
    with qulymph.open_slide(slide) as opened_slide:
        analysis = pipeline.analyse_slide(opened_slide)
        bag = analysis.extract_bag()
        monkeypatch.setattr(type(pipeline.model), "config", property(lambda _: uncalibrated_config))
        prediction, no_call = pipeline.predict_slide(analysis)
    assert prediction is None
    assert no_call.reason is NoCallReason.UNKNOWN_SCALE
    with pytest.raises(qulymph.QulymphError, match="no pixel size"):
        pipeline.predict_subtype(bag)


def test_multiple_cores_give_same_no_call_for_bag_and_slide(model, slide):
    cores = [Annotation(shapely.box(x, 300, x + 200, 500), is_core=True) for x in (200, 600)]
    pipeline = qulymph.Pipeline.load(model)
    with qulymph.open_slide(slide) as opened_slide:
        analysis = pipeline.analyse_slide(opened_slide, annotations=cores)
        _, no_call = pipeline.predict_slide(analysis)
        assert pipeline.predict_subtype(analysis.extract_bag()).no_call == no_call
    assert no_call.reason is NoCallReason.MULTIPLE_CORES


def test_quality_warning_gives_same_no_call_as_annotate(model, tmp_path, monkeypatch):
    monkeypatch.setattr("qulymph.pipeline.quality._load_warnings", lambda *_: ["Weak stain."])
    slide_path = model.parent / "held-out.tif"
    pipeline = qulymph.Pipeline.load(model)
    with qulymph.open_slide(slide_path) as slide:
        no_call = pipeline.predict_subtype(pipeline.analyse_slide(slide).extract_bag()).no_call
    (result,) = qulymph.annotate(slide_path, model=model, out=tmp_path)
    assert no_call.reason is NoCallReason.FAILED_QUALITY_CHECK
    assert no_call.message == result.summary["no_call"]


def test_variant_with_other_cell_classifier_has_separate_cache_entries(model, slide):
    pipeline = qulymph.Pipeline.load(model)
    variant = replace_cell_classifier(pipeline)
    with qulymph.open_slide(slide) as opened_slide:
        variant_analysis = variant.analyse_slide(opened_slide)
        variant_prediction, _ = variant.predict_slide(variant_analysis)
        analysis = pipeline.analyse_slide(opened_slide)
        prediction, _ = pipeline.predict_slide(analysis)
        expected = pipeline.predict_subtype(analysis.extract_bag())
    assert prediction.scores == pytest.approx(expected.scores)
    assert variant_prediction.scores != pytest.approx(expected.scores)
    assert compute_result_key(variant, variant_analysis) != compute_result_key(pipeline, analysis)


def test_predict_subtype_rejects_bag_of_other_pipeline(model, slide):
    pipeline = qulymph.Pipeline.load(model)
    for other_pipeline in qulymph.Pipeline.load(), replace_cell_classifier(pipeline):
        with qulymph.open_slide(slide) as opened_slide:
            bag = other_pipeline.analyse_slide(opened_slide).extract_bag()
        with pytest.raises(qulymph.QulymphError, match="another pipeline"):
            pipeline.predict_subtype(bag)
