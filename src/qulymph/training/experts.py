"""Training of the experts of a mixture, each alone and once per inner fold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.data.splits import Cohort, SlideIndices
from qulymph.features.bag import sample_patch_indices
from qulymph.models.attention import ImageExpert
from qulymph.models.experts import Expert
from qulymph.subtyping.methods import ABMIL_EXPERT, GRAPH_EXPERT, HACT_EXPERT, IMAGE_EXPERT
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.networks import build_expert
from qulymph.training.batches import BatchLoader
from qulymph.training.calibration import fit_source_weights
from qulymph.training.linear_probe import LinearProbe
from qulymph.training.stages import TrainingStage
from qulymph.training.trainer import Hyperparameters, Trainer, compute_scores, compute_slide_losses

_MAX_PATCH_COUNTS = {GRAPH_EXPERT: 32, HACT_EXPERT: 8, IMAGE_EXPERT: 256, ABMIL_EXPERT: 256}
"""The patches sampled per slide in a training step; validation takes twice as many."""
_MAX_SLIDE_COUNTS = {GRAPH_EXPERT: 12, HACT_EXPERT: 6, IMAGE_EXPERT: 32, ABMIL_EXPERT: 32}
"""The slides per step of an attention expert, limited by the memory of its activations."""
_SAMPLED_PATCH_FRACTION = 0.25
"""Attention experts see at most this part of a bag per step, so that they cannot memorise it."""
_MIN_PATCH_COUNT = 8
_LOCALITY_WEIGHT = 30.0
"""The penalty on the change that TransMIL makes to the patch logits.

Unpenalised, it copies a slide's strongest logits to every patch, which flattens the heatmap. For
the same reason, each expert must also classify correctly without self-attention.
"""
_PROBE_PENALTY = 2e-3
_PROBE_SCALE = 4.0
"""Brings the probe's predictions of one-hot targets to the range of the network's scores."""


@dataclass
class ExpertTrainer:
    """Trains the expert `name` on subsets of `cohort`, whose inputs it loads once."""

    trainer: Trainer
    config: ModelConfig
    name: str
    cohort: Cohort
    _loader: BatchLoader = field(init=False)

    def __post_init__(self) -> None:
        self._loader = BatchLoader(self.config, self.name, self.cohort, self.trainer.device)

    def fit_expert(self, member_number: int, train: Cohort, validation: Cohort) -> nn.Module:
        """Return a new expert that is trained on `train` and monitored on `validation`."""
        stage = TrainingStage.from_expert(self.name, member_number)
        self.trainer.reset_rng(stage.seed_key)
        expert = build_expert(self.config, self.name, len(train.classes)).to(self.trainer.device)
        if isinstance(expert, Expert):
            forward = partial(self._run_transmil_expert, expert)
            hyperparameters = Hyperparameters()
        else:
            forward = partial(self._run_attention_expert, expert)
            hyperparameters = Hyperparameters(
                learning_rate=3e-3,
                weight_decay=1.0,
                max_slides_per_step=_MAX_SLIDE_COUNTS[self.name],
                is_regularised=True,
            )
        self.trainer.train_module(stage, expert, forward, train, validation, hyperparameters)
        return expert

    def add_linear_probes(
        self, experts: Sequence[nn.Module], folds: Sequence[tuple[Cohort, Cohort]]
    ) -> None:
        """Give each fold's `ImageExpert` a probe, with one weight from all validation slides."""
        image_experts = [expert for expert in experts if isinstance(expert, ImageExpert)]
        if not image_experts:
            return
        probe = LinearProbe.from_cohort(self.cohort, self.config.list_embedding_inputs(self.name))
        fold_coefficients = []
        fold_logits = []
        for expert, (train, validation) in zip(image_experts, folds, strict=True):
            coefficients = _PROBE_SCALE * probe.fit_coefficients(train, _PROBE_PENALTY)
            forward = partial(self._run_attention_expert, expert)
            scores = self.trainer.predict_scores(
                expert, forward, validation, _MAX_SLIDE_COUNTS[self.name]
            )
            probe_logits = probe.predict_logits(coefficients, validation.slide_indices)
            fold_coefficients.append(coefficients)
            fold_logits.append(np.stack([scores.cpu().numpy(), probe_logits]))
        pooled = self.cohort.select_validation_slides(folds)
        weights, _ = fit_source_weights(np.concatenate(fold_logits, 1), pooled)
        for expert, coefficients in zip(image_experts, fold_coefficients, strict=True):
            expert.set_probe(torch.from_numpy(coefficients), float(weights[1] / weights.sum()))

    def _load_batch(
        self, slide_indices: SlideIndices, is_training: bool, patch_fraction: float
    ) -> tuple[Sequence[Tensor], list[int]]:
        """Sample up to `patch_fraction` of each bag for training, or fixed validation patches."""
        max_count = _MAX_PATCH_COUNTS[self.name]

        def sample_indices(patch_count: int) -> NDArray[np.int64]:
            if not is_training:
                return sample_patch_indices(
                    patch_count, self.trainer.scale_patch_count(2 * max_count)
                )
            count = min(max_count, max(_MIN_PATCH_COUNT, int(patch_count * patch_fraction)))
            count = self.trainer.scale_patch_count(count)
            return sample_patch_indices(patch_count, count, self.trainer.rng)

        return self._loader.load_batch(slide_indices, sample_indices)

    def _run_attention_expert(
        self, expert: Any, slide_indices: SlideIndices
    ) -> tuple[Tensor, Tensor | float]:
        inputs, bag_sizes = self._load_batch(
            slide_indices, expert.training, _SAMPLED_PATCH_FRACTION
        )
        return compute_scores(expert.score_bags(inputs, bag_sizes), bag_sizes), 0

    def _run_transmil_expert(
        self, expert: Expert, slide_indices: SlideIndices
    ) -> tuple[Tensor, Tensor | float]:
        inputs, bag_sizes = self._load_batch(slide_indices, expert.training, 1)
        encoded = expert.encode(*inputs)
        patch_logits = torch.cat([expert(part).patch_logits for part in encoded.split(bag_sizes)])
        scores = compute_scores(patch_logits, bag_sizes)
        if not expert.training:
            return scores, 0
        local_logits = expert.score_without_context(encoded)
        local_scores = compute_scores(local_logits, bag_sizes)
        local_loss = compute_slide_losses(local_scores, self.cohort, slide_indices).mean()
        locality_penalty = _LOCALITY_WEIGHT * F.mse_loss(patch_logits, local_logits)
        return scores, local_loss + locality_penalty
