"""The student network: a small residual U-Net for RGB at 0.5 µm/px, with no preprocessing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.models.coarse_types import COARSE_TYPES

EMBEDDING_SIZE = 16
_EMBEDDING_OFFSET = 3.0
"""Added to the whitened embeddings, because the cell classifier needs non-negative features."""


class Architecture(NamedTuple):
    """By level, at strides 2, 4, 8 and 16: channels, and convolutions per residual block."""

    channels: tuple[int, int, int, int]
    encoder_depths: tuple[int, int, int, int] = (2, 2, 2, 2)
    decoder_depths: tuple[int, int, int] = (2, 2, 2)


ARCHITECTURES = {
    "xs": Architecture((16, 32, 64, 96), (1, 2, 2, 2)),
    "s": Architecture((16, 48, 80, 96)),
    "m": Architecture((32, 48, 64, 96), (1, 2, 2, 2), (1, 2, 2)),
    "l": Architecture((32, 64, 96, 128)),
    "xl": Architecture((32, 64, 128, 128)),
}


class NetworkOutput(NamedTuple):
    """The outputs of a student or teacher network."""

    maps: Tensor
    """(N, 4, H, W): the foreground logit, the depth inside a nucleus (0 on its boundary, 1 at its
    centre), and the x and y offsets to its centre in pixels."""
    type_logits: Tensor
    """(N, 4, H/4, W/4), in the order of COARSE_TYPES."""
    embeddings: Tensor
    """(N, channels, H/4, W/4)."""


def build_convolution(
    input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a convolution followed by batch normalisation."""
    padding = (kernel_size - 1) // 2
    convolution = nn.Conv2d(
        input_channels, output_channels, kernel_size, stride, padding, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels))


def _clamp_activation(activation: Tensor) -> Tensor:
    """Clamp to a fixed range, so that the conversion to int8 needs no calibration."""
    return F.hardtanh(activation, 0.0, 6.0)


class ResidualBlock(nn.Module):
    """`depth` convolutions of `channels` channels with a skip connection."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(build_convolution(channels, channels) for _ in range(depth))
        nn.init.constant_(self.convs[-1].get_parameter("1.weight"), 0.1)

    def forward(self, activation: Tensor) -> Tensor:
        """Return a tensor with the shape of `activation`, (N, channels, H, W)."""
        *inner_convolutions, last_convolution = self.convs
        hidden = activation
        for convolution in inner_convolutions:
            hidden = _clamp_activation(convolution(hidden))
        return _clamp_activation(activation + last_convolution(hidden))


def build_level(channels: int, depths: Sequence[int]) -> nn.Sequential:
    """Return one residual block for each of `depths`."""
    return nn.Sequential(*(ResidualBlock(channels, depth) for depth in depths))


def build_map_scale(offset_unit_px: float) -> Tensor:
    """Return the factor of each of the 16 channels that are shuffled into the four maps."""
    units = torch.tensor([2.0, 0.5, offset_unit_px, offset_unit_px])
    return units.repeat_interleave(4).view(1, 16, 1, 1)


class StudentNetwork(nn.Module):
    """A U-Net of one of the ARCHITECTURES. Its attribute names are keys in weights files.

    No statistic is computed per tile, so a pixel's output does not depend on the tile grid.
    """

    def __init__(self, architecture: str) -> None:
        super().__init__()
        channels, encoder_depths, decoder_depths = ARCHITECTURES[architecture]
        self.downsample = nn.ModuleList(
            build_convolution(inputs, outputs, 4 if inputs == 3 else 3, 2)
            for inputs, outputs in zip((3, *channels), channels, strict=False)
        )
        self.encoder = nn.ModuleList(
            build_level(width, [depth])
            for width, depth in zip(channels, encoder_depths, strict=True)
        )
        self.project = nn.ModuleList(
            build_convolution(inputs, outputs, 1)
            for inputs, outputs in zip(channels[1:], channels, strict=False)
        )
        self.decoder = nn.ModuleList(
            build_level(width, [depth])
            for width, depth in zip(channels, decoder_depths, strict=False)
        )
        self.map_head = nn.Conv2d(channels[0], 16, 3, padding=1)
        self.type_head = nn.Conv2d(channels[1], len(COARSE_TYPES), 1)
        self.embedding_head = nn.Conv2d(channels[1], EMBEDDING_SIZE, 1)
        self.map_scale = nn.Buffer(build_map_scale(4.0), persistent=False)

    def forward(self, rgb: Tensor) -> NetworkOutput:
        """Predict from `rgb` (N, 3, H, W) in 0 to 255, with H and W multiples of 16."""
        activation = rgb / 64 - 2.5
        skips = []
        for downsample, blocks in zip(self.downsample, self.encoder, strict=True):
            activation = blocks(_clamp_activation(downsample(activation)))
            skips.append(activation)
        for level in (2, 1, 0):
            features = activation
            upsampled = F.interpolate(self.project[level](activation), scale_factor=2)
            activation = self.decoder[level](_clamp_activation(skips[level] + upsampled))
        maps = F.pixel_shuffle(self.map_head(activation) * self.map_scale, 2)
        return NetworkOutput(maps, self.type_head(features), self.embedding_head(features))


class InferenceNetwork(nn.Module):
    """Gives `student` the input and output format of `NucleusUnet`."""

    def __init__(self, student: StudentNetwork) -> None:
        super().__init__()
        self.student = student

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return maps (N, 4, H, W) and features (N, 20, H/4, W/4) for RGB bytes (N, H, W, 3).

        The features are the embeddings followed by the probabilities of COARSE_TYPES.
        """
        maps, type_logits, embeddings = self.student(rgb.permute(0, 3, 1, 2).float())
        features = F.relu(embeddings + _EMBEDDING_OFFSET), type_logits.softmax(1)
        return maps, torch.cat(features, 1)
