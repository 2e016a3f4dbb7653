"""Tissue detection in a low-resolution overview of a slide."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.runtime.threads import map_in_threads
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import PATCH_UM

TISSUE_REVISION = 3
"""Increment with any change to `find_tissue` or `classify_stain`, whose results are cached."""
OVERVIEW_PATCH_PX = 16
OVERVIEW_MPP = PATCH_UM / OVERVIEW_PATCH_PX
_BLOCK_SOURCE_PX = 2048
"""The approximate width of one read, in pixels of the pyramid level that it decodes."""
_THUMBNAIL_PX = 1000
_MIN_PALE_TINT = 1.5
"""In 8-bit levels: the mean of red and blue, minus green."""
_MAX_PALE_TINT = 30
"""Tissue near a stronger tint is detected by the main rule, which gives sharper edges."""
_MIN_PALE_TEXTURE = 0.6
"""In 8-bit levels: the mean local deviation of green."""
_PALE_TEXTURE_TO_TINT_RANGE = 0.12, 0.55
"""Fading does not change this ratio. It is lower in tinted glass, and higher in fat."""
_PALE_WINDOW_PX = 9
_MIN_PALE_COVERAGE = 0.75
_CACHE_KEY_BY_FIELD = {
    "origin": "origin",
    "tissue_fraction": "share",
    "has_tissue": "wanted",
    "thumbnail": "thumbnail",
}


@dataclass
class TissueMask:
    """The tissue in each patch of a rectangle of the patch grid."""

    origin: NDArray[np.int64]
    """The column and row of the rectangle's first patch."""
    tissue_fraction: NDArray[np.float32]
    """(rows, columns): the fraction of each patch that is tissue inside the analysed region."""
    has_tissue: NDArray[np.bool_]
    """(rows, columns): whether a patch has any tissue and intersects the analysed region."""
    thumbnail: NDArray[np.uint8]
    """An RGB image of the same rectangle."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Restore a mask from the result of `to_arrays`, ignoring any other keys."""
        return cls(**{field: arrays[key] for field, key in _CACHE_KEY_BY_FIELD.items()})

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the fields under the keys with which the cache stores them."""
        return {key: getattr(self, field) for field, key in _CACHE_KEY_BY_FIELD.items()}

    @property
    def patch_coordinates(self) -> NDArray[np.int64]:
        """The (N, 2) columns and rows of the patches that are at least half tissue.

        The threshold decreases to a fifth for a fragment that fills no patch.
        """
        min_fraction = np.clip(0.9 * self.tissue_fraction.max(), 0.2, 0.5)
        return np.asarray(np.argwhere(self.tissue_fraction >= min_fraction)[:, ::-1] + self.origin)

    @property
    def area_mm2(self) -> float:
        """The total area of tissue."""
        return float(self.tissue_fraction.sum(dtype=float)) * PATCH_UM**2 / 1e6


def _find_pale_tissue(rgb: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return a mask of solid areas that are pink or purple and textured, even if faint."""
    red, green, blue = cv2.split(rgb.astype(np.float32))
    tint = (red + blue) / 2 - green
    local_tint = cv2.blur(tint, (5, 5))
    texture = cv2.blur(np.abs(green - cv2.blur(green, (3, 3))), (5, 5))
    min_ratio, max_ratio = _PALE_TEXTURE_TO_TINT_RANGE
    kernel = np.ones((_PALE_WINDOW_PX, _PALE_WINDOW_PX), np.uint8)
    is_candidate = (
        (local_tint >= _MIN_PALE_TINT)
        & (cv2.dilate(tint, kernel) <= _MAX_PALE_TINT)
        & (texture >= np.maximum(_MIN_PALE_TEXTURE, min_ratio * local_tint))
        & (texture <= max_ratio * local_tint)
    )
    is_core = cv2.blur(is_candidate.astype(np.float32), kernel.shape) > _MIN_PALE_COVERAGE
    is_tinted = tint >= np.maximum(_MIN_PALE_TINT, local_tint / 2)
    return np.asarray(is_tinted & (cv2.dilate(is_core.astype(np.uint8), kernel) > 0))


