"""Training of stacked methods: a linear head per backbone, and weights from held-out logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import solve
from torch import Tensor

from qulymph.data.splits import Cohort, SlideIndices
from qulymph.features.bag import EmbeddingSpec, EmbeddingVariant, sample_patches
from qulymph.features.extractors import augment_patch
from qulymph.models.ensemble import EnsembleMember, SubtypeEnsemble
from qulymph.subtyping.inference import run_expert
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.networks import build_member
from qulymph.training.calibration import fit_calibration_weights
from qulymph.training.stages import TrainingStage
from qulymph.training.trainer import Hyperparameters, Trainer, compute_slide_scores

RIDGE_PENALTIES = 1e-4, 1e-5, 1e-6, 1e-7
_RIDGE_FOLD_COUNT = 5
_RIDGE_PATCH_COUNT = 512
_SLIDES_PER_CHUNK = 50
_CONSISTENCY_WEIGHT = 0.01
"""The penalty on the difference between the logits of a patch and of its augmented copy."""
_FINE_TUNING_FOLD_COUNT = 4
_FINE_TUNING_HYPERPARAMETERS = Hyperparameters(learning_rate=1e-5)
_PATCHES_PER_STEP = 2
_VALIDATION_PATCH_COUNT = 32

type Array = NDArray[np.float64]


class _RidgeRegression:
    """Ridge regression on each slide's mean embedding, with equal case and class weights."""

    def __init__(self, expert_name: str, cohort: Cohort, groups: Sequence[Cohort]) -> None:
        """Accumulate sufficient statistics. A training set must be a union of `groups`."""
        plain_spec = EmbeddingSpec(expert_name)
        augmented_spec = EmbeddingSpec(expert_name, EmbeddingVariant.AUGMENTED)
        width = cohort.load_bag(cohort.slide_indices[0]).embeddings[plain_spec].shape[1]
        self.means = np.zeros((len(cohort.labels), width))
        self.variances = np.zeros((len(cohort.labels), width))
        # Per group, the Gram matrix of the differences between augmented and plain embeddings.
        self.difference_grams = np.zeros((len(groups), width, width), np.float32)
        self.group_indices = np.zeros(len(cohort.labels), int)
        for group_index, group in enumerate(groups):
            self.group_indices[group.slide_indices] = group_index
            chunk_count = len(group.slide_indices) // _SLIDES_PER_CHUNK + 1
            for chunk in np.array_split(group.slide_indices, chunk_count):
                differences = []
                for index in chunk:
                    bag = cohort.load_bag(index).select_features([plain_spec, augmented_spec])
                    bag = sample_patches(bag, _RIDGE_PATCH_COUNT)
                    plain = bag.embeddings[plain_spec].astype(np.float32)
                    augmented = bag.embeddings[augmented_spec].astype(np.float32)
                    self.means[index] = plain.mean(0)
                    self.variances[index] = plain.var(0)
                    differences.append((augmented - plain) / np.float32(np.sqrt(len(plain))))
                rows = np.concatenate(differences)
                self.difference_grams[group_index] += rows.T @ rows

    def fit_heads(self, train: Cohort) -> Array:
        """Return (penalties, features + 1, classes) coefficients, whose last row is the bias."""
        means = self.means[train.slide_indices]
        weights = train.sample_weights
        class_count = len(train.classes)
        centre = weights @ means
        std = np.sqrt(means.var(0) + self.variances[train.slide_indices].mean(0))
        scale = (std + 0.05 * std.mean() + 1e-9) * np.sqrt(len(std))
        standardised = (means - centre) / scale

        group_indices = np.unique(self.group_indices[train.slide_indices])
        difference_gram = self.difference_grams[group_indices].sum(0) / len(means)
        consistency_term = _CONSISTENCY_WEIGHT * difference_gram / np.outer(scale, scale)
        gram = (standardised.T * weights) @ standardised + consistency_term
        targets = np.eye(class_count)[train.labels[train.slide_indices]] - 1 / class_count
        moments = (standardised.T * weights) @ targets
        solutions = [
            solve(gram + penalty * np.eye(len(gram)), moments, assume_a="pos")
            for penalty in RIDGE_PENALTIES
        ]
        coefficients = np.array(solutions) / scale[:, None]
        return np.concatenate([coefficients, -(centre @ coefficients)[:, None]], 1)

    def predict_logits(self, heads: Array, slide_indices: SlideIndices) -> Array:
        """Return (penalties, slides, classes) logits for the output of `fit_heads`."""
        return np.asarray(self.means[slide_indices] @ heads[:, :-1] + heads[:, -1:])


def _compute_penalty_curve(train_logits: Array, validation_logits: Array, cohort: Cohort) -> Array:
    """Return `Trainer.curves` rows, with -log10(penalty) as step and squared error as loss."""
    labels = cohort.labels[cohort.slide_indices]
    one_hot = np.eye(len(cohort.classes))[labels]
    logit_sets = train_logits, validation_logits
    losses = [((logits - one_hot + one_hot.mean()) ** 2).sum(2) for logits in logit_sets]
    accuracies = [logits.argmax(2) == labels for logits in logit_sets]
    columns = [values @ cohort.sample_weights for values in losses + accuracies]
    return np.column_stack([-np.log10(RIDGE_PENALTIES), *columns])


