"""Training of the method `morphometry`: ridge regression on interpretable features."""

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import ridge_regression

from qulymph.data.splits import Cohort
from qulymph.features.morphometry import MORPHOMETRY_EMBEDDING, compute_slide_features
from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.models.morphometry import MorphometryExpert
from qulymph.subtyping.methods import MORPHOMETRY_EXPERT
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.morphometry import build_member
from qulymph.training.calibration import fit_calibration_weights
from qulymph.training.trainer import Trainer

_RIDGE_PENALTIES = 0.1, 1.0, 10.0
"""For standardised features, and sample weights whose sum is 1."""
_FOLD_COUNT = 5
_MIN_RELATIVE_STD = 1e-5
"""A feature with a smaller standard deviation, relative to its mean, varies only by rounding."""

type Array = NDArray[np.float64]


def _standardise(expert: MorphometryExpert, features: Array) -> Array:
    """Return the z-scores of (slides, F) `features`."""
    return expert.standardise(torch.from_numpy(features)[:, None])[:, 0].numpy()


def _fit_heads(features: Array, train: Cohort) -> tuple[MorphometryExpert, Array]:
    """Return an expert that standardises like `train`, and (penalties, F, classes) coefficients."""
    class_count = len(train.classes)
    rows = features[train.slide_indices]
    weights = train.sample_weights
    defined = np.ma.masked_invalid(rows)
    mean = np.ma.filled(np.ma.average(defined, 0, weights), np.nan)
    std = np.sqrt(np.ma.filled(np.ma.average((defined - mean) ** 2, 0, weights), 0))
    is_variable = std > _MIN_RELATIVE_STD * (np.abs(mean) + 1)
    expert = MorphometryExpert(len(mean), class_count)
    expert.mean.copy_(torch.from_numpy(mean))
    expert.std.copy_(torch.from_numpy(np.where(is_variable, std, np.inf)))
    z_scores = _standardise(expert, rows)
    targets = np.eye(class_count)[train.labels[train.slide_indices]] - 1 / class_count
    heads = [
        ridge_regression(z_scores, targets, penalty, sample_weight=weights).T
        for penalty in _RIDGE_PENALTIES
    ]
    return expert, np.array(heads)


def fit_ensemble(
    config: ModelConfig, cohort: Cohort, trainer: Trainer
) -> tuple[SubtypeEnsemble, bool]:
    """Return the one-member ensemble, and whether it beat chance on held-out cases.

    Its coefficients are a sum over the penalties, with the calibration weights of held-out logits.
    """
    feature_count = config.input_widths[MORPHOMETRY_EMBEDDING.input_name]
    features = np.full((len(cohort.labels), feature_count), np.nan)
    for index in cohort.slide_indices:
        patch_features = cohort.load_bag(index).embeddings[MORPHOMETRY_EMBEDDING]
        features[index] = compute_slide_features(patch_features)

    folds = cohort.create_inner_folds(_FOLD_COUNT, trainer.seed)
    fold_logits = []
    for train, validation in folds:
        expert, heads = _fit_heads(features, train)
        fold_logits.append(_standardise(expert, features[validation.slide_indices]) @ heads)
    pooled = cohort.select_validation_slides(folds)
    weights, beat_chance = fit_calibration_weights(np.concatenate(fold_logits, 1), pooled)

    expert, heads = _fit_heads(features, cohort)
    expert.coefficients.copy_(torch.from_numpy(np.tensordot(weights, heads, 1)))
    member = build_member(config, len(cohort.classes))
    member.experts[MORPHOMETRY_EXPERT] = expert
    is_independent = all(train is not validation for train, validation in folds)
    return SubtypeEnsemble([member]).to(trainer.device), beat_chance and is_independent
