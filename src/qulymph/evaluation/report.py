"""A saved evaluation, and its plain-text summaries."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qulymph.evaluation.metrics import Interval
from qulymph.reporting.summary import RESEARCH_ONLY


def _format_value(interval: Interval) -> str:
    return "-" if interval["value"] is None else f"{interval['value']:.2f}"


def _format_interval(interval: Interval) -> str:
    if interval["value"] is None:
        return "-"
    return "{value:.2f} ({low:.2f}-{high:.2f})".format_map(interval)


def _format_table(rows: list[list[str]]) -> list[str]:
    """Return one line per row, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


@dataclass(frozen=True)
class Evaluation:
    """An evaluation that has been written to disk. `str` gives a table of its metrics."""

    folder: Path
    """The output directory."""
    metrics: dict[str, Any]
    """The content of metrics.json."""

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / "report.html"

    @property
    def headline(self) -> str:
        """The accuracy of each method, in a few lines for a dialog."""
        lines = [self.metrics["verdict"], f"Accuracy on {self._describe_test_set()}"]
        for method, metrics in self.metrics["methods"].items():
            lines.append(f"{method}: {_format_interval(metrics['accuracy'])}")
        return "\n".join([*lines, RESEARCH_ONLY])

    def _describe_test_set(self) -> str:
        template = "{slides} slides from {cases} cases ({split}), with 95% intervals."
        return template.format_map(self.metrics)

    def __str__(self) -> str:
        classes = self.metrics["classes"]
        auc_headers = [f"AUC {name}" for name in classes]
        rows = [["Method", "Accuracy", "Balanced", *auc_headers, "AUC mean", "Called"]]
        for method, metrics in self.metrics["methods"].items():
            rows.append(
                [
                    method,
                    _format_interval(metrics["accuracy"]),
                    _format_interval(metrics["balanced_accuracy"]),
                    *(_format_value(metrics["auc"][name]) for name in classes),
                    _format_interval(metrics["auc_mean"]),
                    f"{metrics['called']:.0%}",
                ]
            )
        lines = [self.metrics["verdict"], self._describe_test_set(), *_format_table(rows)]
        lines += [f"Network: {encoder}" for encoder in self.metrics["encoders"]]
        return "\n".join([*lines, f"Report: {self.report}", RESEARCH_ONLY])
