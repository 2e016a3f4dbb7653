"""The interpretable features behind a prediction."""

from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray


class FeatureEvidence(NamedTuple):
    """The F features of a slide and their terms in its scores. An undefined value is NaN."""

    values: NDArray[np.float64]
    """(F,), in the order of `list_feature_names`."""
    training_means: NDArray[np.float64]
    """(F,) over the training slides, with equal weights for the classes."""
    contributions: NDArray[np.float64]
    """(F, classes). Their sum over the features is the slide's scores."""


class FeatureRecord(TypedDict):
    """One feature of `FeatureEvidence` in summary.json. An undefined value is None."""

    name: str
    value: float | None
    training_mean: float | None
    contributions: dict[str, float]
    sentence: str
