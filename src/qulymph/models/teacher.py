"""The teacher: a large pretrained network at 0.25 µm/px, whose soft targets train the student."""

from pathlib import Path

import timm
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.models.student import (
    NetworkOutput,
    ResidualBlock,
    build_convolution,
    build_level,
    build_map_scale,
)

BACKBONE = "timm/convnext_tiny.in12k_ft_in1k"


class TeacherNetwork(nn.Module):
    """A U-Net on ConvNeXt-T's first three stages. Its attribute names are keys in weights files."""

    def __init__(self, backbone_weights: Path | None = None) -> None:
        """Initialise the backbone from the file `backbone_weights`, or randomly if it is None."""
        super().__init__()
        self.backbone = timm.create_model(
            BACKBONE.removeprefix("timm/"),
            pretrained=backbone_weights is not None,
            pretrained_cfg_overlay={"file": str(backbone_weights)} if backbone_weights else None,
            features_only=True,
            out_indices=(0, 1, 2),
            drop_path_rate=0.2,
        )
        self.stem = nn.Sequential(build_convolution(3, 48, 4, 2), nn.ReLU(), ResidualBlock(48, 2))
        channels = (48, 96, 160, 384)
        self.project = nn.ModuleList(
            build_convolution(inputs, outputs, 1)
            for inputs, outputs in zip(channels[1:], channels, strict=False)
        )
        self.lateral = nn.ModuleList(
            build_convolution(inputs, outputs, 1)
            for inputs, outputs in zip((48, 96, 192), channels, strict=False)
        )
        self.decoder = nn.ModuleList(build_level(width, (2, 2)) for width in channels[:3])
        self.map_head = nn.Conv2d(channels[0], 16, 3, padding=1)
        self.type_head = nn.Conv2d(channels[1], len(COARSE_TYPES), 1)
        self.map_scale = nn.Buffer(build_map_scale(8.0), persistent=False)

    def forward(self, rgb: Tensor) -> NetworkOutput:
        """Predict from `rgb` (N, 3, H, W) in 0 to 255. The embeddings are decoder features."""
        pixels = rgb / 64 - 2.2
        skips = [self.stem(pixels), *self.backbone(pixels)]
        activation = skips.pop()
        for level in (2, 1, 0):
            features = activation
            upsampled = F.interpolate(self.project[level](activation), scale_factor=2)
            activation = self.decoder[level](F.relu(self.lateral[level](skips[level]) + upsampled))
        maps = F.pixel_shuffle(self.map_head(activation) * self.map_scale, 2)
        return NetworkOutput(maps, self.type_head(features), features)
