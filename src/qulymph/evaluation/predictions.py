"""One method's held-out predictions from all folds, per slide and per case."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from qulymph.evaluation.folds import Fold, FoldPrediction
from qulymph.evaluation.metrics import Predictions, compute_metrics
from qulymph.reporting.tables import build_case_row, build_probability_columns
from qulymph.subtyping.prediction import CaseResult, SlideOutcome, aggregate_case
from qulymph.training.dataset import BagDataset
from qulymph.training.samples import Sample


class SlideRow(NamedTuple):
    """The prediction for one test slide in one repeat."""

    slide_index: int
    sample: Sample
    fold: Fold
    prediction: FoldPrediction


class _CaseRow(NamedTuple):
    repeat: int
    result: CaseResult
    diagnoses: list[str]
    first_row_index: int


@dataclass(frozen=True)
class MethodPredictions:
    """Every held-out prediction of one method."""

    method: str
    classes: list[str]
    rows: list[SlideRow]
    arrays: Predictions
    """The labels, cases and probabilities of `rows`."""

    @classmethod
    def from_folds(cls, method: str, dataset: BagDataset, folds: list[Fold]) -> Self:
        """Concatenate the predictions of `method` in the completed `folds`."""
        rows = [
            SlideRow(slide_index, dataset.samples[slide_index], fold, prediction)
            for fold in folds
            for slide_index, prediction in zip(
                fold.test.slide_indices.tolist(), fold.predictions[method], strict=True
            )
        ]
        slide_indices = [row.slide_index for row in rows]
        cohort = folds[0].test
        probabilities = np.array([row.prediction.probabilities for row in rows])
        arrays = Predictions(
            cohort.labels[slide_indices], cohort.cases[slide_indices], probabilities
        )
        return cls(method, dataset.classes, rows, arrays)

    def _key_by_class(self, prediction: FoldPrediction) -> dict[str, float]:
        return dict(zip(self.classes, prediction.probabilities.tolist(), strict=True))

    @cached_property
    def _case_rows(self) -> list[_CaseRow]:
        """The slides of each case, aggregated separately in each repeat."""
        indices_by_case: dict[tuple[int, str], list[int]] = {}
        for index, row in enumerate(self.rows):
            case_id = row.sample.case or row.sample.name
            indices_by_case.setdefault((row.fold.repeat, case_id), []).append(index)
        case_rows = []
        for (repeat, case_id), indices in indices_by_case.items():
            rows = [self.rows[index] for index in indices]
            slides = [
                SlideOutcome(self._key_by_class(row.prediction), row.prediction.no_call)
                for row in rows
            ]
            diagnoses = sorted({row.sample.diagnosis for row in rows})
            result = aggregate_case(case_id, slides)
            case_rows.append(_CaseRow(repeat, result, diagnoses, indices[0]))
        return case_rows

    def format_slide_row(self, row: SlideRow, split_label: str) -> dict[str, Any]:
        """Return the row of predictions.csv for `row`."""
        prediction = row.prediction
        return {
            "method": self.method,
            "file": row.sample.name,
            "case": row.sample.case,
            "fold": row.fold.number,
            "diagnosis": row.sample.diagnosis,
            "predicted": self.classes[prediction.probabilities.argmax()],
            **build_probability_columns(self._key_by_class(prediction)),
            "no_call": prediction.no_call.message if prediction.no_call else None,
            "site": row.sample.site,
            "repeat": row.fold.repeat,
            "split": split_label,
        }

    def format_case_rows(self, split_label: str) -> list[dict[str, Any]]:
        """Return this method's rows of cases.csv."""
        return [
            {
                "method": self.method,
                "diagnosis": " and ".join(case.diagnoses),
                **build_case_row(case.result),
                "repeat": case.repeat,
                "split": split_label,
            }
            for case in self._case_rows
        ]

    def compute_slide_metrics(self) -> dict[str, Any]:
        """Return the slide-level metrics: overall, and by fold, repeat and site."""
        is_correct = self.arrays.is_correct
        is_called = np.array([not row.prediction.no_call for row in self.rows])
        sites = np.array([row.sample.site for row in self.rows])

        def compute_group_accuracies(groups: list[int]) -> list[float]:
            return [is_correct[np.equal(groups, group)].mean() for group in np.unique(groups)]

        return compute_metrics(self.arrays, self.classes) | {
            "called": is_called.mean(),
            "accuracy_when_called": is_correct[is_called].mean() if is_called.any() else None,
            "accuracy_by_fold": compute_group_accuracies([row.fold.number for row in self.rows]),
            "accuracy_by_repeat": compute_group_accuracies([row.fold.repeat for row in self.rows]),
            "by_site": {
                site: compute_metrics(self.arrays.select(sites == site), self.classes)
                for site in np.unique(sites).tolist()
                if site
            },
        }

    def compute_case_metrics(self) -> dict[str, Any] | None:
        """Return the case-level metrics; None if no case can be scored.

        A case with two diagnoses has no single true class, and is not scored.
        """
        scored_cases = [case for case in self._case_rows if len(case.diagnoses) == 1]
        if not scored_cases:
            return None
        indices = [case.first_row_index for case in scored_cases]
        probabilities = [list(case.result.probabilities.values()) for case in scored_cases]
        predictions = Predictions(
            self.arrays.labels[indices], self.arrays.cases[indices], np.array(probabilities)
        )
        disagreeing_ids = {case.result.case for case in self._case_rows if case.result.disagreement}
        return compute_metrics(predictions, self.classes) | {"disagreeing": sorted(disagreeing_ids)}

    def find_worst_errors(self, max_count: int) -> list[SlideRow]:
        """Return the errors with the lowest probability for the true class, each slide once."""
        error_indices = np.flatnonzero(~self.arrays.is_correct)
        true_labels = self.arrays.labels[error_indices]
        true_probabilities = self.arrays.probabilities[error_indices, true_labels]
        worst_by_slide: dict[int, SlideRow] = {}
        for index in error_indices[np.argsort(true_probabilities, kind="stable")]:
            row = self.rows[index]
            worst_by_slide.setdefault(row.slide_index, row)
        return list(worst_by_slide.values())[:max_count]
