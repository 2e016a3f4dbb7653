"""Training of mixtures of experts: each expert, then their fusion, then the scale."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from qulymph.data.splits import Cohort, SlideIndices
from qulymph.features.bag import sample_patches
from qulymph.models.ensemble import EnsembleMember, SubtypeEnsemble
from qulymph.models.experts import TRAINING_SCALE, ExpertOutput
from qulymph.models.fusion_layers import Gate
from qulymph.progress import Stage
from qulymph.subtyping.inference import run_expert
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.networks import build_fusion
from qulymph.training.calibration import fit_calibration_weights
from qulymph.training.experts import ExpertTrainer
from qulymph.training.stages import TrainingStage
from qulymph.training.trainer import Trainer, compute_scores, compute_slide_scores

MEMBER_COUNT = 3
_PAPER_FOLD_COUNT = 4
_MAX_FOLD_COUNT = 8
_SUFFICIENT_VALIDATION_CASES = 100
"""A large cohort holds out less than a third, so that each member learns from more cases."""
_FUSION_PATCH_COUNT = 128
"""The patches per slide on which fusions are trained and the scale is calibrated."""
_GATE_PRIOR_CASES = 30.0
"""The penalty on unequal gate weights is this value divided by the number of cases."""


def _concatenate_outputs(outputs: Sequence[ExpertOutput]) -> ExpertOutput:
    return ExpertOutput(*map(torch.cat, zip(*outputs, strict=True)))


@dataclass
class MemberTrainer:
    """Trains the fusions of one inner fold, on trained `experts` that all methods share."""

    trainer: Trainer
    member_number: int
    train: Cohort
    validation: Cohort
    experts: dict[str, nn.Module]
    _output_cache: dict[tuple[str, int], ExpertOutput] = field(default_factory=dict)

    def fit_member(self, config: ModelConfig) -> tuple[EnsembleMember, NDArray[np.float64]]:
        """Return a trained member, and its (validation slides, classes) mean patch logits."""
        experts = {name: self.experts[name] for name in config.expert_names}
        stage = TrainingStage.from_fusion(config.method, self.member_number)
        stage = replace(stage, is_resumable=config.spec.custom_fusion is None)
        self.trainer.reset_rng(stage.seed_key)
        fusion = build_fusion(config, len(self.validation.classes)).to(self.trainer.device)
        fusion_by_slide = dict.fromkeys(self.validation.slide_indices, fusion)

        if isinstance(fusion, Gate):
            # The experts overfit their training slides, so the gate is trained on the validation
            # slides. The logits of each half of those then come from a gate that was trained on
            # the other half or, if there are too few cases, from the untrained, equal gate.
            fusion = self._fit_gate(config, stage, self.validation)
            halves = self.validation.create_inner_folds(2, self.trainer.seed)
            for number, (half, other_half) in enumerate(halves, 1):
                if half is not other_half:
                    stage = TrainingStage.from_fusion(config.method, self.member_number, number)
                    gate = self._fit_gate(config, stage, half)
                    fusion_by_slide |= dict.fromkeys(other_half.slide_indices, gate)
        elif any(parameter.requires_grad for parameter in fusion.parameters()):
            self._fit_fusion(config, stage, fusion)
        else:
            fusion.eval()

        with torch.no_grad():
            patch_logits = [
                slide_fusion(*self._get_expert_outputs(config, index)).patch_logits
                for index, slide_fusion in fusion_by_slide.items()
            ]
        mean_logits = compute_slide_scores(patch_logits, 1).cpu().double().numpy()
        return EnsembleMember(experts, fusion), mean_logits

    def _get_expert_outputs(self, config: ModelConfig, slide_index: int) -> list[ExpertOutput]:
        """Return the trained experts' outputs on a fixed sample of a slide, cached in float16."""
        outputs = []
        for name in config.expert_names:
            if (name, slide_index) not in self._output_cache:
                bag = sample_patches(self.train.load_bag(slide_index), _FUSION_PATCH_COUNT)
                features, patch_logits = run_expert(config, name, self.experts[name], bag)
                self._output_cache[name, slide_index] = ExpertOutput(features.half(), patch_logits)
            features, patch_logits = self._output_cache[name, slide_index]
            outputs.append(ExpertOutput(features.float(), patch_logits))
        return outputs

    def _fit_fusion(self, config: ModelConfig, stage: TrainingStage, fusion: nn.Module) -> None:
        def forward(slide_indices: SlideIndices) -> tuple[Tensor, float]:
            outputs = [fusion(*self._get_expert_outputs(config, index)) for index in slide_indices]
            return compute_slide_scores([output.patch_logits for output in outputs]), 0

        self.trainer.train_module(stage, fusion, forward, self.train, self.validation)

    def _fit_gate(self, config: ModelConfig, stage: TrainingStage, cohort: Cohort) -> Gate:
        """Train a new gate. A weak-expert gate is trained with the image logits set to zero."""
        self.trainer.reset_rng(stage.seed_key)
        gate = build_fusion(config, len(cohort.classes)).to(self.trainer.device)
        assert isinstance(gate, Gate)
        # Without the image logits, doubling makes equal weights give the graph expert's scores.
        scale = 2 * TRAINING_SCALE if gate.graph_only else TRAINING_SCALE
        case_count = cohort.class_case_counts.sum()
        penalty_weight = 0 if config.paper_preset else _GATE_PRIOR_CASES / case_count

        def forward(slide_indices: SlideIndices) -> tuple[Tensor, Tensor | float]:
            # The gate is pointwise, so it takes the patches of all slides at once.
            outputs = [self._get_expert_outputs(config, index) for index in slide_indices]
            bag_sizes = [len(graph.features) for graph, _ in outputs]
            graph, image = map(_concatenate_outputs, zip(*outputs, strict=True))
            if gate.graph_only:
                image = image._replace(patch_logits=torch.zeros_like(image.patch_logits))
            patch_logits, expert_weights = gate(graph, image)
            imbalance = ((expert_weights - 0.5) ** 2).mean()
            scores = compute_scores(patch_logits, bag_sizes, scale)
            return scores, penalty_weight * imbalance

        self.trainer.train_module(stage, gate, forward, cohort, None)
        return gate


