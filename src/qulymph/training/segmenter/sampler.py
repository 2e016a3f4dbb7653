"""Random training crops, extracted and augmented on the device with no host synchronisation."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from qulymph.models.student import EMBEDDING_SIZE
from qulymph.training.segmenter.augmentation import Augmenter, sample_mask, sample_uniform
from qulymph.training.segmenter.samples import (
    FOREGROUND,
    LOSS_WEIGHT,
    OFFSET_X,
    OFFSET_Y,
    SIZE_WEIGHT,
    TARGET_CHANNELS,
    TYPES,
    Sample,
)

_ARRAYS = {
    "rgb": (np.uint8, 3),
    "targets": (np.float16, TARGET_CHANNELS),
    "embeddings": (np.float16, EMBEDDING_SIZE + 1),
}
"""The dtype and channel count of each array of pixels."""


class Batch(NamedTuple):
    """N augmented crops and their targets."""

    rgb: Tensor
    """(N, 3, H, W) in 0 to 255."""
    targets: Tensor
    """(N, TARGET_CHANNELS, H, W)."""
    embeddings: Tensor
    """(N, EMBEDDING_SIZE + 1, H/4, W/4). The last channel is 1 where they are defined."""


def _pad_embeddings(sample: Sample) -> np.ndarray:
    if sample.embeddings is None:
        return np.zeros((*sample.rgb[::4, ::4].shape[:2], EMBEDDING_SIZE + 1), np.float16)
    return np.pad(sample.embeddings, ((0, 0), (0, 0), (0, 1)), constant_values=1)


class CropSampler:
    """Stores the samples' pixels in `directory`, and maps them into memory or copies them to a GPU.

    `source_weights` gives each source's relative frequency; an unlisted one has `default_weight`.
    Within a source, a sample's probability increases with its area and its foreground area.
    """

    def __init__(
        self,
        samples: Iterable[Sample],
        source_weights: Mapping[str, float],
        default_weight: float,
        directory: Path,
        device: str,
    ) -> None:
        sources = []
        sizes = []
        areas = []
        source_areas: Counter[str] = Counter()
        with ExitStack() as stack:
            files = [stack.enter_context((directory / name).open("wb")) for name in _ARRAYS]
            for sample in samples:
                arrays: list[np.ndarray] = [sample.rgb, sample.targets, _pad_embeddings(sample)]
                for file, array in zip(files, arrays, strict=True):
                    file.write(array.tobytes())
                sources.append(sample.source)
                sizes.append(sample.rgb.shape[1::-1])
                foreground = sample.targets[..., FOREGROUND]
                areas.append(int(foreground.sum(dtype=float) + 0.1 * foreground.size) + 1)
                source_areas[sample.source] += areas[-1]
        self._rgb, self._targets, self._embeddings = (
            torch.from_numpy(np.memmap(directory / name, dtype, "r+")).view(-1, channels).to(device)
            for name, (dtype, channels) in _ARRAYS.items()
        )
        self._sizes = torch.tensor(sizes, device=device)
        pixel_counts = self._sizes.prod(1)
        block_counts = ((self._sizes + 3) // 4).prod(1)  # One embedding per 4 x 4 pixels.
        self._pixel_offsets = pixel_counts.cumsum(0) - pixel_counts
        self._block_offsets = block_counts.cumsum(0) - block_counts
        weights = [
            source_weights.get(source, default_weight) * area / source_areas[source]
            for source, area in zip(sources, areas, strict=True)
        ]
        cumulative = np.cumsum(weights) / np.sum(weights)
        self._cumulative_weights = torch.tensor(cumulative, dtype=torch.float32, device=device)
        self._augmenter = Augmenter(device)

    def sample_batch(self, batch_size: int, crop_px: int, stride: int) -> Batch:
        """Return rotated, scaled and augmented crops at `stride` times 0.25 µm/px."""
        device = self._rgb.device
        quantiles = torch.rand(batch_size, device=device)
        indices = torch.searchsorted(self._cumulative_weights, quantiles)
        indices = indices.clamp(max=len(self._sizes) - 1)
        strength = 0.3 + 0.7 * sample_mask(indices, 0.5)
        size = self._sizes[indices].view(-1, 2, 1, 1)
        pixel_offset = self._pixel_offsets[indices].view(-1, 1, 1)
        scale = torch.exp(strength * sample_uniform(indices, -0.3, 0.3))
        stretch = torch.exp(sample_uniform(indices, -0.1, 0.1))
        scale_x = scale * stretch * (1 - 2 * sample_mask(indices, 0.5))
        scale_y = scale / stretch
        angle = sample_uniform(indices, 0, 2 * math.pi)
        cos, sin = angle.cos(), angle.sin()
        extent_px = crop_px * stride
        margin = torch.minimum(0.4 * extent_px * scale, size / 2)
        centre = margin + sample_uniform(indices, 0, 1, 2) * (size - 2 * margin)

        def compute_positions(step: int) -> Tensor:
            axis = torch.arange(0, extent_px, step, device=device) + (step - extent_px) / 2
            x = axis.view(1, 1, 1, -1) * scale_x
            y = axis.view(1, 1, -1, 1) * scale_y
            return centre + torch.cat([cos * x - sin * y, sin * x + cos * y], 1)

        def gather_pixels(values: Tensor, xy: Tensor) -> Tensor:
            mirrored = torch.minimum(xy.abs(), 2 * (size - 1) - xy).clamp(min=0).minimum(size - 1)
            flat_indices = pixel_offset + mirrored[:, 1] * size[:, 0] + mirrored[:, 0]
            return values[flat_indices].permute(0, 3, 1, 2).float()

        def interpolate_pixels(values: Tensor, positions: Tensor) -> Tensor:
            origin = positions.floor().long()
            fraction = positions - origin
            step_x = F.pad(torch.ones_like(size[:, :1]), (0, 0, 0, 0, 0, 1))
            upper, lower = (
                gather_pixels(values, row).lerp(
                    gather_pixels(values, row + step_x), fraction[:, :1]
                )
                for row in (origin, origin + 1 - step_x)
            )
            return upper.lerp(lower, fraction[:, 1:])

        rgb = F.avg_pool2d(interpolate_pixels(self._rgb, compute_positions(1)), stride)
        if stride == 1:  # The teacher also labels 20x scans, upsampled.
            coarse = F.interpolate(F.avg_pool2d(rgb, 2), scale_factor=2, mode="bicubic")
            rgb = rgb.lerp(coarse, sample_mask(indices, 0.4))
        positions = compute_positions(stride)
        interpolated = interpolate_pixels(self._targets, positions)
        # Offsets are discontinuous at the boundaries of nuclei, so they are not interpolated.
        nearest = gather_pixels(self._targets, positions.round().long())
        dx, dy = (nearest[:, OFFSET_X : OFFSET_Y + 1] + positions.round() - positions).split(1, 1)
        in_bounds = ((positions >= 0) & (positions <= size - 1)).all(1, keepdim=True)
        targets = [
            interpolated[:, :OFFSET_X],
            (cos * dx + sin * dy) / scale_x / stride,
            (cos * dy - sin * dx) / scale_y / stride,
            interpolated[:, LOSS_WEIGHT, None] * in_bounds,
            nearest[:, SIZE_WEIGHT, None] * in_bounds,
            nearest[:, TYPES],
        ]
        blocks = compute_positions(4 * stride).round().long().clamp(min=0).minimum(size - 1) // 4
        block_indices = blocks[:, 1] * ((size[:, 0] + 3) // 4) + blocks[:, 0]
        embeddings = self._embeddings[self._block_offsets[indices].view(-1, 1, 1) + block_indices]
        return Batch(
            self._augmenter.augment(rgb.clamp(0, 255), strength, 2 / stride),
            torch.cat(targets, 1),
            embeddings.permute(0, 3, 1, 2).float(),
        )
