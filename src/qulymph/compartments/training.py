"""Training a stage of the compartment model on a few corrected areas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qulymph.compartments.candidates import describe_candidate, expand_window
from qulymph.compartments.classes import (
    DEFAULT_CLASSES,
    INTERFOLLICULAR_INDEX,
    NON_LYMPHOID_INDEX,
    AreaCorrection,
    extend_classes,
    is_follicle_class,
)
from qulymph.compartments.corrections import find_rejected_classes, resolve_corrections
from qulymph.compartments.features import SIGMAS, Features, compute_features
from qulymph.compartments.grid import CellGrid
from qulymph.compartments.heads import (
    LOCAL_SCALE_INDEX,
    CustomHead,
    DefaultHead,
    compute_distances,
)
from qulymph.compartments.model import CompartmentModel, Stage
from qulymph.compartments.network import FloatArray, Network, fit_network

_BACKGROUND = -1
_MAX_SQUARES_PER_GROUP = 600
"""The sample size of each corrected area, and of each default class in the rest of a slide."""
_MIN_AREA_SQUARE_COUNT = 3
_MIN_SOURCE_FRACTION = 0.3
_NON_SOURCE_WEIGHT = 1e-3
_PREDICTED_FOLLICLE_WEIGHT = 2
_INPUT_NOISE = 0.35
_SIMILAR_PROBABILITY = 0.3
_MAX_DISTANCE = 1.2
_MAX_FOLLICLE_DISTANCE = 0.6
"""Reactive germinal centres of different slides are about 0.5 apart."""
_INDISTINGUISHABLE_DISTANCE = 0.25
"""A predicted follicle this near to an example follows even a user's class that is no follicle."""
_PROTOTYPES_PER_AREA = 3
_EXAMPLE_PROBABILITY = 0.85
"""The mean probability that is assumed for a follicle that the user outlined."""
_FOLLICLE_SCORE_MARGIN = 2.5


@dataclass
class AreaExamples:
    """Samples of the corrected and the uncorrected squares of one slide."""

    corrections: list[AreaCorrection]
    follicle_descriptions: list[NDArray[np.float64] | None]
    """For each of `corrections` that outlines a follicle, the result of `describe_candidate`."""
    features: Features
    correction_indices: NDArray[np.int64]
    """(N,) indices into `corrections`; -1 for an uncorrected square."""


def _describe_follicle(grid: CellGrid, correction: AreaCorrection) -> NDArray[np.float64] | None:
    bounds, inside = grid.rasterise(correction.polygon_um)
    if correction.is_rejection or not is_follicle_class(correction.class_name) or not inside.any():
        return None
    window = expand_window(bounds, grid.shape)
    mask = np.zeros(grid.shape, bool)
    mask[bounds] = inside
    probability = mask[window] * np.float32(_EXAMPLE_PROBABILITY)
    return describe_candidate(grid, window, mask[window], probability)


def collect_examples(grid: CellGrid, corrections: Sequence[AreaCorrection]) -> AreaExamples:
    """Sample the squares of each of `corrections`, and the uncorrected squares of each class."""
    resolved = resolve_corrections(corrections)
    correction_indices = np.full(grid.shape, _BACKGROUND, np.int32)
    # Labels take precedence over rejections.
    for index in sorted(range(len(resolved)), key=lambda index: not resolved[index].is_rejection):
        window, mask = grid.rasterise(resolved[index].polygon_um)
        correction_indices[window][mask] = index
    rng = np.random.default_rng(0)
    features = np.zeros((0, len(SIGMAS), grid.channel_count), np.float32)
    groups = np.zeros(0, np.int64)
    priorities = np.zeros(0)
    for chunk in compute_features(grid):
        default_classes = CompartmentModel().predict(chunk.features).argmax(1)
        indices = correction_indices[chunk.window][chunk.is_tissue]
        # Reservoir sampling: each group keeps its squares with the lowest random priorities.
        groups = np.r_[groups, np.where(indices < 0, _BACKGROUND - default_classes, indices)]
        priorities = np.r_[priorities, rng.random(len(indices))]
        order = np.lexsort((priorities, groups))
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        selected = order[ranks < _MAX_SQUARES_PER_GROUP]
        features = np.concatenate([features, chunk.features])[selected]
        groups = groups[selected]
        priorities = priorities[selected]
    descriptions = [_describe_follicle(grid, correction) for correction in resolved]
    return AreaExamples(resolved, descriptions, features, groups.clip(_BACKGROUND))


