"""Stain, illumination, focus, noise and JPEG augmentation of a batch, on its device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from qulymph.slides.stains import HED_TO_DENSITY

_RGB_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]]
# The JPEG standard's luminance quantisation table, row by row.
_LUMINANCE_STEPS = (
    "16 11 10 16 24 40 51 61 12 12 14 19 26 58 60 55 14 13 16 24 40 57 69 56 14 17 22 29 51 87 "
    "80 62 18 22 37 56 68 109 103 77 24 35 55 64 81 104 113 92 49 64 78 87 103 121 120 101 72 92 "
    "95 98 112 100 103 99"
)


def sample_uniform(batch: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """Return one value per image of `batch` and channel, shaped (N, channels, 1, 1)."""
    return torch.rand(len(batch), channels, 1, 1, device=batch.device) * (high - low) + low


def _sample_normal(batch: Tensor, channels: int = 1) -> Tensor:
    return torch.randn(len(batch), channels, 1, 1, device=batch.device)


def sample_mask(batch: Tensor, probability: Tensor | float) -> Tensor:
    """Return 1 with `probability` and else 0, per image of `batch`."""
    return (sample_uniform(batch, 0, 1) < probability).float()


def _apply_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Apply a Gaussian blur to `images` (N, C, H, W), with one `sigma` per image."""
    count, channels, height, width = images.shape
    taps = torch.arange(-5, 6, device=images.device)
    kernel = torch.softmax(-(taps**2) / (2 * sigma.view(-1, 1) ** 2), 1)
    kernel = kernel.repeat_interleave(channels, 0)
    planes = F.pad(images, (5, 5, 5, 5), "reflect").reshape(1, -1, height + 10, width + 10)
    planes = F.conv2d(planes, kernel[:, None, None], groups=count * channels)
    return F.conv2d(planes, kernel[:, None, :, None], groups=count * channels).view(images.shape)


class Augmenter:
    """Applies the augmentations. Holds its constants on `device` to avoid host transfers."""

    def __init__(self, device: str) -> None:
        def to_tensor(values: ArrayLike) -> Tensor:
            return torch.tensor(np.array(values, np.float32), device=device)

        self._stains = to_tensor(HED_TO_DENSITY)
        self._unmixing = to_tensor(np.linalg.inv(HED_TO_DENSITY))
        self._to_ycbcr = to_tensor(_RGB_TO_YCBCR)
        self._from_ycbcr = to_tensor(np.linalg.inv(_RGB_TO_YCBCR))
        dct = np.cos(np.pi * np.arange(8)[:, None] * (np.arange(8) + 0.5) / 8) / 2
        dct[0] /= 2**0.5
        self._dct = to_tensor(np.kron(dct, dct))
        self._luminance_steps = to_tensor(_LUMINANCE_STEPS.split()).view(1, 64, 1, 1)

    def augment(self, rgb: Tensor, strength: Tensor, blur_scale: float) -> Tensor:
        """Simulate another laboratory and scanner on `rgb` (N, 3, H, W), in 0 to 255.

        `strength` (N, 1, 1, 1) is in 0 to 1, and `blur_scale` multiplies the blur's sigma.
        """
        light, strength = self._change_stains(rgb, strength)
        light = light + strength * sample_uniform(rgb, 0, 0.16) * (1 - light)  # Stray light.
        # A microscope camera: desaturated, hazy, dim and tinted.
        camera = light.mean(1, keepdim=True).lerp(light, sample_uniform(rgb, 0.3, 1))
        camera = camera + sample_uniform(rgb, 0, 0.25) * (1 - camera)
        camera = camera * sample_uniform(rgb, 0.55, 1) * sample_uniform(rgb, 0.88, 1.08, 3)
        light = light.lerp(camera, sample_mask(rgb, 0.3 * strength))
        defocus = sample_mask(rgb, 0.3 * strength)
        sharpening = (1 - defocus) * sample_mask(rgb, 0.5) * sample_uniform(rgb, 0.2, 1.2)
        sigma = blur_scale * (0.4 + sample_uniform(rgb, 0.1, 0.9) * strength.sqrt())
        light = light.lerp(_apply_blur(light, sigma), defocus - sharpening)
        noise = torch.randn_like(light) * sample_uniform(rgb, 0, 4) * strength
        rgb = (light * 256 - 0.5 + noise).clamp(0, 255)
        return rgb.lerp(self._simulate_jpeg(rgb), sample_mask(rgb, 0.45 * strength)).round()

    def _change_stains(self, rgb: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transmitted light, and `strength` reduced for images that were faded."""
        density = -torch.log((rgb + 1) / 256)
        # Scanners set a white point, which the photographed data sets lack.
        white_point = sample_mask(rgb, 0.6 * strength) * sample_uniform(rgb, 0.4, 0.9)
        density = density - white_point * density.amin((2, 3), keepdim=True)
        scale = strength.view(-1, 1, 1)
        stains = self._stains + scale * 0.09 * _sample_normal(rgb, 9).view(-1, 3, 3)
        stains = stains * torch.exp(scale * 0.36 * _sample_normal(rgb, 3).view(-1, 3, 1))
        # Reddish haematoxylin moves towards eosin; faded haematoxylin keeps 17 to 60%.
        reddening = sample_mask(rgb, 0.12) * sample_uniform(rgb, 0.25, 0.65)
        is_faded = sample_mask(rgb, 0.13)
        gain = 1 - is_faded * (1 - 0.17 * torch.exp(sample_uniform(rgb, 0, 1.26)))
        eosin = self._stains[1].expand_as(stains[:, :1])
        haematoxylin = stains[:, :1].lerp(eosin, reddening[:, 0]) * gain[:, 0]
        stains = torch.cat([haematoxylin, stains[:, 1:]], 1)
        density = torch.einsum("nchw,ncd->ndhw", density, self._unmixing @ stains)
        strength = strength.lerp(torch.full_like(strength, 0.3), is_faded)
        thickness = torch.exp(strength * (0.1 + 0.38 * _sample_normal(rgb)))
        return torch.exp(-density * thickness).clamp(max=1.05), strength

    def _simulate_jpeg(self, rgb: Tensor) -> Tensor:
        """Quantise the luminance and subsample the chroma, as at JPEG quality 50 to 95."""
        ycbcr = torch.einsum("nchw,dc->ndhw", rgb, self._to_ycbcr)
        blocks = F.pixel_unshuffle(ycbcr[:, :1], 8)
        steps = self._luminance_steps * sample_uniform(rgb, 0.1, 1.0)
        spectrum = (torch.einsum("nchw,dc->ndhw", blocks, self._dct) / steps).round() * steps
        luminance = F.pixel_shuffle(torch.einsum("ndhw,dc->nchw", spectrum, self._dct), 8)
        chroma = F.interpolate(F.avg_pool2d(ycbcr[:, 1:], 2), scale_factor=2, mode="bilinear")
        ycbcr = torch.cat([luminance, chroma], 1)
        return torch.einsum("nchw,dc->ndhw", ycbcr, self._from_ycbcr).clamp(0, 255)
