"""The HTML report of an evaluation, with its plots and its worst errors."""

import base64
import io
from functools import cache
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from qulymph.evaluation.baselines import BASELINE_NAMES
from qulymph.evaluation.folds import Fold
from qulymph.evaluation.metrics import Predictions, compute_reliability
from qulymph.evaluation.predictions import MethodPredictions
from qulymph.reporting.html import render_template
from qulymph.reporting.images import render_crop
from qulymph.slides.tiling import PATCH_UM
from qulymph.training.dataset import BagDataset

_MAX_ERRORS_PER_METHOD = 4
_ERROR_PATCH_PX = 256
_CURVE_COLUMNS = {"Loss": (1, 2), "Accuracy": (3, 4)}
"""The training and validation columns of a training curve; column 0 is the step."""


def _to_data_url(figure: Figure, split_label: str) -> str:
    """Encode `figure` as a PNG that states the split, since it may be copied out of the page."""
    figure.supxlabel(split_label, fontsize=8)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _plot_roc_and_reliability(predictions: Predictions, classes: list[str]) -> Figure:
    figure = Figure((7, 3.4), layout="constrained")
    roc_axes, reliability_axes = figure.subplots(1, 2)
    lines = []
    names = []
    for label in np.unique(predictions.labels):
        is_positive = predictions.labels == label
        if is_positive.all():
            continue
        false_positive_rates, recalls, _ = roc_curve(
            is_positive, predictions.probabilities[:, label]
        )
        lines += roc_axes.plot(false_positive_rates, recalls)
        names.append(classes[label])
    roc_axes.legend(lines, names, fontsize=8)
    roc_axes.set(title="ROC", xlabel="1 − specificity", ylabel="Recall")
    confidences, accuracies, counts = compute_reliability(predictions).T
    reliability_axes.scatter(confidences, accuracies, s=15 + 200 * counts / counts.sum())
    reliability_axes.set(title="Reliability", xlabel="Confidence", ylabel="Accuracy")
    for axes in roc_axes, reliability_axes:
        axes.plot([0, 1], [0, 1], ":", color="grey")
    return figure


def _plot_training_curves(stage: str, curves: list[NDArray[np.float64]]) -> Figure:
    figure = Figure((7, 2.6), layout="constrained")
    figure.suptitle(stage, fontsize=10)
    x_label = "Penalty: 10 to the power of minus" if stage.endswith("head") else "Step"
    for axes, metric in zip(figure.subplots(1, 2), _CURVE_COLUMNS, strict=True):
        training_column, validation_column = _CURVE_COLUMNS[metric]
        for curve in curves:
            lines = axes.plot(curve[:, 0], curve[:, training_column], "C0", alpha=0.5)
            lines += axes.plot(curve[:, 0], curve[:, validation_column], "C1", alpha=0.5)
        axes.set(xlabel=x_label, ylabel=metric)
    axes.legend(lines, ["Training", "Held out inside the fold"], fontsize=8)
    return figure


def _group_curves_by_stage(folds: list[Fold]) -> dict[str, list[NDArray[np.float64]]]:
    """Collect the curves of all folds and ensemble members under the name of their stage."""
    curves: dict[str, list[NDArray[np.float64]]] = {}
    for fold in folds:
        for name, curve in fold.training_curves.items():
            stage = name.rpartition(", network")[0] or name
            curves.setdefault(stage, []).append(curve)
    return curves


def _collect_worst_errors(
    dataset: BagDataset, methods: list[MethodPredictions], split_label: str
) -> dict[str, list[dict[str, Any]]]:
    """Return each method's worst rows of predictions.csv, with `images` of slide and top patch."""

    @cache
    def render_images(slide_index: int, patch: tuple[int, ...]) -> list[NDArray[np.uint8]]:
        sample = dataset.samples[slide_index]
        with sample.open_slide() as slide:
            analysis = dataset.pipeline.analyse_slide(
                slide, sample.area_px, model_config=dataset.stores[0].configs[0]
            )
            return [
                analysis.read_thumbnail(),
                render_crop(slide, np.array(patch) * PATCH_UM, size_px=_ERROR_PATCH_PX),
            ]

    return {
        predictions.method: [
            {
                **predictions.format_slide_row(row, split_label),
                "images": render_images(row.slide_index, row.prediction.top_patch),
            }
            for row in predictions.find_worst_errors(_MAX_ERRORS_PER_METHOD)
            if row.prediction.top_patch and dataset.has_slides
        ]
        for predictions in methods
    }


def render_evaluation(
    metrics: dict[str, Any],
    dataset: BagDataset,
    folds: list[Fold],
    methods: list[MethodPredictions],
) -> str:
    """Return the text of report.html. `metrics` is the content of metrics.json."""
    split_label = metrics["split"]
    with rc_context({"text.parse_math": False}):  # A class name may contain a $.
        method_plots = {
            predictions.method: _to_data_url(
                _plot_roc_and_reliability(predictions.arrays, dataset.classes), split_label
            )
            for predictions in methods
            if predictions.method not in BASELINE_NAMES
        }
        training_plots = [
            _to_data_url(_plot_training_curves(stage, curves), split_label)
            for stage, curves in _group_curves_by_stage(folds).items()
        ]
    return render_template(
        "evaluation.html",
        **metrics,
        method_plots=method_plots,
        training_plots=training_plots,
        worst_errors=_collect_worst_errors(dataset, methods, split_label),
    )
