"""Cell counts and nuclear areas on a grid that is finer than the patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.slides.tiling import PATCH_UM

BINS_PER_PATCH = 6
"""Along each axis. A bin therefore lies in one patch, and in one tile."""
BIN_UM = PATCH_UM / BINS_PER_PATCH
SMOOTHING_UM = 22.0
"""The standard deviation of the Gaussian window in which local densities and shares are taken."""
MIN_CELLS_PER_PATCH = 50
"""The least density of cellular tissue. Fat and glass have fewer cells."""

type Raster = NDArray[np.float32]
"""(rows, columns) values of the bins in the bounding box of a `CellBins`."""


def build_gaussian_kernel(sigma_um: float) -> NDArray[np.float32]:
    """Return the normalised 1D kernel, sampled at BIN_UM."""
    sigma = sigma_um / BIN_UM
    return np.asarray(cv2.getGaussianKernel(2 * round(3 * sigma) + 1, sigma), np.float32)


def convolve_raster(raster: Raster, kernel: NDArray[np.float32]) -> Raster:
    """Convolve both axes of `raster` with the 1D `kernel`, with zeros beyond its edges."""
    return np.asarray(cv2.sepFilter2D(raster, -1, kernel, kernel, borderType=cv2.BORDER_CONSTANT))


@dataclass(frozen=True)
class CellBins:
    """The B squares of BIN_UM that contain cells."""

    coordinates: NDArray[np.int32]
    """(B, 2) column and row in the slide's frame."""
    type_counts: NDArray[np.uint16]
    """(B, cell types)."""
    atypical_counts: NDArray[np.uint16]
    """(B,) numbers of atypical non-lymphoid cells."""
    area_sums_um2: NDArray[np.float32]
    """(B,) sums of nuclear areas."""

    @classmethod
    def from_cells(
        cls,
        centres_um: NDArray[np.float64],
        types: NDArray[np.uint8],
        type_count: int,
        areas_um2: NDArray[np.float32],
        is_atypical: NDArray[np.bool_],
    ) -> Self:
        """Bin N cells, given their (N, 2) centres and (N,) other columns."""
        coordinates = (centres_um // BIN_UM).astype(np.int32)
        _, first_indices, bin_indices = np.unique(
            np.ascontiguousarray(coordinates).view(np.int64).ravel(),
            return_index=True,
            return_inverse=True,
        )
        bin_count = len(first_indices)
        counts = np.bincount(bin_indices * type_count + types, minlength=bin_count * type_count)
        return cls(
            coordinates[first_indices],
            counts.reshape(-1, type_count).astype(np.uint16),
            np.bincount(bin_indices[is_atypical], minlength=bin_count).astype(np.uint16),
            np.bincount(bin_indices, areas_um2, bin_count).astype(np.float32),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[CellBins], type_count: int) -> Self:
        """Join the bins of disjoint tiles."""
        return cls(
            np.vstack([np.zeros((0, 2), np.int32), *(part.coordinates for part in parts)]),
            np.vstack([np.zeros((0, type_count), np.uint16), *(p.type_counts for p in parts)]),
            np.hstack([np.zeros(0, np.uint16), *(part.atypical_counts for part in parts)]),
            np.hstack([np.zeros(0, np.float32), *(part.area_sums_um2 for part in parts)]),
        )

    @cached_property
    def origin(self) -> NDArray[np.int64]:
        """The column and row of a raster's first bin, which is at the corner of a patch."""
        start = self.coordinates.min(0) if len(self.coordinates) else np.zeros(2)
        return np.asarray(start // BINS_PER_PATCH * BINS_PER_PATCH, np.int64)

    @cached_property
    def cell_counts(self) -> Raster:
        """The number of cells in each bin."""
        return self.rasterise(self.type_counts.sum(1))

    @cached_property
    def is_cellular(self) -> NDArray[np.bool_]:
        """A raster of whether the density around a bin reaches MIN_CELLS_PER_PATCH."""
        mean_counts = convolve_raster(self.cell_counts, build_gaussian_kernel(SMOOTHING_UM))
        return np.asarray(mean_counts * BINS_PER_PATCH**2 >= MIN_CELLS_PER_PATCH)

    def is_cellular_at(self, centre_um: NDArray[np.float64]) -> bool:
        """Return `is_cellular` at the (2,) centre of one of the binned cells."""
        column, row = (centre_um // BIN_UM).astype(int) - self.origin
        return bool(self.is_cellular[row, column])

    def rasterise(self, values: NDArray[np.generic]) -> Raster:
        """Return the (B,) `values` as a raster of whole patches, with 0 in the empty bins."""
        offsets = self.coordinates - self.origin
        column_count, row_count = (offsets.max(0, initial=0) // BINS_PER_PATCH + 1) * BINS_PER_PATCH
        raster = np.zeros((row_count, column_count), np.float32)
        np.add.at(raster, (offsets[:, 1], offsets[:, 0]), values.astype(np.float32))
        return raster
