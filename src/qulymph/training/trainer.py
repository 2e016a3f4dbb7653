"""The training loop for every expert and fusion, with early stopping and checkpoints."""

import copy
import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.data.splits import Cohort, SlideIndices
from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest, read_cache_entry, write_cache_entry
from qulymph.models.experts import TRAINING_SCALE
from qulymph.progress import Progress
from qulymph.runtime.inference import OUT_OF_GPU_MEMORY
from qulymph.runtime.precision import enable_mixed_precision
from qulymph.training.stages import TrainingStage

_EPOCHS = 15
_MIN_STEPS = 100
_MIN_SLIDES_PER_STEP = 6
_MIN_STEPS_PER_EPOCH = 16
"""A batch has more than `_MIN_SLIDES_PER_STEP` only if an epoch keeps this many steps."""
_MIN_STEPS_PER_ROUND = 10
_EARLY_STOPPING_ROUNDS = 4
_SMALL_COHORT_STOPPING_ROUNDS = 2
"""For a regularised module, in a cohort so small that a round has at least two epochs."""
_SMALL_COHORT_MIN_IMPROVEMENT = 0.01
_CHECKPOINT_SECONDS = 60
_MIN_PATCH_FRACTION = 1 / 64
_LABEL_SMOOTHING = 0.1
"""Without smoothing, the loss keeps raising the logits of patches outside the lesion too."""

type ForwardFunction = Callable[[SlideIndices], tuple[Tensor, Tensor | float]]
"""Returns the (slides, classes) scores of a batch, and an auxiliary loss."""


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of a stage's optimiser, batches and early stopping."""

    learning_rate: float = 5e-4
    weight_decay: float = 0.01
    max_slides_per_step: int = _MIN_SLIDES_PER_STEP
    is_regularised: bool = False
    """Whether the module benefits from its whole schedule, except in a small cohort.

    It then keeps its last weights, since the lowest validation loss precedes the best accuracy.
    """


_DEFAULT_HYPERPARAMETERS = Hyperparameters()


def compute_scores(
    patch_logits: Tensor, bag_sizes: Sequence[int], scale: float = TRAINING_SCALE
) -> Tensor:
    """Map the (patches, classes) logits of consecutive slides to (slides, classes) scores."""
    lengths = torch.tensor(bag_sizes, device=patch_logits.device)
    return scale * torch.segment_reduce(patch_logits.float(), "mean", lengths=lengths, unsafe=True)


def compute_slide_scores(slide_logits: Sequence[Tensor], scale: float = TRAINING_SCALE) -> Tensor:
    """Map one (patches, classes) tensor per slide to (slides, classes) scores."""
    return compute_scores(torch.cat(list(slide_logits)), list(map(len, slide_logits)), scale)


def compute_slide_losses(scores: Tensor, cohort: Cohort, slide_indices: SlideIndices) -> Tensor:
    """Return the (slides,) smoothed cross-entropy of (slides, classes) `scores`."""
    labels = torch.from_numpy(cohort.labels[slide_indices]).to(scores.device)
    return F.cross_entropy(scores, labels, label_smoothing=_LABEL_SMOOTHING, reduction="none")


def _evaluate_scores(scores: Tensor, validation: Cohort) -> tuple[float, float]:
    """Return the class-balanced loss and accuracy of the `scores` of `validation`."""
    slide_indices = validation.slide_indices
    is_correct = scores.argmax(1).cpu().numpy() == validation.labels[slide_indices]
    losses = compute_slide_losses(scores, validation, slide_indices).cpu().numpy()
    return validation.sample_weights @ losses, validation.sample_weights @ is_correct


@dataclass
class _TrainingState:
    """The history of a stage. A round is the steps between two validations."""

    curve: list[list[float]] = field(default_factory=list)
    """One row per completed round; see `Trainer.curves`."""
    best_loss: float = math.inf
    best_weights: dict[str, Any] | None = None
    rounds_since_best: int = 0

    def is_finished(self, round_count: int, stopping_rounds: int) -> bool:
        return len(self.curve) >= round_count or self.rounds_since_best >= stopping_rounds


