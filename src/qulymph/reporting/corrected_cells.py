"""The current state of the cells that corrections refer to, for the QuPath plugin."""

from itertools import chain
from typing import Any

import numpy as np

from qulymph.cells.corrections import CORRECTION_RADIUS_UM, find_cell_indices
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.runtime.threads import map_in_threads
from qulymph.slides.tiling import Tile
from qulymph.storage.corrections import Correction, stack_positions_px


def describe_corrected_cells(
    analysis: SlideAnalysis, corrections: list[Correction]
) -> list[dict[str, Any]]:
    """Return one JSON record for each cell at the position of a label in `corrections`.

    A record has the centre in pixels (`x`, `y`), the current cell type (`name`, `colour`), and
    whether an active correction determines that type (`corrected`).
    """
    mpp = analysis.slide.mpp
    labels = [correction for correction in corrections if correction.label]
    positions_um = stack_positions_px(labels) * mpp

    def describe_tile(tile: Tile) -> list[dict[str, Any]]:
        cells, type_indices, correction_indices = analysis.classify_tile(tile)
        is_nearby = tile.expand_by(CORRECTION_RADIUS_UM).contains_points(positions_um)
        cell_indices = np.unique(find_cell_indices(cells, positions_um[is_nearby]))
        cell_indices = cell_indices[cell_indices >= 0]
        centres_px = (cells.centres_um[cell_indices] / mpp).tolist()
        return [
            {
                "x": x,
                "y": y,
                "corrected": bool(correction_indices[index] >= 0),
                **analysis.cell_types[type_indices[index]]._asdict(),
            }
            for index, (x, y) in zip(cell_indices, centres_px, strict=True)
        ]

    tiles = analysis.find_tiles_near(positions_um)
    return list(chain.from_iterable(map_in_threads(describe_tile, tiles)))
