"""A permutation test of held-out logits, valid for any number and balance of classes."""

import numpy as np
from numpy.typing import NDArray

from qulymph.data.splits import Cohort

MAX_P_VALUE = 1 / 60
"""Below 5%, since folds that train on each other's test cases give correlated logits."""
_BATCH_COUNT = 40
_BATCH_SIZE = 500


def run_permutation_test(logits: NDArray[np.float64], validation: Cohort) -> bool:
    """Return whether (sources, slides, classes) `logits` fit the labels better than chance.

    The statistic is the best source's mean logit for the true class, with equal class weights.
    Labels are permuted between cases, since a patient's slides are not independent.
    """
    label_case_pairs = np.c_[validation.labels, validation.cases][validation.slide_indices]
    cases, case_indices = np.unique(label_case_pairs, axis=0, return_inverse=True)
    labels = cases[:, 0]
    case_logits = np.stack(
        [logits[:, case_indices == index].mean(1) for index in range(len(cases))], 1
    )
    case_logits -= case_logits.mean(2, keepdims=True)
    case_logits -= case_logits.mean(1, keepdims=True)
    case_logits /= np.sqrt((case_logits**2).mean((1, 2), keepdims=True)) + 1e-12
    class_weights = 1 / np.bincount(labels)[labels]

    def compute_statistics(permutations: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray((case_logits[:, permutations, labels] @ class_weights).max(0))

    rng = np.random.default_rng(0)
    identity = np.arange(len(cases))
    observed = compute_statistics(identity[None])[0]
    batches = (
        rng.permuted(np.tile(identity, (_BATCH_SIZE, 1)), axis=1) for _ in range(_BATCH_COUNT)
    )
    # The tolerance counts permutations within a class as ties.
    p_value = np.mean([compute_statistics(batch) >= observed - 1e-9 for batch in batches])
    return bool(p_value <= MAX_P_VALUE)
