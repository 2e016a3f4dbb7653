"""Soft targets from the teacher network, with test-time augmentation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_REFERENCE_DENSITY = 0.45


def _predict_view(teacher: nn.Module, rgb: Tensor, view: int) -> tuple[Tensor, Tensor]:
    """Predict under one of the eight flips and transposes, and invert it on the outputs.

    Returns the four maps followed by the type probabilities (N, 8, H, W), and the features.
    """
    flip_axes = [axis for bit, axis in ((1, 3), (2, 2)) if view & bit]
    is_transposed = bool(view & 4)
    pixels = rgb.flip(flip_axes)
    if is_transposed:
        pixels = pixels.mT
    with torch.autocast(rgb.device.type, torch.bfloat16, enabled=rgb.is_cuda):
        maps, type_logits, features = teacher(pixels.contiguous(memory_format=torch.channels_last))
    types = F.interpolate(type_logits.float().softmax(1), scale_factor=4, mode="bilinear")
    maps = torch.cat([maps.float(), types], 1)
    if is_transposed:
        maps = maps.mT[:, [0, 1, 3, 2, 4, 5, 6, 7]]  # Also swaps the x and y offsets.
        features = features.mT
    maps = maps.flip(flip_axes)
    for axis in flip_axes:  # A flip of the columns (3) negates the x offset (2), and conversely.
        maps[:, 5 - axis] *= -1
    maps[:, 0] = maps[:, 0].sigmoid()
    return maps, features.flip(flip_axes).float()


@torch.no_grad()
def predict_soft_targets(teacher: nn.Module, rgb: Tensor, view_count: int) -> tuple[Tensor, Tensor]:
    """Return targets (H, W, 10) and features (H/4, W/4, C) for RGB bytes (H, W, 3).

    Both are means over `view_count` orientations, half of which have dark stains normalised.
    """
    height, width = rgb.shape[:2]
    pixels = rgb.permute(2, 0, 1)[None].float()
    pixels = F.pad(pixels, (0, -width % 32, 0, -height % 32), "reflect")
    density = -torch.log((pixels + 1) / 256)
    gain = (_REFERENCE_DENSITY / density.mean()).clamp(max=1)
    normalised = 256 * torch.exp(-density * gain) - 1
    all_maps, all_features = zip(
        *(
            _predict_view(teacher, normalised if view.bit_count() % 2 else pixels, view)
            for view in range(view_count)
        ),
        strict=True,
    )
    views = torch.cat(all_maps)
    maps = views.mean(0, keepdim=True)
    # A view that predicts no nucleus at a pixel has no valid offset there.
    view_weights = views[:, :1] + 0.01
    maps[:, 2:4] = (views[:, 2:4] * view_weights).sum(0) / view_weights.sum(0)
    foreground = maps[:, :1]
    # Features are smoothed within nuclei, to describe a nucleus and not its boundary.
    interior = F.avg_pool2d(foreground * maps[:, 1:2].clamp(min=0), 4) + 1e-3
    features = torch.cat(all_features).mean(0, keepdim=True) * interior
    features = F.avg_pool2d(features, 3, 1, 1) / F.avg_pool2d(interior, 3, 1, 1)
    loss_weight = torch.ones_like(foreground)
    size_weight = foreground * (foreground > 0.3)
    targets = torch.cat([maps[:, :4], loss_weight, size_weight, maps[:, 4:]], 1)
    return (
        targets[0, :, :height, :width].permute(1, 2, 0),
        features[0, :, : (height + 3) // 4, : (width + 3) // 4].permute(1, 2, 0),
    )
