"""The interface of a nucleus segmenter."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.table import CellTable
from qulymph.slides.padded_tile import PaddedTile


class Segmenter(Protocol):
    """Detects and measures nuclei. An implementation is immutable, picklable and thread-safe."""

    @classmethod
    def from_weights(cls, weights: Path | None, device: str) -> Self:
        """Create a segmenter from a user's file, or from the default weights if `weights` is None.

        Raises QulymphError if the file is invalid, or is required and None.
        """

    @classmethod
    def load(cls, files: Sequence[Path], device: str) -> Self:
        """Create a segmenter from saved `files`, in the order of `SegmenterSpec.weight_files`."""

    @property
    def name(self) -> str:
        """The key of this class in `SEGMENTERS`."""

    @property
    def device(self) -> str:
        """The device on which inference runs."""

    @property
    def identity(self) -> str:
        """Identifies the weights in stored results. It does not depend on the qulymph version."""

    @property
    def cache_key(self) -> str:
        """A digest that changes whenever the output of `segment_tile` can change."""

    def segment_tile(self, padded_tile: PaddedTile) -> CellTable:
        """Return the nuclei whose centres lie in `padded_tile.tile`, in slide microns."""

    def compute_feature_map(self, padded_tile: PaddedTile) -> NDArray[np.float32]:
        """Return the (F, H/k, W/k) features that are pooled over each nucleus of the tile."""

    def get_coarse_probabilities(self, cells: CellTable) -> NDArray[np.float16] | None:
        """Return (N, len(COARSE_TYPES)) for this segmenter's `cells`; None if it has no types."""

    def save(self) -> dict[str, bytes]:
        """Return the content of each of `SegmenterSpec.weight_files`, by file name."""
