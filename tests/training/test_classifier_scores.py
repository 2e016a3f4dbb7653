"""The table of a retraining, and its advice on what to label next."""

import numpy as np
import pytest

from qulymph.training.classifier_scores import CellClassifierScores


def score_pairs(pair_counts, unknown_classes=()):
    """Score `pair_counts`, which counts the cells by label and held-out prediction."""
    labels, predictions = np.repeat(list(pair_counts), list(pair_counts.values()), 0).T
    predictions_by_phase = {"before": np.full(len(labels), "", object), "after": predictions}
    known_classes = {"before": (), "after": set(labels) - set(unknown_classes)}
    return CellClassifierScores.from_predictions(
        labels, predictions_by_phase, known_classes, "patch"
    )


def test_table_lists_the_weakest_class_first():
    scores = score_pairs({("A", "A"): 90, ("B", "B"): 10, ("B", "A"): 10})
    assert scores.to_table()[1:] == [
        ["B", "20", "50%", "100%", "It is taken for A: label more of both."],
        ["A", "90", "100%", "90%", "Enough for now."],
    ]
    assert scores.describe().startswith("Label next: B.")


@pytest.mark.parametrize(
    ("pair_counts", "unknown_classes", "expected"),
    [
        ({("B", "A"): 2}, ["B"], "label at least 1 more"),
        ({("B", "A"): 9}, ["B"], "in other parts of the slide"),
        ({("B", "B"): 12}, [], "Label 8 more"),
        ({("B", "B"): 20, ("A", "B"): 10}, [], "It takes cells of A"),
        ({("B", "B"): 10, ("B", "Large (by shape)"): 20}, [], "Many are missed"),
    ],
)
def test_advice_names_the_cause(pair_counts, unknown_classes, expected):
    scores = score_pairs({("A", "A"): 100} | pair_counts, unknown_classes)
    assert expected in scores.advice["B"]
    assert next(iter(scores.advice)) == "B"
    assert (scores.classes["B"]["recall_after"] is None) == bool(unknown_classes)


def test_single_class_needs_a_second_and_sufficient_classes_need_nothing():
    assert "Label next: a second class" in str(score_pairs({("A", "A"): 50}))
    assert "Every class has enough" in str(score_pairs({("A", "A"): 50, ("B", "B"): 50}))
