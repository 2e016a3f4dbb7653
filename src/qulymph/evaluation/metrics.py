"""Metrics of held-out predictions, with confidence intervals that resample cases, not slides."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array

BOOTSTRAP_DRAW_COUNT = 2000
_PERMUTATION_COUNT = 5000
type FloatArray = NDArray[np.float64]
type Interval = dict[str, float | None]
"""An estimate and its 95% confidence interval, under the keys `value`, `low` and `high`."""
_UNDEFINED_INTERVAL: Interval = {"value": None, "low": None, "high": None}


@dataclass
class Predictions:
    """One row for each slide in each repeat of the cross-validation."""

    labels: NDArray[np.int64]
    """(N,): the true class index."""
    cases: NDArray[np.int64]
    """(N,): the case number; rows of one case are resampled together."""
    probabilities: FloatArray
    """(N, C): the predicted probability of each class."""

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        """(N,): whether the most probable class is the true one."""
        return np.asarray(self.probabilities.argmax(1) == self.labels)

    def select(self, mask: NDArray[np.bool_]) -> Predictions:
        """Return the rows where the (N,) `mask` is true."""
        return Predictions(self.labels[mask], self.cases[mask], self.probabilities[mask])


def _build_interval(value: float, lower_draws: FloatArray, upper_draws: FloatArray) -> Interval:
    """Return the 95% percentile interval, widened to contain `value`."""
    low = min(np.quantile(lower_draws, 0.025), value)
    high = max(np.quantile(upper_draws, 0.975), value)
    return {"value": float(value), "low": float(low), "high": float(high)}


def _build_padded_interval(value: float, draws: FloatArray, added_fraction: FloatArray) -> Interval:
    """Return the interval of `draws` with an added case that has `added_fraction` of the weight."""
    lower_draws = draws * (1 - added_fraction)
    return _build_interval(value, lower_draws, lower_draws + added_fraction)


class _Bootstrap:
    """A Bayesian bootstrap of the cases.

    A metric's lower bound adds one incorrect case, and its upper bound one correct case. For
    independent slides this is the Clopper-Pearson interval, for any number and order of classes.
    """

    def __init__(self, case_ids: NDArray[np.int64]) -> None:
        rng = np.random.default_rng(0)
        self._case_indices = np.unique(case_ids, return_inverse=True)[1]
        case_count = self._case_indices.max() + 1
        self._case_weights = rng.exponential(size=(BOOTSTRAP_DRAW_COUNT, case_count))
        self._added_weights = rng.exponential(size=BOOTSTRAP_DRAW_COUNT)

    def _aggregate_by_case(self, values: NDArray[Any]) -> FloatArray:
        return np.asarray(np.bincount(self._case_indices, values), float)

    def _compute_added_fraction(self, row_weights: NDArray[Any]) -> FloatArray:
        """Return the added case's fraction of the total weight in each draw."""
        totals = self._aggregate_by_case(row_weights)
        added = self._added_weights * (totals @ totals) / totals.sum()
        return np.asarray(added / (added + self._case_weights @ totals))

    def estimate_rate(self, is_success: NDArray[np.bool_], row_weights: NDArray[Any]) -> Interval:
        """Return the weighted fraction of the (N,) rows that are successes."""
        if not row_weights.any():
            return dict(_UNDEFINED_INTERVAL)
        successes = self._aggregate_by_case(is_success * row_weights)
        totals = self._aggregate_by_case(row_weights)
        draws = (self._case_weights @ successes) / (self._case_weights @ totals)
        value = successes.sum() / totals.sum()
        return _build_padded_interval(value, draws, self._compute_added_fraction(row_weights))

    def _compute_aucs(self, scores: FloatArray, is_positive: NDArray[np.bool_]) -> FloatArray:
        """Return the AUC with equal weights, followed by that of each draw.

        All draws are one matrix product; `roc_auc_score` for each draw is over 50 times slower.
        """
        ranks = np.unique(scores, return_inverse=True)[1]
        weights = np.vstack([np.ones(self._case_weights.shape[1]), self._case_weights])
        positives = weights @ coo_array((is_positive.astype(float), (self._case_indices, ranks)))
        negatives = weights @ coo_array(((~is_positive).astype(float), (self._case_indices, ranks)))
        concordant = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
        return np.asarray(concordant / (positives.sum(1) * negatives.sum(1))).clip(0, 1)

    def estimate_aucs(self, predictions: Predictions) -> tuple[list[Interval], Interval]:
        """Return the one-versus-rest AUC of each class, and the mean over those that have one."""
        intervals = []
        class_aucs = []
        added_fractions = []
        for label, scores in enumerate(predictions.probabilities.T):
            is_positive = predictions.labels == label
            if is_positive.all() or not is_positive.any():
                intervals.append(dict(_UNDEFINED_INTERVAL))
                continue
            aucs = self._compute_aucs(scores, is_positive)
            # The added case joins the positives or the negatives, wherever it has more weight.
            added_fraction = np.maximum(
                self._compute_added_fraction(is_positive),
                self._compute_added_fraction(~is_positive),
            )
            intervals.append(_build_padded_interval(aucs[0], aucs[1:], added_fraction))
            class_aucs.append(aucs)
            added_fractions.append(added_fraction)
        if not class_aucs:
            return intervals, dict(_UNDEFINED_INTERVAL)
        mean_aucs = np.mean(class_aucs, 0)
        # One added case affects two classes: the true one and the predicted one.
        mean_fraction = np.mean(added_fractions, 0) * 2 / len(class_aucs)
        return intervals, _build_padded_interval(mean_aucs[0], mean_aucs[1:], mean_fraction)


