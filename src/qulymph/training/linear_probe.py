"""The linear probe: ridge regression on each slide's mean embedding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import ridge_regression

from qulymph.data.splits import Cohort, SlideIndices
from qulymph.features.bag import EmbeddingSpec
from qulymph.training.calibration import fit_source_weights

_PENALTIES = 1e-1, 1e-2, 1e-3, 1e-4
"""For embeddings whose total variance over patches is 1, and sample weights whose sum is 1."""
_FOLD_COUNT = 5

type Array = NDArray[np.float64]


@dataclass(frozen=True)
class LinearProbe:
    """The statistics of a cohort's slides from which a probe is fitted on any subset of them."""

    means: Array
    """(slides, D) mean embeddings, by slide index."""
    variances: Array
    """(slides, D) variances over each slide's patches."""

    @classmethod
    def from_cohort(cls, cohort: Cohort, specs: Sequence[EmbeddingSpec]) -> Self:
        """Read the concatenated embeddings `specs` of the slides in the subset of `cohort`."""
        rows = []
        for index in cohort.slide_indices:
            bag = cohort.load_bag(index)
            # torch converts float16 several times faster than NumPy.
            parts = [torch.from_numpy(bag.embeddings[spec]) for spec in specs]
            embeddings = torch.cat(parts, 1).float()
            mean = embeddings.mean(0)
            rows.append(torch.stack([mean, embeddings.sub_(mean).square_().mean(0)]).numpy())
        moments = np.zeros((len(cohort.labels), *rows[0].shape))
        moments[cohort.slide_indices] = rows
        return cls(moments[:, 0], moments[:, 1])

    def fit_coefficients(self, train: Cohort, penalty: float) -> Array:
        """Return (D + 1, classes) coefficients with a last bias row; cases weigh equally."""
        means = self.means[train.slide_indices]
        weights = train.sample_weights
        centre = weights @ means
        std = np.sqrt(means.var(0) + self.variances[train.slide_indices].mean(0))
        scale = (std + 0.05 * std.mean() + 1e-9) * np.sqrt(len(std))
        class_count = len(train.classes)
        targets = np.eye(class_count)[train.labels[train.slide_indices]] - 1 / class_count
        solution = ridge_regression(
            (means - centre) / scale, targets, penalty, sample_weight=weights
        )
        coefficients = solution.T / scale[:, None]
        return np.vstack([coefficients, -centre @ coefficients])

    def fit_calibrated_coefficients(self, train: Cohort, seed: int) -> Array:
        """Return a sum over `_PENALTIES`, with the calibration weights of held-out logits."""

        def fit_penalties(cohort: Cohort) -> Array:
            return np.array([self.fit_coefficients(cohort, penalty) for penalty in _PENALTIES])

        folds = train.create_inner_folds(_FOLD_COUNT, seed)
        logits = [
            self.predict_logits(fit_penalties(fold_train), validation.slide_indices)
            for fold_train, validation in folds
        ]
        pooled = train.select_validation_slides(folds)
        weights, _ = fit_source_weights(np.concatenate(logits, 1), pooled)
        return np.tensordot(weights, fit_penalties(train), 1)

    def predict_logits(self, coefficients: Array, slide_indices: SlideIndices) -> Array:
        """Return (..., slides, classes) logits for (..., D + 1, classes) `coefficients`."""
        slopes, bias = coefficients[..., :-1, :], coefficients[..., -1:, :]
        return np.asarray(self.means[slide_indices] @ slopes + bias)