def _fit_frozen_member(
    config: ModelConfig, cohort: Cohort, trainer: Trainer
) -> tuple[EnsembleMember, bool]:
    """Fit a ridge head per backbone and penalty; calibration weights replace penalty selection."""
    folds = cohort.create_inner_folds(_RIDGE_FOLD_COUNT, trainer.seed)
    validation_sets = [validation for _, validation in folds]
    pooled = cohort.select_slides(
        np.concatenate([validation.slide_indices for validation in validation_sets])
    )
    remainder = cohort.select_slides(np.setdiff1d(cohort.slide_indices, pooled.slide_indices))
    groups = [group for group in (*validation_sets, remainder) if len(group.slide_indices)]

    heads_by_expert = []
    logits_by_expert = []
    for name, title in zip(config.expert_names, config.expert_titles, strict=True):
        stage_title = f"Training the {title} head"
        trainer.progress(stage_title, 0, 1)
        ridge = _RidgeRegression(name, cohort, groups)
        heads = ridge.fit_heads(cohort)
        fold_logits = [
            ridge.predict_logits(ridge.fit_heads(train), validation.slide_indices)
            for train, validation in folds
        ]
        validation_logits = np.concatenate(fold_logits, 1)
        heads_by_expert.append(heads)
        logits_by_expert.append(validation_logits)
        train_logits = ridge.predict_logits(heads, pooled.slide_indices)
        curve = _compute_penalty_curve(train_logits, validation_logits, pooled)
        trainer.curves[stage_title] = curve
        trainer.progress(stage_title, 1, 1)

    weights, beat_chance = fit_calibration_weights(np.concatenate(logits_by_expert), pooled)
    expert_count = len(heads_by_expert)
    member = build_member(config, len(cohort.classes))
    expert: Any
    for expert, heads, penalty_weights in zip(
        member.experts.values(), heads_by_expert, weights.reshape(expert_count, -1), strict=True
    ):
        # The fusion averages the experts, so each head is multiplied by their number.
        head = torch.from_numpy(np.tensordot(penalty_weights * expert_count, heads, 1))
        expert.head.load_state_dict({"weight": head[:-1].T, "bias": head[-1]})
    is_independent = all(train is not validation for train, validation in folds)
    return member.to(trainer.device), beat_chance and is_independent


def _train_backbone(
    config: ModelConfig, name: str, expert: Any, train: Cohort, validation: Cohort, trainer: Trainer
) -> Array:
    """Fine-tune `expert` in place, and return its (validation slides, classes) mean logits."""

    def forward(slide_indices: SlideIndices) -> tuple[Tensor, float]:
        bags = [train.load_bag(index).select_features(pixels=True) for index in slide_indices]
        if not expert.training:
            bags = [sample_patches(bag, _VALIDATION_PATCH_COUNT) for bag in bags]
            outputs = [run_expert(config, name, expert, bag) for bag in bags]
            return compute_slide_scores([output.patch_logits for output in outputs], 1), 0
        expert.backbone.eval()  # A batch has too few slides to estimate batch-norm statistics.
        bags = [sample_patches(bag, _PATCHES_PER_STEP, trainer.rng) for bag in bags]
        images = []
        for bag in bags:
            assert bag.pixels is not None
            for rgb in bag.pixels:
                images.append(augment_patch(rgb, trainer.rng, restain=not config.paper_preset))
        pixels = torch.from_numpy(np.stack(images)).to(trainer.device)
        patch_logits = expert(expert.encode(pixels)).patch_logits.split([len(bag) for bag in bags])
        return compute_slide_scores(patch_logits, 1), 0

    stage = TrainingStage.from_backbone(config.expert_titles[config.expert_names.index(name)])
    trainer.reset_rng(stage.seed_key)
    trainer.train_module(stage, expert, forward, train, validation, _FINE_TUNING_HYPERPARAMETERS)
    return trainer.predict_scores(expert, forward, validation).cpu().double().numpy()


def _fit_fine_tuned_member(
    config: ModelConfig, cohort: Cohort, trainer: Trainer
) -> tuple[EnsembleMember, bool]:
    """Fine-tune every backbone on one inner fold, starting from the heads of the frozen ones."""
    train, validation = cohort.create_inner_folds(_FINE_TUNING_FOLD_COUNT, trainer.seed)[0]
    frozen_member, _ = _fit_frozen_member(replace(config, fine_tuned=False), train, trainer)
    member: Any = build_member(config, len(cohort.classes)).to(trainer.device)
    member.load_state_dict(frozen_member.state_dict(), strict=False)
    logits = [
        _train_backbone(config, name, expert, train, validation, trainer)
        for name, expert in member.experts.items()
    ]
    weights, beat_chance = fit_calibration_weights(np.array(logits), validation)
    member.fusion.weights.copy_(torch.from_numpy(weights))
    return member, beat_chance and train is not validation


def fit_stack(
    config: ModelConfig, cohort: Cohort, trainer: Trainer
) -> tuple[SubtypeEnsemble, bool]:
    """Return the one-member ensemble of a stacked method, and whether it beat chance."""
    fit_member = _fit_fine_tuned_member if config.fine_tuned else _fit_frozen_member
    member, beat_chance = fit_member(config, cohort, trainer)
    return SubtypeEnsemble([member]).to(trainer.device), beat_chance
