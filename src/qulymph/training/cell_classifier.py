"""Training of cell classifier stages.

A network with the CAMRI loss separates the labelled classes from each other, and one linear gate
per class separates that class from the unlabelled population.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from qulymph.cells.classifier import LOGIT_SCALE, ClassifierStage, Weights, compute_similarity
from qulymph.cells.rule_based import RULE_BASED_TYPES
from qulymph.cells.table import MEASUREMENTS, CellType
from qulymph.training.equivalent_types import find_equivalent_type

MIN_LABEL_COUNT = 3
"""A class with fewer labels is not trained."""
CAMRI_MARGIN = math.pi / 8
"""The angular margin, in radians, of a class whose recall is prioritised."""

_HIDDEN_SIZE = 96
_EMBEDDING_SIZE = 24
_BATCH_SIZE = 128
_CLASS_BALANCE_EXPONENT = 0.3
"""0 samples every label equally often, and 1 samples every class equally often."""
_POPULATION_FRACTION_PER_LABEL = 0.02
"""A class's gate accepts at most this fraction of the population for each of its labels."""
_NARROW_TOLERANCE = 1.2
_WIDE_TOLERANCE = 3.5
"""Both are in standard deviations of a class's gate scores and measurements."""
_COMPLETE_COVERAGE = 0.85

type FloatArray = NDArray[np.float32]


@dataclass
class ClassifierTrainingSet:
    """Labelled and unlabelled rows of `build_classifier_inputs`."""

    inputs: FloatArray
    """(L, D)."""
    labels: NDArray[np.int64]
    """(L,) indices into `classes`."""
    classes: list[CellType]
    population: FloatArray
    """(P, D): a random sample of all cells. Their labels are not used."""
    rule_types: NDArray[np.uint8]
    """(L,) indices into RULE_BASED_TYPES."""
    population_rule_types: NDArray[np.uint8]
    """(P,) indices into RULE_BASED_TYPES."""


def compute_camri_gradients(
    cosines: FloatArray, is_target: NDArray[np.bool_], margins: FloatArray, logit_mask: FloatArray
) -> FloatArray:
    """Return the gradient of each cell's CAMRI loss with respect to `cosines` (..., cells, C).

    `is_target` is one-hot, and the (C,) `margins` are added to the angle of the target class.
    `logit_mask` is -inf for a class without labels, and otherwise 0.
    """
    angles = np.arccos(cosines.clip(-1 + 1e-6, 1 - 1e-6))
    # Beyond π, the loss would decrease again.
    margin_angles = np.minimum(angles + margins * is_target, np.pi)
    exponentials = np.exp(LOGIT_SCALE * np.cos(margin_angles) + logit_mask)
    errors = exponentials / (exponentials.sum(-1, keepdims=True) + 1e-30) - is_target
    return np.asarray(LOGIT_SCALE * errors * np.sin(margin_angles) / np.sin(angles))


def _normalise_vectors(vectors: FloatArray, axis: int) -> tuple[FloatArray, FloatArray]:
    """Return the unit vectors along `axis`, and the original norms."""
    norms = np.linalg.norm(vectors, axis=axis, keepdims=True) + 1e-9
    return vectors / norms, norms


def _initialise_networks(
    network_count: int, input_size: int, class_count: int, rng: np.random.Generator
) -> Weights:
    """Return the same initial weights for each network, stacked along the first axis."""

    def sample_matrix(row_count: int, column_count: int) -> FloatArray:
        matrix = rng.standard_normal((1, row_count, column_count), np.float32)
        return (matrix / math.sqrt(row_count)).repeat(network_count, 0)

    # The order of these calls determines the weights that a seed produces.
    return {
        "hidden_weight": sample_matrix(input_size, _HIDDEN_SIZE),
        "embedding_weight": sample_matrix(_HIDDEN_SIZE, _EMBEDDING_SIZE),
        "hidden_bias": 0 * sample_matrix(1, _HIDDEN_SIZE),
        "class_centres": sample_matrix(_EMBEDDING_SIZE, class_count),
    }


