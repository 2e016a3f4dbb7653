"""The optimisation loop of the teacher and the student, with checkpoints."""

import io
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.errors import QulymphError
from qulymph.filesystem import read_cache_entry, write_cache_entry
from qulymph.models.student import EMBEDDING_SIZE, NetworkOutput
from qulymph.progress import Progress
from qulymph.training.segmenter.sampler import Batch
from qulymph.training.segmenter.samples import (
    DEPTH,
    FOREGROUND,
    LOSS_WEIGHT,
    OFFSET_X,
    OFFSET_Y,
    SIZE_WEIGHT,
    TYPES,
)

_CHECKPOINT_SECONDS = 60
_WARMUP_STEPS = 200
_BACKBONE_LEARNING_RATE_FACTOR = 1 / 6


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of one training run."""

    step_count: int
    peak_learning_rate: float
    weight_decay: float
    batch_size: int
    crop_px: int
    stride: int
    """The network's pixel size, in units of 0.25 µm."""

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate: a linear warm-up, a plateau, and a linear decay to zero."""
        warmup = (step + 1) / min(_WARMUP_STEPS, self.step_count / 10)
        decay = (1 - step / self.step_count) / 0.8
        return self.peak_learning_rate * min(warmup, 1, decay)


def _compute_loss(output: NetworkOutput, batch: Batch, stride: int) -> Tensor:
    maps, type_logits, embeddings = (tensor.float() for tensor in output)
    targets = batch.targets
    foreground = targets[:, FOREGROUND]
    weight = targets[:, LOSS_WEIGHT]
    size_weight = targets[:, SIZE_WEIGHT]
    predicted = maps[:, 0].sigmoid() * weight
    expected = foreground * weight
    dice = ((predicted - expected) ** 2).sum() / ((predicted**2 + expected**2).sum() + 1)
    # The background next to a small nucleus is upweighted too; otherwise its area is overestimated.
    weight = weight * F.max_pool2d(size_weight, 3, 1, 1).clamp(min=1)
    entropy = F.binary_cross_entropy_with_logits(maps[:, 0], foreground, weight)
    depth_error = ((maps[:, 1] - targets[:, DEPTH]) ** 2 * weight).mean()
    offsets = targets[:, OFFSET_X : OFFSET_Y + 1]
    offset_errors = F.smooth_l1_loss(maps[:, 2:], offsets, reduction="none", beta=1 / stride).sum(1)
    offset_error = (offset_errors * size_weight).sum() / (size_weight.sum() + 100) * stride / 2
    types = F.avg_pool2d(targets[:, TYPES] * size_weight[:, None], 4)
    type_entropy = -(type_logits.log_softmax(1) * types).sum() / (types.sum() + 10)
    # For the teacher, no embedding is defined and the weight is zero.
    embedding_weight = F.avg_pool2d(size_weight[:, None], 4) * batch.embeddings[:, -1:]
    embedding_errors = F.smooth_l1_loss(
        embeddings[:, :EMBEDDING_SIZE], batch.embeddings[:, :-1], reduction="none"
    ).mean(1, keepdim=True)
    embedding_error = (embedding_errors * embedding_weight).sum() / (embedding_weight.sum() + 10)
    segmentation_loss = entropy + 0.5 * dice + 5 * depth_error + 0.25 * offset_error
    return segmentation_loss + 0.15 * type_entropy + 0.2 * embedding_error


class _Optimiser:
    """Muon for new convolution kernels, and AdamW for the other parameters.

    torch.optim.Muon accepts no convolution kernels, and uses bfloat16, which most CPUs emulate.
    """

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        groups: dict[str, list[Tensor]] = {"kernels": [], "backbone": [], "other": []}
        for name, parameter in network.named_parameters():
            is_kernel = parameter.ndim == 4 and parameter.shape[1] > 3 and "head" not in name
            if "backbone" in name:
                groups["backbone"].append(parameter)
            elif is_kernel:
                groups["kernels"].append(parameter)
            else:
                groups["other"].append(parameter)
        self._kernels = groups["kernels"]
        self._weight_decay = weight_decay
        self._momenta = [torch.zeros_like(kernel) for kernel in self._kernels]
        # Tensors, so that a captured CUDA graph reads their current values.
        self._learning_rate = self._kernels[0].new_zeros(())
        self._backbone_learning_rate = self._kernels[0].new_zeros(())
        is_cuda = self._learning_rate.is_cuda
        self._adam = torch.optim.AdamW(
            [
                {"params": groups["other"], "lr": self._learning_rate, "weight_decay": 0.0},
                {
                    "params": groups["backbone"],
                    "lr": self._backbone_learning_rate,
                    "weight_decay": 0.05,
                },
            ],
            betas=(0.9, 0.99),
            capturable=is_cuda,
            fused=is_cuda,
        )

    def set_learning_rate(self, learning_rate: float) -> None:
        self._learning_rate.fill_(learning_rate)
        self._backbone_learning_rate.fill_(learning_rate * _BACKBONE_LEARNING_RATE_FACTOR)

    @torch.no_grad()
    def apply_gradients(self) -> None:
        self._adam.step()
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for kernel, momentum in zip(self._kernels, self._momenta, strict=True):
            assert kernel.grad is not None
            momentum.lerp_(kernel.grad, 0.05)
            by_shape[kernel.shape].append((kernel, kernel.grad.lerp(momentum, 0.95).flatten(1)))
        for shape, pairs in by_shape.items():
            updates = torch.stack([update for _, update in pairs])
            updates = updates / (updates.norm(dim=(1, 2), keepdim=True) + 1e-12)
            updates = updates.bfloat16() if updates.is_cuda else updates
            for _ in range(5):  # Newton-Schulz iteration towards the nearest orthogonal matrix.
                gram = updates @ updates.mT
                polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
                updates = torch.baddbmm(updates, polynomial, updates, beta=3.4445)
            updates = updates.float() * (self._learning_rate * 0.2 * max(updates.shape[1:]) ** 0.5)
            for (kernel, _), update in zip(pairs, updates, strict=True):
                kernel.mul_(1 - self._learning_rate * self._weight_decay).sub_(update.view(shape))


def _capture_cuda_graph(run_step: Callable[[], None]) -> Callable[[], None]:
    """Return `run_step` as one graph, which saves launching its many small kernels."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    return graph.replay


