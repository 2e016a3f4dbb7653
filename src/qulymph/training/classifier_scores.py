"""The cross-validated scores of a retrained cell classifier, and what to label next."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from qulymph.training.cell_classifier import MIN_LABEL_COUNT

PHASES = "before", "after"
_RECOMMENDED_LABEL_COUNT = 20
_SUFFICIENT_SCORE = 0.8
"""A class with this recall and precision, and the recommended label count, needs no more labels."""
_NO_ADVICE = "Enough for now."

type ClassScores = dict[str, int | float | None]


@dataclass(frozen=True)
class CellClassifierScores:
    """Cross-validated recall and precision per class, before and after retraining."""

    split_by: str
    """The held-out unit, "slide" or "patch"."""
    classes: dict[str, ClassScores]
    """By class name: `labels`, and `recall` and `precision`, each with `_before` and `_after`.
    A score is None if it cannot be measured."""
    advice: dict[str, str]
    """By class name, a sentence on what to label next. The most urgent class comes first."""

    @classmethod
    def from_predictions(
        cls,
        labels: NDArray[np.str_],
        predictions_by_phase: Mapping[str, NDArray[np.object_]],
        known_classes: Mapping[str, Collection[str]],
        split_by: str,
    ) -> Self:
        """Score the (N,) held-out predictions of each phase against the (N,) `labels`.

        `known_classes` has, by phase, the classes that were still learned with some of their labels
        held out. The others have no score, since it would be 0 whatever the classifier's quality.
        """
        class_names = np.unique(labels).tolist()
        scores_by_class = {}
        for name in class_names:
            has_label = labels == name
            scores: ClassScores = {"labels": int(has_label.sum())}
            for phase, predictions in predictions_by_phase.items():
                is_predicted = predictions == name
                correct_count = (is_predicted & has_label).sum()
                scores[f"recall_{phase}"] = scores[f"precision_{phase}"] = None
                if name in known_classes[phase]:
                    scores[f"recall_{phase}"] = float(correct_count / has_label.sum())
                    if is_predicted.any() and len(class_names) > 1:
                        scores[f"precision_{phase}"] = float(correct_count / is_predicted.sum())
            scores_by_class[name] = scores
        advice = {
            name: _advise_labels(name, scores, labels, predictions_by_phase["after"], split_by)
            for name, scores in scores_by_class.items()
        }

        def rank_urgency(name: str) -> tuple[bool, float, float]:
            scores = scores_by_class[name]
            return advice[name] == _NO_ADVICE, _get_lowest_score(scores), scores["labels"] or 0

        ordered_advice = {name: advice[name] for name in sorted(advice, key=rank_urgency)}
        return cls(split_by, scores_by_class, ordered_advice)

    def to_table(self) -> list[list[str]]:
        """Return the column headings, followed by one row per class in the order of `advice`."""
        rows = [["Class", "Labels", "Found", "Correct", "Next step"]]
        for name, advice in self.advice.items():
            scores = self.classes[name]
            changes = [_format_change(scores, metric) for metric in ("recall", "precision")]
            rows.append([name, f"{scores['labels']:,}", *changes, advice])
        return rows

    def describe(self) -> str:
        """Return what to label next, and the meaning of the columns of `to_table`."""
        name, advice = next(iter(self.advice.items()))
        next_step = f"Label next: {name}. {advice}"
        if len(self.classes) == 1:
            next_step = f"Label next: a second class, to measure how often {name} is correct."
        elif advice == _NO_ADVICE:
            next_step = "Every class has enough labels for now; check the new types by eye."
        return (
            f"{next_step}\n\nFound (recall) is the share of a class's labelled cells that get that "
            "class. Correct (precision) is the share of the labelled cells that get it and do have "
            f"it. Both are measured on labels held out by {self.split_by}."
        )

    def __str__(self) -> str:
        rows = self.to_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        return "\n".join([*lines, "", self.describe()])


def _get_lowest_score(scores: ClassScores) -> float:
    """Return the lower of recall and precision after retraining; 0 if recall is not measured."""
    recall, precision = scores["recall_after"] or 0, scores["precision_after"]
    return recall if precision is None else min(recall, precision)


def _format_change(scores: ClassScores, metric: str) -> str:
    before, after = (scores[f"{metric}_{phase}"] for phase in PHASES)
    if after is None:
        return "not measured"
    return f"{after:.0%}" if before is None else f"{after:.0%} (was {before:.0%})"


def _advise_labels(
    name: str,
    scores: ClassScores,
    labels: NDArray[np.str_],
    predictions: NDArray[np.object_],
    split_by: str,
) -> str:
    """Return a sentence on the labels that would improve the class `name` most."""
    label_count = int(scores["labels"] or 0)
    if label_count < MIN_LABEL_COUNT:
        return f"Not learned yet: label at least {MIN_LABEL_COUNT - label_count} more."
    if scores["recall_after"] is None:
        location = "on another slide" if split_by == "slide" else "in other parts of the slide"
        return f"Label more {location}, so that it can be measured."
    lowest_score = _get_lowest_score(scores)
    if lowest_score >= _SUFFICIENT_SCORE:
        missing_count = _RECOMMENDED_LABEL_COUNT - label_count
        return f"Label {missing_count} more to confirm this." if missing_count > 0 else _NO_ADVICE
    if lowest_score < scores["recall_after"]:
        ((other_name, _),) = Counter(labels[(predictions == name) & (labels != name)]).most_common(
            1
        )
        return f"It takes cells of {other_name}: label more of both."
    ((other_name, _),) = Counter(predictions[(labels == name) & (predictions != name)]).most_common(
        1
    )
    if other_name in labels:
        return f"It is taken for {other_name}: label more of both."
    return "Many are missed: label more, and varied ones."
