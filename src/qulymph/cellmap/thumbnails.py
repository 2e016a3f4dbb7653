"""Images of a map's cells."""

import cv2
import numpy as np

from qulymph.cellmap.sample import MapSample
from qulymph.cells.table import CellType
from qulymph.reporting.images import render_crop

MAX_THUMBNAIL_COUNT = 100
_CONTOUR_STYLE = CellType("", (255, 235, 0))


def render_thumbnails(
    sample: MapSample, cell_indices: list[int], size_um: float, size_px: int
) -> bytes:
    """Return a JPEG with one row of squares, each centred on a cell and showing its contour."""
    if not 1 <= len(cell_indices) <= MAX_THUMBNAIL_COUNT:
        raise ValueError(f"cell_indices must have 1 to {MAX_THUMBNAIL_COUNT} items.")
    cells = [sample.select_cell(index) for index in cell_indices]
    image = np.zeros((size_px, len(cells), size_px, 3), np.uint8)
    for mapped_slide in sample.list_slides(sample.build_mask(cell_indices)):
        with mapped_slide.source.open_slide() as slide:
            for column, (cell_slide, cell) in enumerate(cells):
                if cell_slide is mapped_slide:
                    image[:, column] = render_crop(
                        slide,
                        cell.centres_um[0] - size_um / 2,
                        typed_tiles=[(cell, np.zeros(1, np.uint8))],
                        cell_types=(_CONTOUR_STYLE,),
                        size_um=size_um,
                        size_px=size_px,
                    )
    return cv2.imencode(".jpg", image.reshape(size_px, -1, 3)[..., ::-1])[1].tobytes()
