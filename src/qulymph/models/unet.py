"""The nucleus network up to version 0.5, which the models and projects of that time hold."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.models.student import build_convolution

CHANNELS = (32, 64, 128, 128)
OFFSET_UNIT_PX = 8.0

_ATTRIBUTE_NAMES = {
    "lift_context": "project_context",
    "lift_coarse": "project_coarse",
    "lift_middle": "project_middle",
    "first": "conv1",
    "second": "conv2",
    "before": "input_range",
    "between": "hidden_range",
    "after": "output_range",
    "span": "bounds",
}
"""The attribute name of each key component that weights files spell differently."""

_OPTIONAL_PREFIXES = ("down_context.", "project_context.", "up_coarse.")
"""The layers that models of format 1 lack."""


def _convert_stored_key(key: str) -> str:
    """Return the state-dict key of the tensor that weights files store under `key`."""
    return ".".join(_ATTRIBUTE_NAMES.get(component, component) for component in key.split("."))


def _zero_initialise_output(block: nn.Sequential) -> nn.Sequential:
    """Set the BatchNorm scale of `block` to zero, so that weights which lack it are unaffected."""
    nn.init.zeros_(block.get_parameter("1.weight"))
    return block


class ActivationRange(nn.Module):
    """Clamps activations to the range measured after training, which allows int8 inference."""

    def __init__(self) -> None:
        super().__init__()
        self.bounds = nn.Buffer(torch.zeros(2))
        self.active_bounds: list[float] | None = None

    def forward(self, activation: Tensor) -> Tensor:
        """Clamp `activation` if `active_bounds` is set."""
        if not self.active_bounds:
            return activation
        lower_bound, upper_bound = self.active_bounds
        return F.hardtanh(activation, lower_bound, upper_bound)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = build_convolution(channels, channels)
        self.conv2 = _zero_initialise_output(build_convolution(channels, channels))
        self.input_range = ActivationRange()
        self.hidden_range = ActivationRange()
        self.output_range = ActivationRange()

    def forward(self, activation: Tensor) -> Tensor:
        activation = self.input_range(activation)
        hidden = self.hidden_range(F.relu(self.conv1(activation)))
        output: Tensor = self.output_range(F.relu(activation + self.conv2(hidden)))
        return output


def _build_encoder_level(
    input_channels: int, output_channels: int, kernel_size: int
) -> nn.Sequential:
    return nn.Sequential(
        build_convolution(input_channels, output_channels, kernel_size, stride=2),
        nn.ReLU(),
        _ResidualBlock(output_channels),
    )


def _upsample_twofold(activation: Tensor) -> Tensor:
    return F.interpolate(activation, scale_factor=2)


class NucleusUnet(nn.Module):
    """Predicts nucleus maps and features from pixels that `UnetSettings` preprocessed.

    No statistic is computed per tile, so a pixel's output does not depend on the tile grid.
    """

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse, context = CHANNELS
        self.down_fine = _build_encoder_level(3, fine, kernel_size=4)
        self.down_middle = _build_encoder_level(fine, middle, kernel_size=3)
        self.down_coarse = _build_encoder_level(middle, coarse, kernel_size=3)
        self.down_context = _build_encoder_level(coarse, context, kernel_size=3)
        self.project_context = _zero_initialise_output(build_convolution(context, coarse, 1))
        self.up_coarse = _ResidualBlock(coarse)
        self.project_coarse = build_convolution(coarse, middle, 1)
        self.up_middle = _ResidualBlock(middle)
        self.project_middle = build_convolution(middle, fine, 1)
        self.up_fine = _ResidualBlock(fine)
        self.head = nn.Conv2d(fine, 16, 3, padding=1)
        map_scale = torch.tensor([1.0, 1.0, OFFSET_UNIT_PX, OFFSET_UNIT_PX]).repeat_interleave(4)
        self.map_scale = nn.Buffer(map_scale.view(1, 16, 1, 1), persistent=False)

    def load_stored_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Load the `tensors` of a weights file. Raises RuntimeError if they do not match."""
        missing_keys, unexpected_keys = self.load_state_dict(
            {_convert_stored_key(key): tensor for key, tensor in tensors.items()}, strict=False
        )
        required_keys = [
            key
            for key in missing_keys
            if not key.startswith(_OPTIONAL_PREFIXES) and not key.endswith(".bounds")
        ]
        if invalid_keys := unexpected_keys + required_keys:
            raise RuntimeError(f"the tensor {invalid_keys[0]} is unexpected or missing")

    def enable_clamping(self) -> None:
        """Activate the measured ranges for inference. Layers without one stay in floating point."""
        for module in self.modules():
            if isinstance(module, ActivationRange) and module.bounds.any():
                module.active_bounds = module.bounds.tolist()

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return maps and features for RGB bytes (N, H, W, 3), with H and W multiples of 16.

        The maps (N, 4, H, W) are the foreground logit, the depth inside a nucleus (0 on its
        boundary, 1 at its centre), and the x and y offsets to its centre in pixels. The features
        (N, 64, H/4, W/4) are decoder activations, which the cell classifier uses.
        """
        fine = self.down_fine(rgb.permute(0, 3, 1, 2).float() / 64 - 2.5)
        middle = self.down_middle(fine)
        coarse = self.down_coarse(middle)
        context = self.down_context(coarse)
        coarse = self.up_coarse(coarse + _upsample_twofold(self.project_context(context)))
        features = self.up_middle(middle + _upsample_twofold(self.project_coarse(coarse)))
        fine = self.up_fine(fine + _upsample_twofold(self.project_middle(features)))
        return F.pixel_shuffle(self.head(fine) * self.map_scale, 2), features
