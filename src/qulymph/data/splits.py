"""Splits grouped by case, so that no patient is in both a training and a test set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from qulymph.features.bag import Bag

type SlideIndices = NDArray[np.int64]
"""Indices into the slides of a cohort."""


@dataclass(frozen=True)
class Cohort:
    """Labelled bags, restricted to the subset `slide_indices`."""

    classes: list[str]
    load_bag: Callable[[int], Bag]
    """Returns the bag of a slide index."""
    labels: NDArray[np.int64]
    """The index into `classes` of every slide, including those outside the subset."""
    cases: NDArray[np.int64]
    """The case index of every slide. A split keeps the slides of a case together."""
    slide_indices: SlideIndices

    @property
    def _label_case_pairs(self) -> NDArray[np.int64]:
        return np.column_stack([self.labels, self.cases])[self.slide_indices]

    @property
    def class_case_counts(self) -> NDArray[np.int64]:
        """The (class count,) number of distinct cases of each class in the subset."""
        pairs = np.unique(self._label_case_pairs, axis=0)
        return np.bincount(pairs[:, 0], minlength=len(self.classes))

    @property
    def sample_weights(self) -> NDArray[np.float64]:
        """One weight per slide of the subset, with sum 1.

        Each class has the same total weight, as has each case within a class.
        """
        pairs = self._label_case_pairs
        _, pair_indices, slide_counts = np.unique(
            pairs, axis=0, return_inverse=True, return_counts=True
        )
        weights = 1 / (slide_counts[pair_indices] * self.class_case_counts[pairs[:, 0]])
        return np.asarray(weights / weights.sum())

    def select_slides(self, slide_indices: SlideIndices) -> Self:
        """Return the same cohort with `slide_indices` as its subset."""
        return replace(self, slide_indices=slide_indices)

    def create_folds(self, fold_count: int, rng: np.random.Generator) -> list[tuple[Self, Self]]:
        """Return each fold's training and test set, grouped by case and stratified by class."""
        labels = self.labels[self.slide_indices]
        cases = self.cases[self.slide_indices]
        case_folds = np.full(cases.max() + 1, -1)
        assigned_count = 0
        # Rare classes go first, since a case with two diagnoses can be assigned only once.
        for label in np.argsort(self.class_case_counts, kind="stable"):
            class_cases = rng.permutation(np.unique(cases[labels == label]))
            unassigned = class_cases[case_folds[class_cases] < 0]
            case_folds[unassigned] = (assigned_count + np.arange(len(unassigned))) % fold_count
            assigned_count += len(unassigned)
        return self.split_by_fold(case_folds[cases])

    def split_by_fold(self, slide_folds: NDArray[np.int64]) -> list[tuple[Self, Self]]:
        """Return the training and test set of each fold, given the fold of each subset slide."""
        folds = []
        for fold_index in np.unique(slide_folds):
            is_test = slide_folds == fold_index
            training_set = self.select_slides(self.slide_indices[~is_test])
            test_set = self.select_slides(self.slide_indices[is_test])
            folds.append((training_set, test_set))
        return folds

    def select_validation_slides(self, folds: Sequence[tuple[Cohort, Cohort]]) -> Cohort:
        """Return the subset with the validation slides of all `folds`, in their order."""
        return self.select_slides(
            np.concatenate([validation.slide_indices for _, validation in folds])
        )

    def create_inner_folds(self, max_fold_count: int, seed: int) -> list[tuple[Self, Self]]:
        """Return training and validation sets, such that each training set has every class.

        If there is no such split, as when a class has a single case, both are this cohort.
        """
        fold_count = min(max_fold_count, int(self.class_case_counts.min()))
        folds = self.create_folds(fold_count, np.random.default_rng(seed)) if fold_count > 1 else []
        valid_folds = [
            (training_set, validation_set)
            for training_set, validation_set in folds
            if training_set.class_case_counts.all()
        ]
        return valid_folds or [(self, self)]