def create_member_folds(
    cohort: Cohort, paper_preset: bool, seed: int
) -> list[tuple[Cohort, Cohort]]:
    """Return each member's training and validation set. The validation sets are disjoint."""
    if paper_preset:
        return cohort.create_inner_folds(_PAPER_FOLD_COUNT, seed)[:1]
    fold_count = int(cohort.class_case_counts.sum()) // _SUFFICIENT_VALIDATION_CASES
    fold_count = min(max(fold_count, MEMBER_COUNT), _MAX_FOLD_COUNT)
    return cohort.create_inner_folds(fold_count, seed)[:MEMBER_COUNT]


def fit_members(
    configs: Sequence[ModelConfig],
    cohort: Cohort,
    folds: Sequence[tuple[Cohort, Cohort]],
    trainer: Trainer,
) -> list[list[tuple[EnsembleMember, NDArray[np.float64]]]]:
    """Return, by fold and then by config, the result of `MemberTrainer.fit_member`."""
    expert_configs = {name: config for config in configs for name in config.expert_names}
    expert_trainers = {
        name: ExpertTrainer(trainer, config, name, cohort)
        for name, config in expert_configs.items()
    }
    member_trainers = []
    trainer.progress(Stage.MEMBERS, 0, len(folds))
    for member_number, (train, validation) in enumerate(folds, 1):
        experts = {
            name: expert_trainer.fit_expert(member_number, train, validation)
            for name, expert_trainer in expert_trainers.items()
        }
        member_trainers.append(MemberTrainer(trainer, member_number, train, validation, experts))
        trainer.progress(Stage.MEMBERS, member_number, len(folds))
    for name, expert_trainer in expert_trainers.items():
        expert_trainer.add_linear_probes(
            [member.experts[name] for member in member_trainers], folds
        )
    results = []
    while member_trainers:  # Each is dropped after use, with its cached outputs.
        member_trainer = member_trainers.pop(0)
        results.append([member_trainer.fit_member(config) for config in configs])
    return results


def fit_mixtures(
    configs: Sequence[ModelConfig], cohort: Cohort, trainer: Trainer
) -> list[tuple[SubtypeEnsemble, bool]]:
    """Return a calibrated ensemble per config, and whether it beat chance.

    The configs share their experts, so they may differ only in the method.
    """
    folds = create_member_folds(cohort, configs[0].paper_preset, trainer.seed)
    results_by_fold = fit_members(configs, cohort, folds, trainer)
    pooled = cohort.select_validation_slides(folds)
    # A cohort too small to split is validated on its training slides, which is not a valid test.
    is_independent = all(train is not validation for train, validation in folds)

    ensembles = []
    for config_results in zip(*results_by_fold, strict=True):
        members, logits = zip(*config_results, strict=True)
        (scale,), beat_chance = fit_calibration_weights(np.concatenate(logits)[None], pooled)
        ensemble = SubtypeEnsemble(list(members), float(scale)).to(trainer.device)
        ensembles.append((ensemble, beat_chance and is_independent))
    return ensembles
