"""Views of a slide as (height, width, 3) RGB arrays, and drawing on them in slide coordinates."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Self

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from qulymph.cells.colours import Colour
from qulymph.cells.table import CellTable, CellType
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import PATCH_UM
from qulymph.slides.tissue import TissueMask

BLACK: Colour = 0, 0, 0
WHITE: Colour = 255, 255, 255
_CELL_MARGIN_UM = 20
"""A nucleus whose centre is this far outside a view may still overlap it."""
_FRACTION_BITS = 4
_BLOCK_SOURCE_PX = 2048
"""The approximate width of one read, in pixels of the pyramid level that it decodes."""
_MAX_THUMBNAIL_ENLARGEMENT = 1.5
_HATCH_PERIOD_PX = 8
_TICK_LENGTH_PX = 10


@dataclass
class View:
    """An image of a rectangle of a slide."""

    image: NDArray[np.uint8]
    origin_um: NDArray[np.float64]
    """(2,): the top left corner."""
    mpp: float

    @classmethod
    def read(
        cls, slide: Slide, origin_um: NDArray[np.float64], size_px: ArrayLike, mpp: float
    ) -> Self:
        """Read (width, height) pixels. Any part beyond the edge of `slide` is white."""
        size = np.broadcast_to(size_px, 2)
        image = np.full((size[1], size[0], 3), 255, np.uint8)
        origin_px = origin_um / mpp
        start = np.ceil(-origin_px).clip(0, size).astype(int)
        end = (slide.size_um / mpp - origin_px).clip(0, size).astype(int)
        _, downsample = slide.select_level(mpp)
        step = int(np.clip(_BLOCK_SOURCE_PX * (downsample * slide.mpp).min() / mpp, 1, 2048))
        for left, top in product(range(start[0], end[0], step), range(start[1], end[1], step)):
            width, height = np.minimum(step, end - (left, top)).tolist()
            x, y = origin_px + (left, top)
            block = slide.read_region(x, y, width, height, mpp)
            image[top : top + height, left : left + width] = block
        return cls(image, origin_um, mpp)

    @classmethod
    def read_overview(
        cls, slide: Slide, tissue: TissueMask, region_um: shapely.Geometry, max_size_px: int
    ) -> Self:
        """Return the bounding box of `region_um`, with a longer edge of `max_size_px`."""
        start_um, end_um = np.reshape(region_um.bounds, (2, 2))
        mpp = float((end_um - start_um).max() / max_size_px)
        size_px = ((end_um - start_um) / mpp).round().clip(1).astype(int)
        thumbnail_mpp = PATCH_UM * len(tissue.tissue_fraction) / len(tissue.thumbnail)
        if thumbnail_mpp > _MAX_THUMBNAIL_ENLARGEMENT * mpp:
            return cls.read(slide, start_um, size_px, mpp)
        left, top = ((start_um - tissue.origin * PATCH_UM) / thumbnail_mpp).astype(int)
        right, bottom = np.ceil((end_um - tissue.origin * PATCH_UM) / thumbnail_mpp).astype(int)
        thumbnail = tissue.thumbnail[top:bottom, left:right]
        image = cv2.resize(thumbnail, size_px.tolist(), interpolation=cv2.INTER_AREA)
        return cls(np.asarray(image, np.uint8), start_um, mpp)

    @property
    def end_um(self) -> NDArray[np.float64]:
        """(2,): the bottom right corner."""
        return np.asarray(self.origin_um + np.array(self.image.shape[1::-1]) * self.mpp)

    def resize(self, factor: float = 1.0) -> View:
        """Return a copy whose pixel dimensions are multiplied by `factor`."""
        size_px = [max(round(length * factor), 1) for length in self.image.shape[1::-1]]
        image = cv2.resize(self.image, size_px, interpolation=cv2.INTER_AREA)
        return View(np.asarray(image, np.uint8), self.origin_um, self.mpp / factor)

    def to_pixels(self, points_um: ArrayLike) -> NDArray[np.float64]:
        """Convert (..., 2) slide positions to positions in `image`."""
        return np.asarray((np.asarray(points_um) - self.origin_um) / self.mpp)

    def _to_fixed_point(self, points_um: ArrayLike) -> NDArray[np.int32]:
        """Convert positions to OpenCV's sub-pixel coordinates, which refer to pixel centres."""
        return np.asarray(((self.to_pixels(points_um) - 0.5) * 2**_FRACTION_BITS).round(), np.int32)

    def _extract_contours(self, polygons_um: ArrayLike) -> list[NDArray[np.int32]]:
        rings = shapely.get_rings(shapely.get_parts(polygons_um))
        return [self._to_fixed_point(shapely.get_coordinates(ring)) for ring in rings]

    def _rasterise(self, polygons_um: ArrayLike) -> NDArray[np.uint8]:
        mask = np.zeros(self.image.shape[:2], np.uint8)
        cv2.fillPoly(mask, self._extract_contours(polygons_um), 1, shift=_FRACTION_BITS)
        return mask

    def draw_outlines(self, polygons_um: ArrayLike, colour: Colour, width_px: int) -> None:
        """Draw the boundaries of one or more polygons."""
        contours = self._extract_contours(polygons_um)
        cv2.polylines(self.image, contours, True, colour, width_px, cv2.LINE_AA, _FRACTION_BITS)

    def tint_polygons(self, polygons_um: ArrayLike, colour: Colour, opacity: float) -> None:
        """Blend `colour` into polygons that do not overlap."""
        matrix = np.c_[(1 - opacity) * np.eye(3), opacity * np.array(colour)]
        cv2.copyTo(cv2.transform(self.image, matrix), self._rasterise(polygons_um), self.image)

    def hatch_polygons(self, polygons_um: ArrayLike, colour: Colour) -> None:
        """Draw diagonal stripes over polygons that do not overlap, and their boundaries."""
        rows, columns = np.nonzero(self._rasterise(polygons_um))
        is_stripe = (rows + columns) % _HATCH_PERIOD_PX < 2
        self.image[rows[is_stripe], columns[is_stripe]] = colour
        self.draw_outlines(polygons_um, colour, 1)

    def draw_circles(
        self, centres_um: NDArray[np.float64], radius_um: float, colour: Colour, width_px: int
    ) -> None:
        """Draw a ring around each of the (N, 2) positions."""
        radius = round(radius_um / self.mpp * 2**_FRACTION_BITS)
        for centre in self._to_fixed_point(centres_um).tolist():
            cv2.circle(self.image, centre, radius, colour, width_px, cv2.LINE_AA, _FRACTION_BITS)

    def draw_crosshair(self, centre_um: NDArray[np.float64], gap_um: float) -> None:
        """Draw four ticks that point at `centre_um` from a distance of `gap_um`."""
        distances_um = np.array([gap_um, gap_um + _TICK_LENGTH_PX * self.mpp])[:, None]
        ticks = [
            self._to_fixed_point(centre_um + distances_um * direction)
            for direction in ((1, 0), (-1, 0), (0, 1), (0, -1))
        ]
        for colour, width_px in (BLACK, 4), (WHITE, 2):
            cv2.polylines(self.image, ticks, False, colour, width_px, cv2.LINE_AA, _FRACTION_BITS)

    def draw_cells(
        self, cells: CellTable, types: NDArray[np.uint8], colours: dict[int, Colour], width_px: int
    ) -> None:
        """Outline the nuclei whose (N,) `types` are keys of `colours`."""
        is_visible = (cells.centres_um > self.origin_um - _CELL_MARGIN_UM).all(1)
        is_visible &= (cells.centres_um < self.end_um + _CELL_MARGIN_UM).all(1)
        visible_cells = cells.select(is_visible)
        vertices = self._to_fixed_point(visible_cells.get_slide_vertices_um())
        offsets = visible_cells.offsets
        for type_index, colour in colours.items():
            contours = [
                vertices[offsets[index] : offsets[index + 1]]
                for index in np.flatnonzero(types[is_visible] == type_index)
            ]
            cv2.polylines(self.image, contours, True, colour, width_px, cv2.LINE_AA, _FRACTION_BITS)


def render_crop(
    slide: Slide,
    origin_um: NDArray[np.float64],
    typed_tiles: Iterable[tuple[CellTable, NDArray[np.uint8]]] = (),
    cell_types: tuple[CellType, ...] = (),
    size_um: float = PATCH_UM,
    size_px: int = 640,
) -> NDArray[np.uint8]:
    """Render the square of `slide` whose top left corner is `origin_um`, with nucleus contours.

    `typed_tiles` yields cells with their (N,) indices into `cell_types`, which gives the colours.
    Any part of the square beyond the edge of the slide is white.
    """
    view = View.read(slide, origin_um, size_px, size_um / size_px)
    colours = {index: cell_type.colour for index, cell_type in enumerate(cell_types)}
    for cells, types in typed_tiles:
        view.draw_cells(cells, types, colours, 1)
    return view.image
