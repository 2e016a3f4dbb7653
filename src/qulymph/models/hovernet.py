"""HoVer-Net (Graham et al., 2019) in its original mode, evaluated from a checkpoint's tensors."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

_ENCODER_UNIT_COUNTS = (3, 4, 6, 3)


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the float32 tensors of the authors' checkpoint or of TIAToolbox's.

    Only tensors are unpickled, so the file cannot execute code.
    """
    checkpoint: Any
    if path.suffix == ".safetensors":
        checkpoint = load_file(path)
    else:
        checkpoint = torch.load(path, "cpu", weights_only=True)
    state_dict = checkpoint.get("desc", checkpoint)
    return {name.removeprefix("module."): tensor.float() for name, tensor in state_dict.items()}


def _crop_centre(x: Tensor, size_px: int) -> Tensor:
    margin = (x.shape[2] - size_px) // 2
    return x[:, :, margin : margin + size_px, margin : margin + size_px]


def _upsample_and_add(x: Tensor, skip: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2) + _crop_centre(skip, 2 * x.shape[2])


def _to_buffer_name(tensor_name: str) -> str:
    """Replace the dots of `tensor_name`, which torch does not allow in a buffer's name."""
    return tensor_name.replace(".", " ")


class HoverNetwork(nn.Module):
    """HoVer-Net without its classification branch, which has no lymphoid subtypes."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in weights.items():
            self.register_buffer(_to_buffer_name(name), tensor)

    def forward(self, rgb: Tensor) -> tuple[Tensor]:
        """Return maps (N, 3, 80, 80) for the centres of RGB bytes (N, 270, 270, 3) at 0.25 µm/px.

        The maps are the foreground logit, and the horizontal and vertical position in the nucleus.
        """
        x = self._apply_conv(rgb.permute(0, 3, 1, 2).float() / 255, "conv0./")
        x = self._apply_norm_relu(x, "conv0.bn")
        skips = []
        for level in range(len(_ENCODER_UNIT_COUNTS)):
            x = self._encode_level(x, level)
            skips.append(x)
        x = self._apply_conv(x, "conv_bot")
        class_logits = self._decode_branch(x, skips, "decoder.np")
        distance_maps = self._decode_branch(x, skips, "decoder.hv")
        foreground_logits = class_logits[:, 1:] - class_logits[:, :1]
        return (torch.cat([foreground_logits, distance_maps], 1),)

    def _get_tensor(self, name: str) -> Tensor:
        return self.get_buffer(_to_buffer_name(name))

    def _apply_conv(self, x: Tensor, layer: str, stride: int = 1, groups: int = 1) -> Tensor:
        return F.conv2d(x, self._get_tensor(f"{layer}.weight"), stride=stride, groups=groups)

    def _apply_norm_relu(self, x: Tensor, layer: str) -> Tensor:
        normalised = F.batch_norm(
            x,
            self._get_tensor(f"{layer}.running_mean"),
            self._get_tensor(f"{layer}.running_var"),
            self._get_tensor(f"{layer}.weight"),
            self._get_tensor(f"{layer}.bias"),
        )
        return F.relu(normalised)

    def _encode_level(self, x: Tensor, level: int) -> Tensor:
        stride = 2 if level else 1
        residual = self._apply_conv(x, f"d{level}.shortcut", stride)
        for index in range(_ENCODER_UNIT_COUNTS[level]):
            unit = f"d{level}.units.{index}"
            if index:
                x = self._apply_norm_relu(residual, f"{unit}.preact/bn")
                stride = 1
            x = self._apply_conv(x, f"{unit}.conv1")
            x = self._apply_norm_relu(x, f"{unit}.conv1/bn")
            x = F.pad(x, (2 - stride, 1) * 2)  # TensorFlow's "SAME" padding.
            x = self._apply_conv(x, f"{unit}.conv2", stride)
            x = self._apply_norm_relu(x, f"{unit}.conv2/bn")
            residual = residual + self._apply_conv(x, f"{unit}.conv3")
        return self._apply_norm_relu(residual, f"d{level}.blk_bna.bn")

    def _apply_dense_block(self, x: Tensor, block: str, unit_count: int) -> Tensor:
        x = self._apply_conv(x, f"{block}.conva")
        for index in range(unit_count):
            unit = f"{block}.dense.units.{index}"
            hidden = self._apply_norm_relu(x, f"{unit}.preact_bna/bn")
            hidden = self._apply_conv(hidden, f"{unit}.conv1")
            hidden = self._apply_norm_relu(hidden, f"{unit}.conv1/bn")
            hidden = self._apply_conv(hidden, f"{unit}.conv2", groups=4)
            x = torch.cat([_crop_centre(x, hidden.shape[2]), hidden], 1)
        x = self._apply_norm_relu(x, f"{block}.dense.blk_bna.bn")
        return self._apply_conv(x, f"{block}.convf")

    def _decode_branch(self, x: Tensor, skips: list[Tensor], branch: str) -> Tensor:
        x = self._apply_dense_block(_upsample_and_add(x, skips[2]), f"{branch}.u3", unit_count=8)
        x = self._apply_dense_block(_upsample_and_add(x, skips[1]), f"{branch}.u2", unit_count=4)
        x = F.pad(_upsample_and_add(x, skips[0]), (2, 2, 2, 2))
        x = self._apply_conv(x, f"{branch}.u1.conva")
        x = self._apply_norm_relu(x, f"{branch}.u0.bn")
        x = self._apply_conv(x, f"{branch}.u0.conv")
        return x + self._get_tensor(f"{branch}.u0.conv.bias").view(-1, 1, 1)