def _segment_tissue(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a 0/1 mask of the pixels that are pale tissue, or darker than glass and textured.

    Dim illumination and a scanner's black fill are dark too, but uniform.
    """
    darkest_channel = rgb.min(2)
    kernel = np.ones((5, 5), np.uint8)
    is_textured = cv2.morphologyEx(darkest_channel, cv2.MORPH_GRADIENT, kernel) > 12
    is_stained = is_textured & (darkest_channel < 218) & (rgb.max(2) > 8)
    mask = (is_stained | _find_pale_tissue(rgb)).astype(np.uint8)
    return np.asarray(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, kernel[:3, :3]), np.uint8)


def find_tissue(slide: Slide, region_um: shapely.Geometry) -> TissueMask:
    """Detect the tissue inside `region_um`, a geometry in the slide's frame.

    The empty interiors of adipocytes are not tissue.
    """
    left, top, right, bottom = region_um.bounds
    bounds_patches = np.array(region_um.bounds) / PATCH_UM
    origin = np.floor(bounds_patches[:2]).astype(np.int64)
    column_count, row_count = (np.ceil(bounds_patches[2:]).astype(int) - origin).tolist()
    _, downsample = slide.select_level(OVERVIEW_MPP)
    source_mpp = (downsample * slide.mpp).min()
    block_size = int(np.clip(_BLOCK_SOURCE_PX * source_mpp / PATCH_UM, 1, 64))
    # In thumbnail pixels per patch.
    scale = int(
        np.clip(np.ceil(_THUMBNAIL_PX / max(row_count, column_count)), 1, OVERVIEW_PATCH_PX)
    )
    tissue_fraction = np.zeros((row_count, column_count), np.float32)
    has_tissue = np.zeros((row_count, column_count), bool)
    thumbnail = np.zeros((row_count * scale, column_count * scale, 3), np.uint8)
    is_rectangle = region_um.equals(region_um.envelope)

    def process_block(block_origin: tuple[int, int]) -> None:
        """Fill the three arrays for the block of patches that starts at this row and column."""
        row, column = block_origin
        height = min(block_size, row_count - row)
        width = min(block_size, column_count - column)
        x, y = (origin + (column, row)) * OVERVIEW_PATCH_PX
        rgb = slide.read_region(
            x, y, width * OVERVIEW_PATCH_PX, height * OVERVIEW_PATCH_PX, OVERVIEW_MPP
        )
        x_um = (np.arange(rgb.shape[1]) + x + 0.5)[None] * OVERVIEW_MPP
        y_um = (np.arange(rgb.shape[0]) + y + 0.5)[:, None] * OVERVIEW_MPP
        if is_rectangle:
            is_inside = (x_um > left) & (x_um < right) & (y_um > top) & (y_um < bottom)
        else:  # A copy, since a prepared geometry is not thread-safe.
            is_inside = shapely.contains_xy(shapely.from_wkb(region_um.wkb), x_um, y_um)
        mask = _segment_tissue(rgb)
        patch_shape = height, OVERVIEW_PATCH_PX, width, OVERVIEW_PATCH_PX
        block = np.s_[row : row + height, column : column + width]
        tissue_fraction[block] = (mask & is_inside).reshape(patch_shape).mean((1, 3))
        has_tissue[block] = mask.reshape(patch_shape).any((1, 3))
        rgb[(x_um > slide.size_um[0]) | (y_um > slide.size_um[1])] = 255
        thumbnail_rows = slice(row * scale, (row + height) * scale)
        thumbnail_columns = slice(column * scale, (column + width) * scale)
        thumbnail[thumbnail_rows, thumbnail_columns] = cv2.resize(
            rgb, (width * scale, height * scale), interpolation=cv2.INTER_AREA
        )

    block_origins = product(range(0, row_count, block_size), range(0, column_count, block_size))
    for _ in map_in_threads(process_block, block_origins):
        pass
    if not is_rectangle:
        origins_um = (np.argwhere(has_tissue)[:, ::-1] + origin) * PATCH_UM
        boxes = shapely.box(*origins_um.T, *(origins_um + PATCH_UM).T)
        has_tissue[has_tissue] = shapely.intersects(region_um, boxes)
    return TissueMask(origin, tissue_fraction, has_tissue, thumbnail)
