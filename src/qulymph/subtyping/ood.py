"""Detection of slides outside the training distribution, on which predictions are unreliable."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qulymph.data.splits import Cohort
from qulymph.features.bag import Bag, EmbeddingSpec

_MAX_CENTROID_COUNT = 64
_MAX_PATCH_COUNT = 20_000
_TOLERANCE_IN_STD = 4


class _Statistic(IntEnum):
    """Indices into the bounds of a saved detector. Every statistic is a logarithm."""

    STAIN_INTENSITY = 0
    RED_HUE = 1
    BLUE_HUE = 2
    SHARPNESS = 3
    NUCLEAR_AREA = 4
    CENTROID_DISTANCE = 5


_MIN_TOLERANCES = np.array([0.25, 0.15, 0.15, 0.2, 0.35, 0.55])
"""Per `_Statistic`, the deviation from the training mean that is always accepted."""


class DistributionShift(Enum):
    """A way in which a slide differs from the training slides. The value is shown to the user."""

    TISSUE = "its tissue looks different"
    LOW_SHARPNESS = "it is blurred, or more magnified"
    HIGH_SHARPNESS = "it is finer grained, or less magnified"
    SMALL_NUCLEI = "its nuclei are smaller"
    LARGE_NUCLEI = "its nuclei are larger"
    PALE_STAIN = "its stain is paler"
    DARK_STAIN = "its stain is darker"
    HUE = "its stain has another hue"


_SCALE_SHIFTS = {
    DistributionShift.LOW_SHARPNESS,
    DistributionShift.HIGH_SHARPNESS,
    DistributionShift.SMALL_NUCLEI,
    DistributionShift.LARGE_NUCLEI,
}
"""The shifts that a wrong pixel size can cause."""


def describe_shifts(shifts: Collection[DistributionShift]) -> str:
    """Return the no-call message for a slide with at least one of `shifts`."""
    reasons = "; ".join(shift.value for shift in shifts)
    message = f"The slide is unlike the training slides: {reasons}."
    return message if _SCALE_SHIFTS.isdisjoint(shifts) else f"{message} Check the pixel size."


def _compute_slide_statistics(bag: Bag) -> NDArray[np.float64]:
    """Return every `_Statistic` but the last, from medians over the bag's patches.

    A statistic that the bag lacks is NaN, which is outside no bounds.
    """
    if bag.statistics is None:
        return np.full(_Statistic.CENTROID_DISTANCE, np.nan)
    red, green, blue = -np.log(np.median(bag.statistics.rgb_mean, axis=0) + 0.01)
    sharpness = np.median(bag.statistics.sharpness)
    log_area = np.log(bag.patches.median_area_um2)
    return np.array([(red + green + blue) / 3, red - green, blue - green, sharpness, log_area])


def _compute_centroid_distance(centroids: NDArray[np.float32], embeddings: NDArray[Any]) -> float:
    """Return the log of the median distance from the scaled `embeddings` to their centroids."""
    partial_squares = (centroids**2).sum(1) - 2 * embeddings @ centroids.T
    squared_distances = partial_squares.min(1) + (embeddings**2).sum(1)
    return float(np.log(np.median(squared_distances).clip(1e-6)) / 2)


def _compute_bounds(values: Any, min_tolerance: float) -> tuple[float, float]:
    """Return an interval around the mean of `values` that contains all of them."""
    mean = np.mean(values)
    tolerance = max(_TOLERANCE_IN_STD * np.std(values), min_tolerance)
    return min(mean - tolerance, *values), max(mean + tolerance, *values)


@dataclass(frozen=True)
class OodDetector:
    """The training range of a slide's stain, sharpness, nuclear area and patch embeddings."""

    lower_bounds: NDArray[np.float64]
    """(6,), indexed by `_Statistic`."""
    upper_bounds: NDArray[np.float64]
    embedding_std: NDArray[np.float32]
    """(D,) regularised standard deviation of the training embeddings."""
    centroids: NDArray[np.float32]
    """(K, D) k-means centroids of the training embeddings, divided by `embedding_std`."""

    @classmethod
    def fit(cls, cohort: Cohort, embedding_spec: EmbeddingSpec) -> Self:
        """Estimate the bounds and centroids from the bags of `cohort`."""
        from sklearn.cluster import KMeans

        max_patches_per_slide = max(_MAX_PATCH_COUNT // len(cohort.slide_indices), 1)
        embeddings = {}
        slide_statistics = []
        for slide_index in cohort.slide_indices:
            bag = cohort.load_bag(slide_index)
            stride = len(bag) // max_patches_per_slide + 1
            embeddings[slide_index] = bag.embeddings[embedding_spec][::stride].astype(np.float32)
            slide_statistics.append(_compute_slide_statistics(bag))
        embedding_std = np.concatenate(list(embeddings.values())).std(0)
        embedding_std += 0.25 * embedding_std.mean() + 1e-6

        def fit_centroids(subset: Cohort) -> Any:
            rows = np.concatenate([embeddings[index] for index in subset.slide_indices])
            rows = np.unique(rows / embedding_std, axis=0)
            centroid_count = min(_MAX_CENTROID_COUNT, len(rows) // 4 + 1)
            return KMeans(centroid_count, max_iter=10, random_state=0).fit(rows).cluster_centers_

        # Training slides are closer to their centroids than new ones, so held-out slides are used.
        distances: dict[int, float] = {}
        for train, validation in cohort.create_inner_folds(3, 0):
            centroids = fit_centroids(train)
            for index in validation.slide_indices:
                scaled = embeddings[index] / embedding_std
                distances[index] = _compute_centroid_distance(centroids, scaled)

        columns = [*np.transpose(slide_statistics), list(distances.values())]
        bounds = list(map(_compute_bounds, columns, _MIN_TOLERANCES, strict=True))
        lower_bounds, upper_bounds = np.array(bounds).T.copy()
        return cls(lower_bounds, upper_bounds, embedding_std, fit_centroids(cohort))

    def detect_shifts(self, bag: Bag, embedding_spec: EmbeddingSpec) -> list[DistributionShift]:
        """Return the ways in which `bag` lies outside the training range."""
        stride = len(bag) // _MAX_PATCH_COUNT + 1
        scaled = bag.embeddings[embedding_spec][::stride] / self.embedding_std
        distance = _compute_centroid_distance(self.centroids, scaled)
        statistics = np.r_[_compute_slide_statistics(bag), distance]
        is_below = statistics < self.lower_bounds
        is_above = statistics > self.upper_bounds
        is_outside = is_below | is_above
        detections = {
            DistributionShift.TISSUE: is_above[_Statistic.CENTROID_DISTANCE],
            DistributionShift.LOW_SHARPNESS: is_below[_Statistic.SHARPNESS],
            DistributionShift.HIGH_SHARPNESS: is_above[_Statistic.SHARPNESS],
            DistributionShift.SMALL_NUCLEI: is_below[_Statistic.NUCLEAR_AREA],
            DistributionShift.LARGE_NUCLEI: is_above[_Statistic.NUCLEAR_AREA],
            DistributionShift.PALE_STAIN: is_below[_Statistic.STAIN_INTENSITY],
            DistributionShift.DARK_STAIN: is_above[_Statistic.STAIN_INTENSITY],
            DistributionShift.HUE: is_outside[[_Statistic.RED_HUE, _Statistic.BLUE_HUE]].any(),
        }
        return [shift for shift, is_detected in detections.items() if is_detected]