class _Labels(NamedTuple):
    """The labels of the N squares of all slides."""

    area_ids: NDArray[np.int64]
    """(N,): a number for each corrected area; -1 for the background."""
    targets: NDArray[np.int64]
    """(N,) class indices; -1 for the background."""
    predicted: NDArray[np.int64]
    """(N,) class indices according to the base model."""


def _build_labels(
    examples: Sequence[AreaExamples], base: CompartmentModel, names: list[str]
) -> _Labels:
    area_ids, targets, predicted = [], [], []
    area_count = 0
    for slide in examples:
        probabilities = base.predict(slide.features)
        predicted.append(probabilities.argmax(1))
        area_ids.append(np.full(len(probabilities), _BACKGROUND))
        targets.append(np.full(len(probabilities), _BACKGROUND))
        for index, correction in enumerate(slide.corrections):
            mask = slide.correction_indices == index
            if mask.sum() < _MIN_AREA_SQUARE_COUNT:
                continue
            if correction.is_rejection:
                totals = probabilities[mask].mean(0)
                totals[INTERFOLLICULAR_INDEX] += 0.05
                totals[find_rejected_classes(correction, names[: len(totals)])] = -1
                targets[-1][mask] = totals.argmax()
            else:
                targets[-1][mask] = names.index(correction.class_name)
            area_ids[-1][mask] = area_count
            area_count += 1
    return _Labels(*map(np.concatenate, (area_ids, targets, predicted)))


def _find_sources(labels: _Labels, corrected: NDArray[np.int64], class_count: int) -> FloatArray:
    """Return `CustomHead.is_source`. Only these classes can change; the others are kept."""
    is_source = np.zeros((len(corrected), class_count), np.float32)
    for area_id in range(labels.area_ids.max() + 1):
        mask = labels.area_ids == area_id
        fractions = np.bincount(labels.predicted[mask], minlength=class_count) / mask.sum()
        row = np.searchsorted(corrected, labels.targets[mask][0])
        is_source[row, fractions >= min(_MIN_SOURCE_FRACTION, fractions.max())] = 1
    return is_source


def _compute_min_follicle_score(
    examples: Sequence[AreaExamples], default_head: DefaultHead, class_name: str
) -> float:
    scores = [
        default_head.score_follicle(description)
        for slide in examples
        for area, description in zip(slide.corrections, slide.follicle_descriptions, strict=True)
        if description is not None and area.class_name == class_name
    ]
    return min(float(np.median(scores)) - _FOLLICLE_SCORE_MARGIN, 0) if scores else 0


def _compute_prototypes(inputs: FloatArray, area_ids: NDArray[np.int64]) -> FloatArray:
    """Return the means of each area's quantiles along its first principal component."""
    prototypes = []
    for area_id in np.unique(area_ids[area_ids != _BACKGROUND]):
        area_inputs = inputs[area_ids == area_id]
        centred = area_inputs - area_inputs.mean(0)
        order = np.argsort(centred @ np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1])
        parts = np.array_split(area_inputs[order], _PROTOTYPES_PER_AREA)
        prototypes += [part.mean(0) for part in parts]
    return np.array(prototypes, np.float32)


def _fit_outputs(
    inputs: FloatArray, outputs: NDArray[np.int64], output_count: int, weights: NDArray[np.float64]
) -> Network:
    rng = np.random.default_rng(0)

    def get_inputs(indices: NDArray[np.int64]) -> FloatArray:
        noise = rng.standard_normal((len(indices), inputs.shape[1]), np.float32)
        return inputs[indices] + np.float32(_INPUT_NOISE) * noise

    is_allowed = np.eye(output_count, dtype=bool)[outputs]
    return fit_network(
        get_inputs, is_allowed, weights, rng, hidden_size=16, step_count=300, weight_decay=2e-3
    )


