"""Preprocessing and thresholds of the U-Net, stored in the metadata of each weights file."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

_DENSITY_LOOKUP_TABLE = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
_NORMALISATION_WINDOW_UM = 20

_STORED_NAMES = {
    "upscale_factor": "zoom",
    "reference_stain": "usual_stain",
    "logit_threshold": "nuclear_logit",
    "min_depth": "least_depth",
    "min_confidence": "min_confidence",
    "min_area_px": "least_area_px",
    "architecture": "architecture",
}
"""The JSON key of each `UnetSettings` field."""


@dataclass(frozen=True)
class UnetSettings:
    """The defaults apply to weights files without settings, such as those of model format 1."""

    upscale_factor: float = 1.0
    """The factor by which a tile is resized before inference."""
    reference_stain: tuple[float, float] | None = None
    """An optical density and its local contrast. Higher values are reduced towards these."""
    logit_threshold: float = 0.2
    """A pixel is foreground if its logit is higher."""
    min_depth: float = 0.52
    """An instance is discarded unless the depth map attains this value within it."""
    min_confidence: float = 0.0
    """The minimum of an instance's highest depth plus its mean foreground probability. Packed
    lymphocytes have a low depth but a high probability, so this keeps more than `min_depth`."""
    min_area_px: int = 16
    architecture: str = ""
    """A key of `models.student.ARCHITECTURES`; empty for `NucleusUnet`."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse the output of `to_json`. Raises KeyError for an unknown key."""
        field_names = {stored_name: name for name, stored_name in _STORED_NAMES.items()}
        return cls(**{field_names[key]: value for key, value in dict(json.loads(text)).items()})

    def to_json(self) -> str:
        """Return a JSON object with the stored key of each field."""
        return json.dumps({_STORED_NAMES[name]: value for name, value in asdict(self).items()})

    def normalise_stain(self, rgb: NDArray[np.uint8], mpp: float) -> NDArray[np.uint8]:
        """Return the (H, W, 3) `rgb` with dark stains reduced, since they obscure boundaries.

        The statistics are local, so the result does not depend on the tile grid.
        """
        if not self.reference_stain:
            return rgb
        reference_density, reference_contrast = self.reference_stain
        window_px = 2 * round(_NORMALISATION_WINDOW_UM / mpp / 2) + 1
        channel_mean = np.ones((1, 3)) / 3

        density = cv2.LUT(rgb, _DENSITY_LOOKUP_TABLE)
        local_density = _compute_local_mean(density, window_px)
        detail = cv2.subtract(density, local_density)
        contrast = _compute_local_mean(cv2.transform(np.abs(detail), channel_mean), window_px)
        grey_density = cv2.transform(local_density, channel_mean)

        detail *= _compute_gain(contrast, reference_contrast, 0.5)
        local_density *= _compute_gain(grey_density, reference_density, 0.7)
        normalised = np.add(detail, local_density, out=detail)
        return np.asarray((256 * np.exp(-normalised) - 0.5).clip(0, 255), np.uint8)


def _compute_local_mean(image: NDArray[Any], window_px: int) -> NDArray[Any]:
    window = (window_px, window_px)
    return cv2.blur(cv2.blur(image, window), window)


def _compute_gain(values: NDArray[Any], reference: float, exponent: float) -> NDArray[Any]:
    """Return (H, W, 3) factors: `(reference / values) ** exponent`, and at most 1."""
    gain = cv2.pow(reference / np.maximum(values, reference), exponent)
    return np.asarray(cv2.merge([gain] * 3))
