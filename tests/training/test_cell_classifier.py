"""Absorption of rule-based types and selection for review, on Gaussian classifier inputs."""

import numpy as np
import pytest

from qulymph.cells.classifier import CellClassifier
from qulymph.cells.rule_based import LARGE, RULE_BASED_TYPES, SMALL_ROUND, STROMAL, CellRules
from qulymph.cells.table import CellType
from qulymph.training.active_learning import select_review_cells
from qulymph.training.cell_classifier import ClassifierTrainingSet, fit_classifier_stages

SMALL_NAME = RULE_BASED_TYPES[SMALL_ROUND].name
LYMPHOCYTES, PLASMA_CELLS, BLASTS, FIBROBLASTS = range(4)


@pytest.fixture(scope="module")
def population():
    """Inputs, rule-based types and true groups. Plasma cells have the lymphocytes' type."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(4), [3600, 200, 80, 120])
    inputs = rng.normal(size=(len(groups), 29)) + 1.5 * rng.normal(size=(4, 29))[groups]
    rule_types = np.array([SMALL_ROUND, SMALL_ROUND, LARGE, STROMAL], np.uint8)[groups]
    return inputs.astype(np.float32), rule_types, groups


def fit_classifier(population, group_by_name, label_count=10):
    inputs, rule_types, groups = population
    indices = np.concatenate(
        [
            np.flatnonzero(groups == group)[index * label_count :][:label_count]
            for index, group in enumerate(group_by_name.values())
        ]
    )
    labels = np.arange(len(group_by_name)).repeat(label_count)
    classes = [CellType(name, (0, 0, 0)) for name in group_by_name]
    training_set = ClassifierTrainingSet(
        inputs[indices], labels, classes, inputs, rule_types[indices], rule_types
    )
    return CellClassifier(
        tuple(fit_classifier_stages(training_set, np.ones((1, len(labels)), bool)))
    )


def predict_names(classifier, population, group):
    inputs, rule_types, groups = population
    probabilities, _ = classifier.classify_inputs(inputs, rule_types)
    assert probabilities.sum(1) == pytest.approx(1, abs=1e-5)
    names = np.array([cell_type.name for cell_type in classifier.cell_types])
    return names[probabilities.argmax(1)][groups == group]


def test_class_with_typical_labels_absorbs_only_its_rule_based_type(population):
    classifier = fit_classifier(population, {"Lymphocyte": LYMPHOCYTES})
    assert set(predict_names(classifier, population, LYMPHOCYTES)) == {"Lymphocyte"}
    assert set(predict_names(classifier, population, BLASTS)) == {RULE_BASED_TYPES[LARGE].name}


def test_distinct_subpopulation_absorbs_nothing(population):
    classifier = fit_classifier(population, {"Plasma cell": PLASMA_CELLS})
    assert np.mean(predict_names(classifier, population, PLASMA_CELLS) == "Plasma cell") > 0.5
    assert np.mean(predict_names(classifier, population, LYMPHOCYTES) == SMALL_NAME) > 0.99


def test_subpopulation_keeps_its_cells_beside_an_absorbing_class(population):
    classifier = fit_classifier(population, {"Lymphocyte": LYMPHOCYTES, "Plasma": PLASMA_CELLS})
    assert np.mean(predict_names(classifier, population, PLASMA_CELLS) == "Plasma") > 0.5
    assert np.mean(predict_names(classifier, population, LYMPHOCYTES) == "Lymphocyte") > 0.99


def test_three_labels_absorb_nothing(population):
    classifier = fit_classifier(population, {"Lymphocyte": LYMPHOCYTES}, label_count=3)
    assert np.mean(predict_names(classifier, population, LYMPHOCYTES) == SMALL_NAME) > 0.9


def test_rule_based_type_that_is_used_as_a_label_is_not_absorbed(population):
    classifier = fit_classifier(population, {"Lymphocyte": LYMPHOCYTES, SMALL_NAME: LYMPHOCYTES})
    assert SMALL_NAME in predict_names(classifier, population, LYMPHOCYTES)


def test_absorption_survives_serialisation(population):
    descriptions, tensors = fit_classifier(population, {"Lymphocyte": LYMPHOCYTES}).serialise()
    classifier = CellClassifier.deserialise(descriptions, tensors, CellRules.RELATIVE)
    assert set(predict_names(classifier, population, LYMPHOCYTES)) == {"Lymphocyte"}


@pytest.mark.parametrize("has_stage", [False, True])
def test_review_reaches_rare_and_large_cells_early(population, has_stage):
    inputs, rule_types, groups = population
    (stage,) = fit_classifier(population, {"Lymphocyte": LYMPHOCYTES}).stages
    rng = np.random.default_rng(0)
    indices = select_review_cells(inputs, rule_types, stage if has_stage else None, 25, rng)
    assert len(set(indices)) == 25
    counts = np.bincount(groups[indices[:20]], minlength=4)
    assert counts[BLASTS] >= 5
    assert counts[FIBROBLASTS] >= 2