def _fit_against_background(
    inputs: FloatArray,
    labels: _Labels,
    corrected: NDArray[np.int64],
    is_source: FloatArray,
    is_follicle: NDArray[np.bool_],
) -> Network:
    """Fit the classes `corrected` against the background, which is the last output.

    The background is unlabelled, not negative: it holds the very areas that should follow. Squares
    that resemble an example are therefore removed from it before the final fit.
    """
    area_ids, targets, predicted = labels
    is_background = targets == _BACKGROUND
    outputs = np.where(is_background, len(corrected), np.searchsorted(corrected, targets))
    # Each area has the same weight within its class, and each class the same total weight.
    weights = np.where(is_background, 1, 1 / np.bincount(area_ids + 1)[area_ids + 1])
    weights[is_background & (is_source.sum(0)[predicted] == 0)] = _NON_SOURCE_WEIGHT
    weights /= np.bincount(outputs, weights)[outputs]
    weights[is_background] *= len(corrected)
    is_predicted_follicle = is_background & is_follicle[predicted]
    weights[is_predicted_follicle] *= _PREDICTED_FOLLICLE_WEIGHT
    for is_example, max_distance in (
        (~is_background & is_follicle[targets], _MAX_FOLLICLE_DISTANCE),
        (targets >= len(DEFAULT_CLASSES), _INDISTINGUISHABLE_DISTANCE),
    ):
        if is_example.any():
            prototypes = _compute_prototypes(inputs[is_example], area_ids[is_example])
            is_similar = compute_distances(inputs, prototypes) < max_distance
            weights[is_predicted_follicle & is_similar] = 0
    probabilities = _fit_outputs(inputs, outputs, len(corrected) + 1, weights).predict(inputs)[
        :, :-1
    ]
    # Deleting one false follicle must not delete the true ones, although they resemble it.
    may_replace_follicles = is_follicle[corrected]
    can_follow = ~is_predicted_follicle | may_replace_follicles[probabilities.argmax(1)]
    weights[is_background & can_follow & (probabilities.sum(1) > _SIMILAR_PROBABILITY)] = 0
    return _fit_outputs(inputs, outputs, len(corrected) + 1, weights)


def fit_compartment_model(
    examples: Sequence[AreaExamples], base: CompartmentModel | None = None
) -> CompartmentModel:
    """Return `base`, by default the shipped model, with a stage trained on `examples`.

    The result is deterministic. It is `base` itself if no correction covers any tissue.
    """
    base = base or CompartmentModel()
    examples = [slide for slide in examples if len(slide.features)]
    if not examples:
        return base
    labelled = [area for slide in examples for area in slide.corrections if not area.is_rejection]
    classes = extend_classes(base.classes, [(area.class_name, area.colour) for area in labelled])
    names = [compartment.name for compartment in classes]
    labels = _build_labels(examples, base, names)
    corrected = np.unique(labels.targets[labels.targets != _BACKGROUND])
    if not len(corrected):
        return base
    is_source = _find_sources(labels, corrected, len(base.classes))
    is_follicle = np.array([is_follicle_class(name) for name in names])
    # The default has never seen a class such as necrosis, and divides it between these two.
    is_new_tissue = (corrected >= len(DEFAULT_CLASSES)) & ~is_follicle[corrected]
    is_source[np.ix_(is_new_tissue, [INTERFOLLICULAR_INDEX, NON_LYMPHOID_INDEX])] = 1

    def fit_head(head: DefaultHead) -> CustomHead:
        inputs = np.concatenate(
            [head.standardise(slide.features[:, LOCAL_SCALE_INDEX]) for slide in examples]
        )
        min_scores = [
            _compute_min_follicle_score(examples, head, names[index]) for index in corrected
        ]
        return CustomHead(
            head.mean,
            head.std,
            _fit_against_background(inputs, labels, corrected, is_source, is_follicle),
            _compute_prototypes(inputs, labels.area_ids),
            np.where(is_follicle[corrected], _MAX_FOLLICLE_DISTANCE, _MAX_DISTANCE).astype(
                np.float32
            ),
            is_source,
            np.array(min_scores, np.float32),
        )

    channel_count = min(slide.features.shape[2] for slide in examples)
    heads = tuple(fit_head(head) for head in base.default.heads if len(head.mean) <= channel_count)
    stage = Stage(tuple(classes[index] for index in corrected), heads)
    return replace(base, stages=(*base.stages, stage))
