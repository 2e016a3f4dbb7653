"""The method `morphometry`, from features to the explanation of a call."""

import html
from dataclasses import replace

import numpy as np
import pytest
import shapely
from factories import build_patch_row
from subtyping_factories import build_two_class_cohort

import qulymph
from qulymph.compartments.classes import GERMINAL_CENTRE, AreaCorrection
from qulymph.features.bag import Bag
from qulymph.features.morphometry import MORPHOMETRY_EMBEDDING
from qulymph.progress import ignore_progress
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.morphometry import predict_bag
from qulymph.training.morphometry import fit_ensemble
from qulymph.training.trainer import Trainer

CONFIG = ModelConfig("morphometry", (), input_widths={"morphometry": 8})


def build_bag(features):
    patches = build_patch_row(np.random.default_rng(0), [1])
    return Bag(patches, embeddings={MORPHOMETRY_EMBEDDING: np.float32([features])})


def fit_on_random_features(effect_size):
    """Feature 0 depends on the class; 1 is constant, 2 undefined, and 3 partly undefined."""
    features = np.random.default_rng(0).normal(size=(30, 8))
    features[1::2, 0] += effect_size
    features[:, 1] = 0.97
    features[:, 2] = features[:10, 3] = np.nan
    cohort = build_two_class_cohort([build_bag(row) for row in features])
    return fit_ensemble(CONFIG, cohort, Trainer("cpu", ignore_progress, 0, None))


def test_random_labels_do_not_beat_chance():
    assert not fit_on_random_features(0)[1]


def test_informative_feature_outweighs_extreme_and_undefined_ones():
    ensemble, beat_chance = fit_on_random_features(5)
    assert beat_chance
    for extreme_value in -1e4, 1e4:
        bag = build_bag([5, extreme_value, extreme_value, np.nan, extreme_value, 0, 0, 0])
        prediction = predict_bag(CONFIG, ensemble, ["a", "b"], bag)
        contributions = prediction.feature_evidence.contributions
        assert prediction.probabilities[1] > 0.7
        assert contributions[:, 1].argmax() == 0
        assert not contributions[1:4].any()


@pytest.fixture(scope="module")
def morphometry_model(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("morphometry")
    return qulymph.train(model.parent / "cohort.csv", directory, method="morphometry").folder


def test_call_is_explained_by_the_slide_features(morphometry_model, model, tmp_path):
    slide_path = model.parent / "held-out.tif"
    (result,) = qulymph.annotate(slide_path, model=morphometry_model, out=tmp_path)
    summary = result.summary
    assert summary["subtype"] == "Synthetic follicular"
    for subtype, score in summary["scores"].items():
        terms = [feature["contributions"][subtype] for feature in summary["features"]]
        assert sum(terms) == pytest.approx(score)
    assert summary["features"][0]["sentence"].endswith("for Synthetic follicular.")
    assert summary["features"][0]["sentence"] in html.unescape(result.report.read_text("utf-8"))

    with qulymph.open_slide(slide_path) as slide:
        expected = qulymph.Pipeline.load().analyse_slide(slide).measure_features()
    values = [{item["name"]: item["value"] for item in summary["features"]}[n] for n in expected]
    np.testing.assert_allclose(np.array(values, float), list(expected.values()), atol=1e-4)


def test_area_correction_changes_the_cached_prediction(morphometry_model, model):
    pipeline = qulymph.Pipeline.load(morphometry_model)
    correction = AreaCorrection(shapely.Point(600, 600).buffer(200), GERMINAL_CENTRE)
    with qulymph.open_slide(model.parent / "held-out.tif") as slide:
        analysis = pipeline.analyse_slide(slide)
        corrected = replace(analysis, area_corrections=[correction])
        original_prediction, _ = pipeline.predict_slide(analysis)
        corrected_prediction, _ = pipeline.predict_slide(corrected)
        unlabelled_bag = corrected.build_bag([pipeline.model_config], use_labels=False)
    assert not np.allclose(corrected_prediction.scores, original_prediction.scores)
    unlabelled_values = unlabelled_bag.embeddings[MORPHOMETRY_EMBEDDING].mean(0, float)
    np.testing.assert_allclose(unlabelled_values, original_prediction.feature_evidence.values)
