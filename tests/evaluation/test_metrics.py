"""The metrics against scikit-learn, and seeded simulations of their confidence intervals."""

import numpy as np
import pytest
from evaluation_factories import build_cohort
from scipy.special import softmax
from scipy.stats import beta
from sklearn import metrics as sklearn_metrics

from qulymph.evaluation.baselines import predict_class_frequencies
from qulymph.evaluation.metrics import Predictions, compare_accuracy, compute_metrics

CLASS_METRICS = "precision", "recall", "specificity", "f1", "auc"


@pytest.mark.parametrize("class_count", [2, 4])
def test_point_estimates_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    classes = list("abcd")[:class_count]
    labels = rng.integers(0, class_count, 90)
    one_hot = np.eye(class_count)[labels]
    probabilities = rng.dirichlet(np.ones(class_count), 90).round(1) + 0.2 * one_hot
    predicted = probabilities.argmax(1)

    actual = compute_metrics(Predictions(labels, np.arange(90) // 3, probabilities), classes)

    precision, recall, f1, _ = sklearn_metrics.precision_recall_fscore_support(
        labels, predicted, average=None
    )
    expected = {"precision": precision, "recall": recall, "f1": f1, "auc": [], "specificity": []}
    for label in range(class_count):
        auc = sklearn_metrics.roc_auc_score(labels == label, probabilities[:, label])
        specificity = sklearn_metrics.recall_score(labels != label, predicted != label)
        expected["auc"].append(auc)
        expected["specificity"].append(specificity)
    for key, values in expected.items():
        assert [actual[key][name]["value"] for name in classes] == pytest.approx(values)
    assert actual["balanced_accuracy"]["value"] == pytest.approx(
        sklearn_metrics.balanced_accuracy_score(labels, predicted)
    )
    assert actual["mse"] == pytest.approx(
        sklearn_metrics.mean_squared_error(one_hot, probabilities)
    )


@pytest.mark.parametrize("slides_per_case", [1, 30])
def test_interval_and_p_value_do_not_depend_on_slides_per_case(slides_per_case):
    cases = np.arange(9).repeat(slides_per_case)
    labels = cases % 3
    perfect = Predictions(labels, cases, np.eye(3)[labels])
    constant = Predictions(labels, cases, np.eye(3)[np.zeros_like(labels)])
    lower_bound = compute_metrics(perfect, list("abc"))["accuracy"]["low"]
    assert lower_bound == pytest.approx(beta.ppf(0.025, 9, 1), abs=0.03)
    assert compare_accuracy(perfect, constant)["p"] == pytest.approx(2 / 2**6, abs=0.01)


def test_intervals_do_not_depend_on_class_order():
    rng = np.random.default_rng(0)
    classes = np.array(list("abcde"))
    cases = np.arange(30) // 2
    labels = rng.integers(0, 4, 30)
    probabilities = rng.dirichlet(np.ones(5), 30) + 0.3 * np.eye(5)[labels]
    expected = compute_metrics(Predictions(labels, cases, probabilities), classes.tolist())
    order = np.array([4, 2, 0, 3, 1])
    permuted = Predictions(order.argsort()[labels], cases, probabilities[:, order])
    actual = compute_metrics(permuted, classes[order].tolist())
    for key in CLASS_METRICS:
        for name in classes:
            assert actual[key][name] == pytest.approx(expected[key][name])
    assert expected["recall"]["e"]["value"] is None
    assert expected["auc"]["e"]["value"] is None


@pytest.mark.parametrize("class_count", [2, 3, 9])
def test_intervals_of_correct_predictions_are_clopper_pearson(class_count):
    labels = np.arange(18) % class_count
    classes = list("abcdefghi")[:class_count]
    predictions = Predictions(labels, np.arange(18), np.eye(class_count)[labels])
    metrics = compute_metrics(predictions, classes)
    class_size = 18 // class_count
    intervals = [(metrics[key], 18) for key in ("accuracy", "balanced_accuracy")]
    for name in classes:
        intervals += [(metrics[key][name], class_size) for key in ("precision", "recall")]
        intervals.append((metrics["specificity"][name], 18 - class_size))
    for interval, case_count in intervals:
        assert interval["low"] == pytest.approx(beta.ppf(0.025, case_count, 1), abs=0.04)


def measure_coverage(class_sizes, separation, trial_count):
    """Return, for each metric, the fraction of intervals that contain its population value."""
    rng = np.random.default_rng(0)
    classes = [str(label) for label in range(len(class_sizes))]

    def simulate_intervals(labels, cases):
        logits = rng.normal(size=(len(labels), len(classes)))
        probabilities = softmax(logits + separation * np.eye(len(classes))[labels], axis=-1)
        metrics = compute_metrics(Predictions(labels, cases, probabilities), classes)
        overall = {key: metrics[key] for key in ("accuracy", "balanced_accuracy", "auc_mean")}
        return overall | {key: metrics[key][classes[-1]] for key in CLASS_METRICS}

    labels = np.arange(len(classes)).repeat(class_sizes)
    population_labels = labels.repeat(20_000 // len(labels))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qulymph.evaluation.metrics.BOOTSTRAP_DRAW_COUNT", 2)
        population = simulate_intervals(population_labels, np.zeros_like(population_labels))
    is_covered = {key: [] for key in population}
    for _ in range(trial_count):
        for key, interval in simulate_intervals(labels, np.arange(len(labels))).items():
            if interval["value"] is not None:
                true_value = population[key]["value"]
                is_covered[key].append(interval["low"] <= true_value <= interval["high"])
    return {key: np.mean(flags) for key, flags in is_covered.items()}


@pytest.mark.parametrize(("class_sizes", "separation"), [([20, 4], 1.5), ([4] * 6, 3)])
def test_intervals_cover_the_population_value(class_sizes, separation):
    assert min(measure_coverage(class_sizes, separation, 150).values()) >= 0.9


def test_single_class_test_cohort_has_no_auc_and_does_not_affect_the_majority_baseline():
    cohort = build_cohort(np.array([0, 0, 0, 1, 2] + [1] * 9))
    probabilities = predict_class_frequencies(
        cohort.select_slides(np.arange(5)), cohort.select_slides(np.arange(5, 14))
    )
    assert probabilities.tolist() == [[0.6, 0.2, 0.2]] * 9
    predictions = Predictions(np.ones(9, int), np.arange(9), probabilities)
    metrics = compute_metrics(predictions, cohort.classes)
    assert metrics["auc_mean"]["value"] is None
    assert metrics["balanced_accuracy"]["value"] == 0