def _convert_jaccard_to_f1(jaccard: Interval) -> Interval:
    """Return F1, which is an increasing function of the Jaccard index, itself a plain rate."""
    return {
        key: None if value is None else 2 * value / (1 + value) for key, value in jaccard.items()
    }


def _estimate_intervals(predictions: Predictions, classes: list[str]) -> dict[str, Any]:
    bootstrap = _Bootstrap(predictions.cases)
    labels = predictions.labels
    is_correct = predictions.is_correct
    predicted_labels = predictions.probabilities.argmax(1)
    aucs, mean_auc = bootstrap.estimate_aucs(predictions)
    metrics: dict[str, Any] = {
        "accuracy": bootstrap.estimate_rate(is_correct, np.ones(len(labels))),
        "balanced_accuracy": bootstrap.estimate_rate(is_correct, 1 / np.bincount(labels)[labels]),
        "auc_mean": mean_auc,
        "auc": dict(zip(classes, aucs, strict=True)),
        "precision": {},
        "recall": {},
        "specificity": {},
        "f1": {},
    }
    for label, name in enumerate(classes):
        is_actual = labels == label
        is_predicted = predicted_labels == label
        jaccard = bootstrap.estimate_rate(is_correct, is_actual | is_predicted)
        metrics["precision"][name] = bootstrap.estimate_rate(is_actual, is_predicted)
        metrics["recall"][name] = bootstrap.estimate_rate(is_predicted, is_actual)
        metrics["specificity"][name] = bootstrap.estimate_rate(~is_predicted, ~is_actual)
        metrics["f1"][name] = _convert_jaccard_to_f1(jaccard)
    return metrics


def compute_reliability(predictions: Predictions, bin_count: int = 10) -> FloatArray:
    """Return (B, 3): mean confidence, accuracy and row count of each non-empty confidence bin."""
    confidences = predictions.probabilities.max(1)
    bin_indices = np.minimum(confidences * bin_count, bin_count - 1).astype(int)
    counts = np.bincount(bin_indices)
    is_used = counts > 0
    confidence_sums = np.bincount(bin_indices, confidences)[is_used]
    correct_counts = np.bincount(bin_indices, predictions.is_correct)[is_used]
    counts = counts[is_used]
    return np.column_stack([confidence_sums / counts, correct_counts / counts, counts])


def compute_metrics(predictions: Predictions, classes: list[str]) -> dict[str, Any]:
    """Return the classification and calibration metrics, under their keys in metrics.json."""
    identity = np.eye(len(classes))
    true_one_hot = identity[predictions.labels]
    predicted_one_hot = identity[predictions.probabilities.argmax(1)]
    errors = np.abs(true_one_hot - predictions.probabilities)
    confidences, accuracies, counts = compute_reliability(predictions).T
    return _estimate_intervals(predictions, classes) | {
        "confusion": (true_one_hot.T @ predicted_one_hot).astype(int).tolist(),
        "mae": errors.mean(),
        "mse": (errors**2).mean(),
        "mape": 100 * errors[true_one_hot > 0].mean(),
        "mean_confidence": predictions.probabilities.max(1).mean(),
        "calibration_error": np.average(np.abs(confidences - accuracies), weights=counts),
    }


def compare_accuracy(first: Predictions, second: Predictions) -> dict[str, float | None]:
    """Return the accuracy of `first` minus that of `second` on the same rows, as an `Interval`.

    The additional key `p` is the two-sided p-value of a permutation test that swaps entire cases.
    """
    rng = np.random.default_rng(0)
    case_indices = np.unique(first.cases, return_inverse=True)[1]
    differences = np.bincount(case_indices, first.is_correct.astype(float) - second.is_correct)
    case_sizes = np.bincount(case_indices)

    nonzero_differences = differences[differences != 0]
    signs = rng.choice(np.array([-1, 1], np.int8), (_PERMUTATION_COUNT, len(nonzero_differences)))
    extreme_count = (np.abs(signs @ nonzero_differences) >= abs(differences.sum())).sum()
    p_value = (1 + extreme_count) / (1 + _PERMUTATION_COUNT)

    # The prior adds half a case in favour of each method, as in the Jeffreys interval.
    case_weights = rng.exponential(size=(BOOTSTRAP_DRAW_COUNT, len(case_sizes)))
    prior_weights = rng.gamma(0.5, size=(BOOTSTRAP_DRAW_COUNT, 2))
    weights = np.hstack([case_weights, prior_weights])
    mean_size = case_sizes.mean()
    draws = weights @ np.r_[differences, mean_size, -mean_size]
    draws /= weights @ np.r_[case_sizes, mean_size, mean_size]
    interval = _build_interval(differences.sum() / case_sizes.sum(), draws, draws)
    return interval | {"p": float(p_value)}