def _load_checkpoint(
    path: Path | None, module: nn.Module, optimiser: torch.optim.Optimizer, device: str
) -> _TrainingState:
    """Return the saved state, or a new one. An unfinished stage also restores both arguments."""
    content = read_cache_entry(path) if path else None
    if not content:
        return _TrainingState()
    checkpoint = torch.load(io.BytesIO(content), device, weights_only=True)
    if "optimiser" in checkpoint:
        module.load_state_dict(checkpoint["module"])
        optimiser.load_state_dict(checkpoint["optimiser"])
    return _TrainingState(**checkpoint["state"])


def _save_checkpoint(
    path: Path,
    state: _TrainingState,
    module: nn.Module,
    optimiser: torch.optim.Optimizer,
    is_finished: bool,
) -> None:
    checkpoint = {"state": vars(state)}
    if not is_finished:
        checkpoint["module"] = module.state_dict()
        checkpoint["optimiser"] = optimiser.state_dict()
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_cache_entry(path, buffer.getvalue())


@dataclass
class Trainer:
    """Trains modules in stages. Each stage has its own seed, so earlier stages do not affect it."""

    device: str
    progress: Progress
    seed: int = 0
    checkpoint_directory: Path | None = None
    patch_fraction: float = 1.0
    """The fraction of the default patch count per step; halved when the GPU runs out of memory."""
    curves: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """By stage title, rows of step, training and validation loss, and the two accuracies."""
    rng: np.random.Generator = field(init=False, repr=False)

    def reset_rng(self, seed_key: str) -> None:
        """Seed `rng` and torch from `seed` and `seed_key`. Call before creating a module."""
        self.rng = np.random.default_rng([self.seed, *seed_key.encode()])
        torch.manual_seed(self.rng.integers(1 << 31))

    def scale_patch_count(self, default_count: int) -> int:
        """Return how many patches per slide to sample in a step, given `patch_fraction`."""
        return max(int(default_count * self.patch_fraction), 2)

    @torch.no_grad()
    def predict_scores(
        self, module: nn.Module, forward: ForwardFunction, cohort: Cohort, batch_size: int = 1
    ) -> Tensor:
        """Put `module` in evaluation mode, and return the (slides, classes) scores of `cohort`."""
        module.eval()
        batches = batched(cohort.slide_indices, batch_size, strict=False)
        with enable_mixed_precision(self.device):
            return torch.cat([forward(np.array(batch))[0] for batch in batches]).float()

    def train_module(
        self,
        stage: TrainingStage,
        module: nn.Module,
        forward: ForwardFunction,
        train: Cohort,
        validation: Cohort | None,
        hyperparameters: Hyperparameters = _DEFAULT_HYPERPARAMETERS,
    ) -> None:
        """Train `module` in place, with AdamW and a cosine schedule, resuming from any checkpoint.

        It is left in evaluation mode, with the weights that had the lowest validation loss, or
        with the last weights if `validation` is None or `hyperparameters.is_regularised` applies.
        """
        slide_count = len(train.slide_indices)
        batch_size = max(slide_count // _MIN_STEPS_PER_EPOCH, _MIN_SLIDES_PER_STEP)
        batch_size = min(batch_size, hyperparameters.max_slides_per_step)
        steps_per_epoch = slide_count // batch_size
        steps_per_round = max(_MIN_STEPS_PER_ROUND, steps_per_epoch)
        round_count = max(_MIN_STEPS, _EPOCHS * steps_per_epoch) // steps_per_round
        step_count = round_count * steps_per_round
        is_small_cohort = 2 * steps_per_epoch <= steps_per_round
        keeps_last = not validation or (hyperparameters.is_regularised and not is_small_cohort)
        stopping_rounds, min_improvement = _EARLY_STOPPING_ROUNDS, 0.0
        if hyperparameters.is_regularised:
            stopping_rounds = _SMALL_COHORT_STOPPING_ROUNDS
            min_improvement = _SMALL_COHORT_MIN_IMPROVEMENT
        learning_rate = hyperparameters.learning_rate
        optimiser = torch.optim.AdamW(
            module.parameters(),
            learning_rate,
            weight_decay=hyperparameters.weight_decay,
            fused=True,
        )
        checkpoint_path = None
        if self.checkpoint_directory and stage.is_resumable:
            checkpoint_path = self.checkpoint_directory / compute_digest(stage.seed_key)
        state = _load_checkpoint(checkpoint_path, module, optimiser, self.device)
        last_save_time = time.monotonic()

        while not state.is_finished(round_count, stopping_rounds):
            round_index = len(state.curve)
            # A seed per round makes a resumed run identical to an uninterrupted one.
            self.reset_rng(f"{stage.seed_key} {round_index}")
            module.train()
            batches = self._sample_batches(train, batch_size)
            step_metrics = []
            end_step = (round_index + 1) * steps_per_round
            for step in range(end_step - steps_per_round, end_step):
                self.progress(stage.title, step, step_count)
                # The closed form needs no scheduler state in the checkpoint.
                decay = math.cos(math.pi / 2 * step / step_count) ** 2
                optimiser.param_groups[0]["lr"] = learning_rate * decay
                step_metrics.append(self._run_step(optimiser, forward, train, batches))

            train_loss, train_accuracy = np.mean(step_metrics, 0).tolist()
            loss = accuracy = math.nan
            if validation:
                scores = self.predict_scores(module, forward, validation, batch_size)
                loss, accuracy = map(float, _evaluate_scores(scores, validation))
            state.curve.append([end_step, train_loss, loss, train_accuracy, accuracy])
            state.rounds_since_best += 1
            if keeps_last or loss < state.best_loss - min_improvement:
                state.rounds_since_best = 0
            if (keeps_last and math.isfinite(train_loss)) or loss < state.best_loss:
                state.best_loss = loss
                state.best_weights = copy.deepcopy(module.state_dict())
            if state.best_weights is None:
                raise QulymphError(
                    f"{stage.title} gave no finite loss; try another encoder or --seed."
                )

            is_finished = state.is_finished(round_count, stopping_rounds)
            is_save_due = time.monotonic() - last_save_time > _CHECKPOINT_SECONDS
            if checkpoint_path and (is_finished or is_save_due):
                _save_checkpoint(checkpoint_path, state, module, optimiser, is_finished)
                last_save_time = time.monotonic()

        self.progress(stage.title, 1, 1)
        self.curves[stage.title] = np.array(state.curve)
        assert state.best_weights is not None
        module.load_state_dict(state.best_weights)
        module.eval()

    def _sample_batches(self, cohort: Cohort, batch_size: int) -> Iterator[SlideIndices]:
        """Yield class-balanced batches indefinitely, so rare classes get as many updates."""
        labels = cohort.labels[cohort.slide_indices]
        weights = cohort.sample_weights
        class_masks = [labels == label for label in np.unique(labels)]
        size = max(batch_size // len(class_masks), 1)
        distributions = [
            (cohort.slide_indices[mask], weights[mask] / weights[mask].sum())
            for mask in class_masks
        ]
        while True:
            yield np.concatenate(
                [
                    self.rng.choice(indices, size, replace=len(indices) < size, p=probabilities)
                    for indices, probabilities in distributions
                ]
            )

    def _run_step(
        self,
        optimiser: torch.optim.Optimizer,
        forward: ForwardFunction,
        train: Cohort,
        batches: Iterator[SlideIndices],
    ) -> tuple[float, float]:
        """Update the weights once, retrying with fewer patches if the GPU runs out of memory."""
        while True:
            optimiser.zero_grad()
            try:
                metrics = self._compute_gradients(forward, train, next(batches))
                optimiser.step()
            except torch.OutOfMemoryError:
                self.patch_fraction /= 2
                if self.patch_fraction < _MIN_PATCH_FRACTION:
                    raise QulymphError(OUT_OF_GPU_MEMORY) from None
            else:
                return metrics

    def _compute_gradients(
        self, forward: ForwardFunction, train: Cohort, slide_indices: SlideIndices
    ) -> tuple[float, float]:
        """Backpropagate one batch, and return its classification loss and accuracy."""
        with enable_mixed_precision(self.device):
            scores, auxiliary_loss = forward(slide_indices)
        loss = compute_slide_losses(scores, train, slide_indices).mean()
        (loss + auxiliary_loss).backward()
        accuracy = np.mean(scores.argmax(1).tolist() == train.labels[slide_indices])
        return loss.item(), float(accuracy)