def _compute_weight_gradients(
    weights: Weights,
    batch: FloatArray,
    is_target: NDArray[np.bool_],
    margins: FloatArray,
    logit_mask: FloatArray,
) -> Weights:
    """Backpropagate the mean CAMRI loss of `batch`, which is (networks, batch size, D)."""
    hidden = np.maximum(batch @ weights["hidden_weight"] + weights["hidden_bias"], 0)
    embeddings, embedding_norms = _normalise_vectors(hidden @ weights["embedding_weight"], 2)
    centres, centre_norms = _normalise_vectors(weights["class_centres"], 1)
    cosines = embeddings @ centres

    cosine_gradient = compute_camri_gradients(cosines, is_target, margins, logit_mask) / _BATCH_SIZE
    # Normalisation removes the gradient's component along each unit vector.
    radial = cosine_gradient * cosines
    embedding_gradient = cosine_gradient @ centres.mT - embeddings * radial.sum(2, keepdims=True)
    embedding_gradient /= embedding_norms
    centre_gradient = embeddings.mT @ cosine_gradient - centres * radial.sum(1, keepdims=True)
    hidden_gradient = embedding_gradient @ weights["embedding_weight"].mT * (hidden > 0)
    gradients = {
        "hidden_weight": batch.mT @ hidden_gradient,
        "hidden_bias": hidden_gradient.sum(1, keepdims=True),
        "embedding_weight": hidden.mT @ embedding_gradient,
        "class_centres": centre_gradient / centre_norms,
    }
    return {name: np.asarray(gradient, np.float32) for name, gradient in gradients.items()}


def _fit_networks(
    inputs: FloatArray,
    labels: NDArray[np.int64],
    training_masks: NDArray[np.bool_],
    margins: FloatArray,
    seed: int,
) -> Weights:
    """Train one network per row of `training_masks` in a batch, which costs little more than one.

    It uses NumPy because importing torch takes several times as long as this training.
    """
    rng = np.random.default_rng(seed)
    label_count, input_size = inputs.shape
    is_target = np.eye(len(margins), dtype=bool)[labels]
    weights = _initialise_networks(len(training_masks), input_size, len(margins), rng)

    class_counts = training_masks.astype(float) @ is_target
    logit_mask = np.where(class_counts, 0, -np.inf).astype(np.float32)[:, None]
    class_weights = class_counts.clip(1)[:, labels] ** -_CLASS_BALANCE_EXPONENT
    sampling_weights = training_masks * class_weights + 1e-30
    step_count = int(np.clip(label_count / 8, 120, 800))
    # Small training sets overfit, so they get more input noise.
    noise_std = float(np.clip(1.2 * (500 / max(label_count, 1)) ** 0.25, 0.5, 1.2))
    batch_indices = [
        rng.choice(label_count, (step_count, _BATCH_SIZE), p=row / row.sum())
        for row in sampling_weights
    ]

    # Adam, with a linear decay of the learning rate.
    first_moments = {name: np.zeros_like(weight) for name, weight in weights.items()}
    second_moments = {name: np.zeros_like(weight) for name, weight in weights.items()}
    for step, indices in enumerate(np.stack(batch_indices, 1)):
        noise = noise_std * rng.standard_normal((_BATCH_SIZE, input_size), np.float32)
        gradients = _compute_weight_gradients(
            weights, inputs[indices] + noise, is_target[indices], margins, logit_mask
        )
        learning_rate = 5e-3 * (1 - step / step_count) * math.sqrt(1 - 0.99 ** (step + 1))
        for name, gradient in gradients.items():
            first_moments[name] += 0.1 * (gradient - first_moments[name])
            second_moments[name] += 0.01 * (gradient * gradient - second_moments[name])
            denominator = np.sqrt(second_moments[name]) + 1e-8
            weights[name] -= learning_rate * first_moments[name] / denominator
    weights["class_centres"], _ = _normalise_vectors(weights["class_centres"], 1)
    return weights


