"""Finds the learned classes that are the same population as a rule-based type.

A class's gate accepts only the cells nearest to its labels. If the labels are typical of a
rule-based type, that would split one population between two names.
"""

import numpy as np
from numpy.typing import NDArray

MIN_MATCHING_LABEL_COUNT = 5
"""Fewer labels cannot show that a class is typical of a rule-based type."""
_MIN_LABEL_FRACTION = 0.5
_MIN_POPULATION_COUNT = 20
_MAX_AUC = 0.85

type FloatArray = NDArray[np.float32]


def compute_separation_auc(class_inputs: FloatArray, type_inputs: FloatArray) -> float:
    """Return the leave-one-out AUC of a linear discriminant of `class_inputs` and `type_inputs`.

    Both are standardised (rows, D). The AUC is near 0.5 if the former are a sample of the latter.
    """
    mean = type_inputs.mean(0)
    class_inputs = class_inputs - mean
    type_inputs = type_inputs - mean
    covariance = type_inputs.T @ type_inputs / len(type_inputs)
    transformed = np.linalg.solve(covariance + np.eye(len(mean)), class_inputs.T).T
    directions = transformed.sum(0) - transformed
    class_scores = (class_inputs * directions).sum(1)
    return float((type_inputs @ directions.T < class_scores).mean())


def find_equivalent_type(
    class_inputs: FloatArray,
    class_rule_types: NDArray[np.uint8],
    population: FloatArray,
    population_rule_types: NDArray[np.uint8],
) -> int | None:
    """Return the index of the rule-based type of which a class's labelled cells are typical.

    Returns None if there is none, as for a distinct subpopulation of one type.
    """
    rule_type = int(np.bincount(class_rule_types).argmax())
    is_of_type = class_rule_types == rule_type
    # Subsampling bounds the size of the AUC's matrix of scores.
    type_inputs = population[population_rule_types == rule_type]
    type_inputs = type_inputs[:: len(type_inputs) // 1000 + 1]
    matching_inputs = class_inputs[is_of_type]
    matching_inputs = matching_inputs[:: len(matching_inputs) // 200 + 1]
    if (
        len(matching_inputs) < MIN_MATCHING_LABEL_COUNT
        or is_of_type.mean() <= _MIN_LABEL_FRACTION
        or len(type_inputs) < _MIN_POPULATION_COUNT
    ):
        return None
    return rule_type if compute_separation_auc(matching_inputs, type_inputs) < _MAX_AUC else None
