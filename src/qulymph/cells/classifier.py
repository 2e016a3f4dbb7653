"""Inference with the cell classifier trained from corrections. It needs no pixels and no torch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.rule_based import CellRules
from qulymph.cells.table import MEASUREMENTS, CellTable, CellType

LOGIT_SCALE = 8.0
"""The parameter s of the CAMRI loss, which converts cosines to logits."""

_LOG_TRANSFORMED_COLUMNS = [
    MEASUREMENTS.index(name) for name in ("Area µm^2", "Perimeter µm", "Elongation")
]

type Weights = dict[str, NDArray[np.float32]]

# The name of each tensor in typer.safetensors, with its shape for D inputs and C classes.
_STORED_TENSOR_NAMES = {
    "input_mean": "mean",  # (D,)
    "input_std": "spread",  # (D,)
    "hidden_weight": "first",  # (D, hidden size)
    "hidden_bias": "bias",  # (1, hidden size)
    "embedding_weight": "second",  # (hidden size, embedding size)
    "class_centres": "centres",  # (embedding size, C)
    "gate_directions": "gates",  # (D, C)
    "gate_thresholds": "thresholds",  # (C,)
    "measurement_means": "typical",  # (len(MEASUREMENTS), C)
    "measurement_precisions": "strictness",  # (len(MEASUREMENTS), C)
}


def build_classifier_inputs(cells: CellTable) -> NDArray[np.float32]:
    """Return (N, D) inputs: the measurements, then the features, transformed to reduce skew."""
    inputs = np.hstack([cells.measurements, np.sqrt(cells.features, dtype=np.float32)])
    inputs[:, _LOG_TRANSFORMED_COLUMNS] = np.log(inputs[:, _LOG_TRANSFORMED_COLUMNS])
    return inputs


def compute_similarity(
    standardised_inputs: NDArray[np.float32], weights: Weights
) -> NDArray[np.float32]:
    """Return each cell's similarity (N,) to its most similar class, from (N, D) inputs.

    It is positive if the cell passes a class's gate threshold and its measurements are near that
    class's means.
    """
    measurements = standardised_inputs[:, : len(MEASUREMENTS)]
    means = weights["measurement_means"]
    precisions = weights["measurement_precisions"]
    squared_distances = measurements**2 @ precisions - 2 * measurements @ (means * precisions)
    squared_distances += (means**2 * precisions).sum(0)
    gate_scores = standardised_inputs @ weights["gate_directions"] - weights["gate_thresholds"]
    return np.asarray(np.minimum(gate_scores, 1 - squared_distances).max(1))


class StagePrediction(NamedTuple):
    """The output of one `ClassifierStage` for N cells."""

    probabilities: NDArray[np.float32]
    """(N, C), normalised over the stage's classes."""
    similarity: NDArray[np.float32]
    """(N,). Negative for a cell that resembles none of the stage's classes."""


@dataclass
class ClassifierStage:
    """An open-set classifier trained on the labels of one project."""

    classes: list[CellType]
    weights: Weights
    correction_id: str = ""
    """The ID of one of its training corrections, by which a project identifies its stage."""
    latest_label_time: float = 0.0
    """The time of its latest training label, in seconds since the epoch."""
    absorbing_classes: dict[str, list[str]] = field(default_factory=dict)
    """By the name of a rule-based type, the classes that absorb all of its remaining cells."""

    def predict(self, inputs: NDArray[np.float32]) -> StagePrediction:
        """Classify the (N, D) `inputs` that `build_classifier_inputs` returns."""
        weights = self.weights
        standardised = (inputs - weights["input_mean"]) / weights["input_std"]
        hidden = np.maximum(standardised @ weights["hidden_weight"] + weights["hidden_bias"], 0)
        embeddings = hidden @ weights["embedding_weight"]
        norms = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))[:, None] + 1e-9
        exponentials = np.exp(LOGIT_SCALE * (embeddings @ weights["class_centres"]) / norms)
        probabilities = exponentials / exponentials.sum(1, keepdims=True)
        return StagePrediction(probabilities, compute_similarity(standardised, weights))