def _fit_gates(
    inputs_by_class: list[FloatArray], population: FloatArray, inverse_covariance: FloatArray
) -> Weights:
    """Fit each class's discriminant against `population`, and the limits of its measurements."""
    directions = []
    score_means = []
    score_stds = []
    min_thresholds: list[float | np.floating] = []
    for class_inputs in inputs_by_class:
        transformed = class_inputs @ inverse_covariance
        direction = transformed.mean(0)
        # Leave-one-out scores, so that a labelled cell is scored as a new cell would be.
        leave_one_out_directions = (transformed.sum(0) - transformed) / (len(class_inputs) - 1)
        scores = (class_inputs * leave_one_out_directions).sum(1)
        population_scores = population @ direction
        scale = population_scores.std() + 1e-6
        directions.append(direction / scale)
        score_means.append(scores.mean() / scale)
        score_stds.append(scores.std(ddof=1) / scale)
        max_fraction = _POPULATION_FRACTION_PER_LABEL * len(class_inputs)
        if max_fraction < 1:
            min_thresholds.append(np.quantile(population_scores, 1 - max_fraction) / scale)
        else:
            min_thresholds.append(-np.inf)

    # A discriminant alone would also accept cells that are outliers in other directions.
    measurements = [class_inputs[:, : len(MEASUREMENTS)] for class_inputs in inputs_by_class]
    means = np.stack([rows.mean(0) for rows in measurements], 1)
    variances = np.stack(
        [(len(rows) * rows.var(0) + 1) / (len(rows) + 1) for rows in measurements], 1
    )

    def build_gates(tolerance: float) -> Weights:
        thresholds = score_means - tolerance * np.array(score_stds)
        gates = {
            "gate_directions": np.stack(directions, 1),
            "gate_thresholds": np.maximum(thresholds, np.array(min_thresholds)),
            "measurement_means": means,
            "measurement_precisions": 1 / (variances * len(MEASUREMENTS) * 2 * tolerance**2),
        }
        return {name: tensor.astype(np.float32) for name, tensor in gates.items()}

    narrow_gates = build_gates(_NARROW_TOLERANCE)
    coverage = (compute_similarity(population, narrow_gates) >= 0).mean()
    # If the classes cover nearly all cells, no class is missing, so only outliers are rejected.
    return build_gates(_WIDE_TOLERANCE) if coverage > _COMPLETE_COVERAGE else narrow_gates


def fit_classifier_stages(
    training_set: ClassifierTrainingSet,
    training_masks: NDArray[np.bool_],
    recall_classes: Collection[str] = (),
    seed: int = 0,
) -> list[ClassifierStage | None]:
    """Train one stage on the labels selected by each row of the (K, L) `training_masks`.

    The classes named in `recall_classes` get CAMRI_MARGIN. A stage is None if none of its classes
    has MIN_LABEL_COUNT labels.
    """
    labels = training_set.labels
    classes = training_set.classes
    class_counts = np.array(
        [np.bincount(labels[mask], minlength=len(classes)) for mask in training_masks]
    )
    training_masks = training_masks & (class_counts >= MIN_LABEL_COUNT)[:, labels]

    mean = training_set.population.mean(0)
    std = training_set.population.std(0)
    std += 0.02 * std.mean() + 1e-6
    # Limit the total variance of the features to 64, so that hundreds of them do not dominate the
    # few measurements.
    feature_count = len(std) - len(MEASUREMENTS)
    std[len(MEASUREMENTS) :] *= max(feature_count / 64, 1) ** 0.5
    inputs = (training_set.inputs - mean) / std
    population = (training_set.population - mean) / std
    covariance = population.T @ population / len(population)
    inverse_covariance = np.linalg.inv(covariance + np.eye(len(mean))).astype(np.float32)

    margins = np.array(
        [CAMRI_MARGIN if cell_type.name in recall_classes else 0 for cell_type in classes],
        np.float32,
    )
    with threadpool_limits(1):  # The matrix products are too small to benefit from threads.
        networks = _fit_networks(inputs, labels, training_masks, margins, seed)

    stages: list[ClassifierStage | None] = []
    for network_index, mask in enumerate(training_masks):
        class_indices = np.unique(labels[mask])
        if not len(class_indices):
            stages.append(None)
            continue
        weights = {name: tensors[network_index] for name, tensors in networks.items()}
        weights["class_centres"] = weights["class_centres"][:, class_indices]
        weights["input_mean"] = mean
        weights["input_std"] = std
        inputs_by_class = [inputs[mask & (labels == index)] for index in class_indices]
        weights |= _fit_gates(inputs_by_class, population, inverse_covariance)
        stage = ClassifierStage([classes[index] for index in class_indices], weights)
        for index, class_inputs in zip(class_indices, inputs_by_class, strict=True):
            rule_type_index = find_equivalent_type(
                class_inputs,
                training_set.rule_types[mask & (labels == index)],
                population,
                training_set.population_rule_types,
            )
            # A rule-based type that the user assigns as a label is a class in its own right.
            if rule_type_index is not None and RULE_BASED_TYPES[rule_type_index].name not in dict(
                classes
            ):
                rule_type_name = RULE_BASED_TYPES[rule_type_index].name
                stage.absorbing_classes.setdefault(rule_type_name, []).append(classes[index].name)
        stages.append(stage)
    return stages
