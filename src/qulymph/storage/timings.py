"""The speed of this computer, measured in earlier runs, from which durations are estimated.

A measurement is the ratio of a duration to the reference duration of the same work.
"""

from contextlib import suppress
from enum import IntEnum
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np

from qulymph.errors import QulymphError
from qulymph.filesystem import (
    compute_digest,
    get_cache_directory,
    read_cache_entry,
    write_cache_entry,
)

_MAX_MEASUREMENTS = 20
_MIN_REFERENCE_SECONDS = 5
"""Less work than this is dominated by loading the networks, and is not extrapolated."""

type _Measurements = list[tuple[float, float]]
"""The reference seconds and the ratio of each run."""


class EstimateBasis(IntEnum):
    """The source of a speed, from the least to the most reliable."""

    REFERENCE = 0
    OTHER_WORK = 1
    SAME_WORK = 2


class TimingStore:
    """The latest measurements of each kind of work, for this release on `device`."""

    def __init__(self, device: str) -> None:
        self._path = get_cache_directory() / "timings" / compute_digest(version("qulymph"), device)
        content = read_cache_entry(self._path) or b"{}"
        self._measurements = msgspec.json.decode(content, type=dict[str, _Measurements])

    def record_duration(self, kind: str, reference_seconds: float, seconds: float) -> None:
        """Store that work of `kind` with this reference duration took `seconds`."""
        measurement = reference_seconds, seconds / reference_seconds
        previous = self._measurements.get(kind, [])
        self._measurements[kind] = [*previous, measurement][-_MAX_MEASUREMENTS:]
        with suppress(QulymphError):  # The work itself has succeeded.
            write_cache_entry(self._path, msgspec.json.encode(self._measurements))

    def estimate_seconds(self, kind: str, reference_seconds: float) -> tuple[float, EstimateBasis]:
        """Return the expected duration of work of `kind`, and the source of that estimate."""
        pooled = [item for items in self._measurements.values() for item in items]
        for basis, measurements in (
            (EstimateBasis.SAME_WORK, self._measurements.get(kind, [])),
            (EstimateBasis.OTHER_WORK, pooled),
        ):
            weights, ratios = np.array(measurements).reshape(-1, 2).T
            if weights.sum() >= _MIN_REFERENCE_SECONDS:
                # The median ignores a run that was resumed, or during which the computer slept.
                ratio = np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf")
                return reference_seconds * float(ratio), basis
        return reference_seconds, EstimateBasis.REFERENCE


def is_marked_cached(*key: object) -> bool:
    """Return whether `mark_cached` was called with `key` since the cache was last cleared."""
    return _get_marker_path(key).exists()


def mark_cached(*key: object) -> None:
    """Record that the work `key` is cached. The cache's own keys need a digest of the slide."""
    with suppress(QulymphError):
        write_cache_entry(_get_marker_path(key), b"")


def _get_marker_path(key: tuple[object, ...]) -> Path:
    # Under `analyses`, so that the markers are cleared with the entries that they describe.
    return get_cache_directory() / "analyses" / "markers" / compute_digest(*key)