def fit_network(
    network: nn.Module,
    sample_batch: Callable[[], Batch],
    schedule: Schedule,
    checkpoint_file: Path,
    progress: Progress,
) -> None:
    """Train `network` in place on its device, continuing from `checkpoint_file` if it exists."""
    first_step = 0
    content = read_cache_entry(checkpoint_file)
    if content is not None:
        first_step, state = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        network.load_state_dict(state)
    torch.manual_seed(first_step)
    network.to(memory_format=torch.channels_last).train()
    optimiser = _Optimiser(network, schedule.weight_decay)
    is_cuda = next(network.parameters()).is_cuda

    def run_step() -> None:
        batch = sample_batch()
        with torch.autocast("cuda", torch.bfloat16, enabled=is_cuda, cache_enabled=False):
            output = network(batch.rgb.contiguous(memory_format=torch.channels_last))
        _compute_loss(output, batch, schedule.stride).backward()
        optimiser.apply_gradients()
        network.zero_grad()

    def require_finite_weights() -> None:
        if not all(parameter.isfinite().all() for parameter in network.parameters()):
            raise QulymphError(
                "Training the segmenter diverged; check the outlines and pixel sizes."
            )

    step_function = _capture_cuda_graph(run_step) if is_cuda else run_step
    checkpoint_time = time.monotonic()
    for step in range(first_step, schedule.step_count):
        optimiser.set_learning_rate(schedule.get_learning_rate(step))
        step_function()
        if time.monotonic() - checkpoint_time >= _CHECKPOINT_SECONDS:
            require_finite_weights()
            buffer = io.BytesIO()
            torch.save((step + 1, network.state_dict()), buffer)
            write_cache_entry(checkpoint_file, buffer.getvalue())
            checkpoint_time = time.monotonic()
        progress("Training the segmenter", step + 1, schedule.step_count)
    require_finite_weights()
    network.eval()
