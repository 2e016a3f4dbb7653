"""The classifiers of grid squares: the default one, and those trained on corrections."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qulymph.compartments.features import Features
from qulymph.compartments.network import FloatArray, Network

LOCAL_SCALE_INDEX = 1
"""The neighbourhood that describes a square itself, rather than its surroundings."""


def build_context_inputs(standardised: Features) -> FloatArray:
    """Return the inputs of a `DefaultHead`: the local means, and the differences between scales."""
    differences = np.diff(standardised, axis=1).reshape(len(standardised), -1)
    return np.hstack([standardised[:, LOCAL_SCALE_INDEX], 2 * differences])


def compute_distances(inputs: FloatArray, prototypes: FloatArray) -> FloatArray:
    """Return the (N,) root mean square difference of (N, K) `inputs` to the nearest prototype."""
    squared = (prototypes**2).sum(1) - 2 * inputs @ prototypes.T
    return np.asarray(np.sqrt((squared.min(1) + (inputs**2).sum(1)).clip(0) / inputs.shape[1]))


@dataclass(frozen=True, eq=False)
class Head:
    """A classifier for grids with at least K channels."""

    mean: FloatArray
    """(K,)."""
    std: FloatArray
    """(K,)."""
    network: Network

    def standardise(self, features: Features) -> Features:
        """Return the first K channels of `features` as z-scores."""
        return np.asarray((features[..., : len(self.mean)] - self.mean) / self.std)


@dataclass(frozen=True, eq=False)
class DefaultHead(Head):
    """Classifies squares into DEFAULT_CLASSES, and then verifies each candidate follicle."""

    verifier: FloatArray
    """The weights and then the bias of a logistic regression on a candidate's description."""

    def predict(self, features: Features) -> FloatArray:
        """Return (N, len(DEFAULT_CLASSES)) probabilities."""
        return self.network.predict(build_context_inputs(self.standardise(features)))

    def score_follicle(self, description: NDArray[np.float64]) -> float:
        """Return the log odds that a candidate is a follicle."""
        return float(description @ self.verifier[:-1] + self.verifier[-1])


@dataclass(frozen=True, eq=False)
class CustomHead(Head):
    """Moves probability to T taught classes. It ignores the surroundings, which would overfit."""

    prototypes: FloatArray
    """(P, K) standardised mean features of the corrected areas."""
    max_distances: FloatArray
    """(T,): a class takes no square that is further than this from every prototype."""
    is_source: FloatArray
    """(T, C): 1 for the earlier classes that the user corrected to each class; otherwise 0."""
    min_follicle_scores: FloatArray
    """(T,): the threshold on `DefaultHead.score_follicle` that the user's own follicles pass."""

    def predict(self, features: Features) -> FloatArray:
        """Return the (N, T) fraction of its sources' probability that each class takes."""
        inputs = self.standardise(features[:, LOCAL_SCALE_INDEX])
        is_similar = compute_distances(inputs, self.prototypes)[:, None] <= self.max_distances
        probabilities = self.network.predict(inputs)
        # A weak resemblance must not lower the confidence in the earlier class.
        fractions = probabilities**3 / (probabilities**3).sum(1, keepdims=True)
        return np.asarray(fractions[:, :-1] * is_similar)


def select_head[T: Head](heads: Sequence[T], channel_count: int) -> T:
    """Return the first of `heads` that needs at most `channel_count` channels."""
    return next(head for head in heads if len(head.mean) <= channel_count)
