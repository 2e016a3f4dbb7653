"""The interpretable features of a slide's classified cells and compartments."""

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.large_types import select_counted_types
from qulymph.compartments.areas import CompartmentMap
from qulymph.compartments.classes import is_follicle_or_mantle_class
from qulymph.compartments.follicles import CellChunk, measure_follicles
from qulymph.features.morphometry import compute_patch_features
from qulymph.features.patches import Patches
from qulymph.pipeline.cell_analysis import CellAnalysis
from qulymph.slides.tiling import Tile


def measure_patch_features(
    analysis: CellAnalysis, patches: Patches, compartments: CompartmentMap, use_labels: bool = True
) -> NDArray[np.float32]:
    """Return the output of `compute_patch_features` for some of the `patches` of `analysis`.

    The follicles are those of the entire analysed region. With `use_labels=False`, their cells
    keep the predicted types.
    """
    type_count = patches.type_counts.shape[1]
    type_names = [cell_type.name for cell_type in analysis.cell_types[:type_count]]

    def load_cell_chunk(tile: Tile) -> CellChunk:
        cells, types, _ = analysis.classify_tile(tile, type_count if use_labels else 0)
        return cells.centres_um, types

    follicle_summary = measure_follicles(
        compartments,
        analysis.map_tiles("Measuring follicles", load_cell_chunk),
        type_names,
        select_counted_types(type_names, analysis.cell_models.cell_classifier),
    )
    is_follicular = [is_follicle_or_mantle_class(name) for name, _ in compartments.classes]
    fractions = compartments.get_patch_fractions(patches.coordinates)[:, is_follicular].sum(1)
    return compute_patch_features(patches, fractions, follicle_summary)