@dataclass(frozen=True)
class CellClassifier:
    """The types of `rules`, overridden by each stage in order for cells similar to its classes."""

    stages: tuple[ClassifierStage, ...] = ()
    rules: CellRules = CellRules.RELATIVE

    @cached_property
    def cell_types(self) -> tuple[CellType, ...]:
        """The rule-based types, then the classes of each stage. A name keeps its first colour."""
        types_by_name = {cell_type.name: cell_type for cell_type in self.rules.cell_types}
        for stage in self.stages:
            for cell_type in stage.classes:
                types_by_name.setdefault(cell_type.name, cell_type)
        return tuple(types_by_name.values())

    def classify_inputs(
        self, inputs: NDArray[np.float32], rule_types: NDArray[np.uint8]
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Classify N cells from their `build_classifier_inputs` and their `rule_types`.

        Returns (N, len(cell_types)) probabilities, and where a multi-class stage decided.
        """
        names = [cell_type.name for cell_type in self.cell_types]
        one_hot = np.eye(len(names), dtype=np.float32)
        probabilities = one_hot[rule_types]
        is_contested = np.zeros(len(inputs), bool)
        has_rule_type = np.ones(len(inputs), bool)
        for stage in self.stages:
            prediction = stage.predict(inputs)
            class_columns = one_hot[[names.index(cell_type.name) for cell_type in stage.classes]]
            stage_probabilities = prediction.probabilities @ class_columns
            is_similar = prediction.similarity >= 0
            probabilities[is_similar] = stage_probabilities[is_similar]
            is_contested[is_similar] = len(stage.classes) > 1
            has_rule_type &= ~is_similar
            for type_name, class_names in stage.absorbing_classes.items():
                is_absorbed = has_rule_type & (rule_types == names.index(type_name))
                scores = stage_probabilities[is_absorbed] * np.isin(names, class_names)
                probabilities[is_absorbed] = scores / scores.sum(1)[:, None]
                has_rule_type &= ~is_absorbed
        return probabilities, is_contested

    def _classify_cells(self, cells: CellTable) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        # Only stages read the inputs, and building them is most of the cost without a stage.
        inputs = build_classifier_inputs(cells) if self.stages else cells.measurements
        return self.classify_inputs(inputs, cells.get_rule_types())

    def predict_probabilities(self, cells: CellTable) -> NDArray[np.float32]:
        """Return (N, len(cell_types)) probabilities. A rule gives its type a probability of 1."""
        probabilities, _ = self._classify_cells(cells)
        return probabilities

    def predict_with_confidences(
        self, cells: CellTable
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Return the result of `predict_types`, and the (N,) probability of each predicted type.

        The probability is NaN where a rule, an absorbing class or a stage with one class decides.
        """
        probabilities, is_contested = self._classify_cells(cells)
        confidences = np.where(is_contested, probabilities.max(1), np.float32(np.nan))
        return probabilities.argmax(1).astype(np.uint8), confidences

    def predict_types(self, cells: CellTable) -> NDArray[np.uint8]:
        """Return (N,) indices into `cell_types`."""
        return np.asarray(self.predict_probabilities(cells).argmax(1), np.uint8)

    def serialise(self) -> tuple[list[dict[str, Any]], Weights]:
        """Return a JSON description of each stage and all tensors, under their stored names."""
        descriptions = [
            {
                "classes": stage.classes,
                "origin": stage.correction_id,
                "until": stage.latest_label_time,
            }
            | ({"absorbs": stage.absorbing_classes} if stage.absorbing_classes else {})
            for stage in self.stages
        ]
        tensors = {
            f"{index}.{_STORED_TENSOR_NAMES[name]}": np.ascontiguousarray(tensor)
            for index, stage in enumerate(self.stages)
            for name, tensor in stage.weights.items()
        }
        return descriptions, tensors

    @classmethod
    def deserialise(
        cls, descriptions: list[dict[str, Any]], tensors: Weights, rules: CellRules
    ) -> Self:
        """Rebuild a classifier from the output of `serialise`."""
        stages = []
        for index, description in enumerate(descriptions):
            classes = [CellType(name, tuple(colour)) for name, colour in description["classes"]]
            weights = {
                name: tensors[f"{index}.{stored_name}"]
                for name, stored_name in _STORED_TENSOR_NAMES.items()
            }
            stages.append(
                ClassifierStage(
                    classes,
                    weights,
                    description["origin"],
                    description["until"],
                    description.get("absorbs", {}),
                )
            )
        return cls(tuple(stages), rules)
