"""The result of a cross-validation: its metrics, and the files that it can be saved as."""

import json
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from typing import Any

from qulymph.evaluation.baselines import (
    BASELINE_NAMES,
    LINEAR_PROBE_BASELINE,
    TRIVIAL_BASELINE_NAMES,
)
from qulymph.evaluation.folds import Fold
from qulymph.evaluation.metrics import compare_accuracy
from qulymph.evaluation.predictions import MethodPredictions
from qulymph.evaluation.report import Evaluation
from qulymph.filesystem import create_directory_atomically
from qulymph.reporting.summary import RESEARCH_ONLY
from qulymph.reporting.tables import CASE_TABLE_FILE, write_csv
from qulymph.storage.schemas import RESULTS_FORMAT
from qulymph.training.dataset import BagDataset

_SPLIT_LABELS = {
    "case": "by case",
    "site": "by site",
    "cohort": "second cohort",
    "image": "BY IMAGE: patients leak, so figures are too high",
}
_SIGNIFICANCE_LEVEL = 0.05


def _find_unproven_methods(comparisons: list[dict[str, Any]]) -> set[str]:
    """Return the methods that are not significantly better than every trivial baseline."""
    return {
        comparison["first"]
        for comparison in comparisons
        if comparison["second"] in TRIVIAL_BASELINE_NAMES
        and not (comparison["value"] > 0 and comparison["p"] < _SIGNIFICANCE_LEVEL)
    }


def _describe_probe_outcome(comparisons: list[dict[str, Any]]) -> str:
    """Return a sentence on the methods that are significantly worse than the probe, or ''."""
    names = ", ".join(
        comparison["first"]
        for comparison in comparisons
        if comparison["second"] == LINEAR_PROBE_BASELINE
        and comparison["value"] < 0
        and comparison["p"] < _SIGNIFICANCE_LEVEL
    )
    return f"These methods are less accurate than the linear probe: {names}." if names else ""


def _describe_baseline_outcome(
    methods: list[str], comparisons: list[dict[str, Any]]
) -> dict[str, str]:
    """Return the sentences `verdict`, and `baseline_warning`, which is '' if no method failed."""
    unproven = _find_unproven_methods(comparisons)
    winner_names = ", ".join(name for name in methods if name not in {*unproven, *BASELINE_NAMES})
    unproven_names = ", ".join(method for method in methods if method in unproven)
    success = warning = ""
    if not winner_names:
        warning = "No method beat the trivial baselines: any lead over one of them may be chance."
    else:
        success = f"These methods beat the trivial baselines: {winner_names}."
        if unproven_names:
            warning = f"These methods did not beat the trivial baselines: {unproven_names}."
    warning = f"{warning} {_describe_probe_outcome(comparisons)}".strip()
    return {"verdict": f"{success} {warning}".strip(), "baseline_warning": warning}


def _encode_metrics(metrics: dict[str, Any]) -> str:
    return json.dumps(metrics, indent=2, ensure_ascii=False, allow_nan=False)


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """The completed folds of `cross_validate`."""

    dataset: BagDataset
    folds: list[Fold]
    split: str
    """'case', 'site', 'image', or 'cohort' for a separate test cohort."""

    @cached_property
    def _methods(self) -> list[MethodPredictions]:
        return [
            MethodPredictions.from_folds(method, self.dataset, self.folds)
            for method in self.folds[0].predictions
        ]

    @property
    def _has_case_results(self) -> bool:
        """In a split by image, each slide's model was trained on other slides of the same case."""
        return self.split != "image"

    @property
    def _split_label(self) -> str:
        label = _SPLIT_LABELS[self.split]
        if self.split == "case" and not all(sample.case for sample in self.dataset.samples):
            label = "cases not named: patients may leak"
        return f"{label}; synthetic" if self.dataset.is_synthetic else label

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json; docs/training.md describes the metrics."""
        configs = [config for store in self.dataset.stores for config in store.configs]
        encoders = [title for config in configs for title in config.feature_titles]
        rows = self._methods[0].rows
        method_metrics = {
            predictions.method: {
                **predictions.compute_slide_metrics(),
                "by_case": predictions.compute_case_metrics() if self._has_case_results else None,
            }
            for predictions in self._methods
        }
        comparisons = [
            {
                "first": first.method,
                "second": second.method,
                **compare_accuracy(first.arrays, second.arrays),
            }
            for first, second in combinations(self._methods, 2)
            if first.method not in BASELINE_NAMES
        ]
        metrics = {
            "format": RESULTS_FORMAT,
            "use": RESEARCH_ONLY,
            "qulymph": version("qulymph"),
            "synthetic": self.dataset.is_synthetic,
            "split": self._split_label,
            "classes": self.dataset.classes,
            "slides": len({row.slide_index for row in rows}),
            "cases": len({row.sample.case or row.sample.name for row in rows}),
            "repeats": self.folds[-1].repeat,
            "seed": self.folds[0].seed,
            "preset": "paper" if configs[0].paper_preset else None,
            "fine_tuned": any(config.fine_tuned for config in configs),
            "encoders": list(dict.fromkeys(encoders)),
            "notes": self.dataset.warnings,
            "methods": method_metrics,
            "comparisons": comparisons,
            **_describe_baseline_outcome(list(method_metrics), comparisons),
        }
        # The round trip converts NumPy scalars to Python's types.
        return dict(json.loads(_encode_metrics(metrics)))

    def save(self, directory: str | Path) -> Evaluation:
        """Write metrics.json, report.html, predictions.csv and cases.csv into `directory`."""
        from qulymph.evaluation.html import render_evaluation

        report = render_evaluation(self.metrics, self.dataset, self.folds, self._methods)
        slide_rows = []
        case_rows = []
        for predictions in self._methods:
            for row in predictions.rows:
                slide_rows.append(predictions.format_slide_row(row, self._split_label))
            if self._has_case_results:
                case_rows += predictions.format_case_rows(self._split_label)
        texts = {"metrics.json": _encode_metrics(self.metrics), "report.html": report}
        with create_directory_atomically(Path(directory)) as staging_directory:
            write_csv(staging_directory / "predictions.csv", slide_rows)
            if self._has_case_results:
                write_csv(staging_directory / CASE_TABLE_FILE, case_rows)
            for file_name, text in texts.items():
                (staging_directory / file_name).write_text(text, encoding="utf-8", errors="replace")
        return Evaluation(Path(directory), self.metrics)
