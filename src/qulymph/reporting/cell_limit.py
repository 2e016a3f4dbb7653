"""Selection of the cells that QuPath loads when a slide exceeds its cell limit."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.table import CellTable
from qulymph.errors import QulymphError
from qulymph.features.regions import Region
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.cell_analysis import TypedCells
from qulymph.reporting.corrected_cells import describe_corrected_cells
from qulymph.slides.tiling import ANALYSIS_MPP, PATCH_UM, Tile, encode_patch_keys
from qulymph.storage.summary import SlideSummary
from qulymph.storage.transfer import (
    CELLS_FILE,
    MANIFEST_FILE,
    write_cell_columns,
    write_import_manifest,
)

_CORRECTION_NEIGHBOURHOOD_UM = 1.5 * PATCH_UM


def build_cell_filter(
    analysis: SlideAnalysis, regions: Sequence[Region], max_cell_count: int
) -> Callable[[CellTable], NDArray[np.bool_]]:
    """Return a function that masks the cells to load initially.

    It selects the patches around corrections and then those in `regions`, up to half of
    `max_cell_count` cells. The other half is reserved for areas that the user loads later.
    """
    patches = analysis.patches
    patch_centres_um = shapely.points((patches.coordinates + 0.5) * PATCH_UM)
    corrections_um = shapely.multipoints(analysis.correction_arrays.positions_um)
    masks = [shapely.dwithin(corrections_um, patch_centres_um, _CORRECTION_NEIGHBOURHOOD_UM)]
    masks += [shapely.intersects(region.polygon_um, patch_centres_um) for region in regions]
    _, patch_indices = np.nonzero(masks)
    priority_order = np.array(list(dict.fromkeys(patch_indices.tolist())), int)
    cumulative_counts = patches.type_counts.sum(1)[priority_order].cumsum()
    selected_indices = priority_order[cumulative_counts <= max_cell_count // 2]
    selected_keys = encode_patch_keys(patches.coordinates[selected_indices])

    def select_cells(cells: CellTable) -> NDArray[np.bool_]:
        cell_keys = encode_patch_keys((cells.centres_um // PATCH_UM).astype(int))
        return np.isin(cell_keys, selected_keys)

    return select_cells


def write_area_cells(
    analysis: SlideAnalysis,
    area_px: shapely.Geometry,
    summary: SlideSummary,
    output_directory: Path,
    max_cell_count: int,
) -> None:
    """Write the plugin's transfer files for the cells in `area_px`, in full-resolution pixels.

    Raises QulymphError if the area has more than `max_cell_count` cells.
    """
    mpp = analysis.slide.mpp
    tile_boxes_um = shapely.box(*np.reshape(analysis.tiles, (-1, 4)).T * ANALYSIS_MPP)
    is_overlapping = shapely.intersects(analysis.slide.to_microns(area_px), tile_boxes_um)
    tiles = [analysis.tiles[index] for index in np.flatnonzero(is_overlapping)]

    def load_cells_in_area(tile: Tile) -> TypedCells:
        cells, types = analysis.load_typed_cells(tile)
        # In float32 pixels, as in the plugin, so that both agree about a cell on the boundary.
        centres_px = (cells.centres_um / mpp).astype(np.float32)
        is_inside = shapely.contains_xy(shapely.from_wkb(area_px.wkb), centres_px)
        return cells.select(is_inside), types[is_inside]

    typed_tiles = []
    cell_count = 0
    for cells, types in analysis.map_tiles("Reading cells", load_cells_in_area, tiles):
        typed_tiles.append((cells, types))
        cell_count += len(cells)
        if cell_count > max_cell_count:
            raise QulymphError(
                f"That area has more than the {max_cell_count:,} cells that QuPath has room for; "
                "zoom in, or select a smaller one."
            )
    output_directory.mkdir(exist_ok=True)
    write_cell_columns(output_directory / CELLS_FILE, typed_tiles, mpp)
    corrected_cells = describe_corrected_cells(analysis, analysis.corrections)
    write_import_manifest(
        output_directory / MANIFEST_FILE, summary, mpp, analysis.cell_types, [], corrected_cells
    )
