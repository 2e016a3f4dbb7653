"""A linear model of a slide's interpretable features."""

import torch
from torch import Tensor, nn

MAX_Z_SCORE = 3.0
"""Standardised features are clipped here, so that one extreme feature cannot decide the class."""


class MorphometryExpert(nn.Module):
    """Standardisation of F features, followed by a linear map without bias."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(feature_count))
        """NaN for a feature that is undefined in all training slides."""
        self.std = nn.Buffer(torch.ones(feature_count))
        self.coefficients = nn.Buffer(torch.zeros(feature_count, class_count))

    def standardise(self, patch_features: Tensor) -> Tensor:
        """Map the (..., P, F) features of a slide's patches to z-scores; 0 where undefined.

        Each column is scaled so that its mean, the slide's z-score, is within MAX_Z_SCORE.
        """
        z_scores = ((patch_features - self.mean) / self.std).nan_to_num(0)
        return z_scores / (z_scores.mean(-2, keepdim=True).abs() / MAX_Z_SCORE).clamp(min=1)
