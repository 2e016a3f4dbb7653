"""The cells, graphs and patches of an analysed slide as Arrow tables."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from qulymph.cells.arrow import to_vector_array
from qulymph.cells.table import CellTable, CellType, concatenate_cells
from qulymph.compartments.classes import NO_CLASS
from qulymph.features.encoders.encoder import Encoder
from qulymph.interop.neighbours import iterate_neighbour_tables
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.reporting.heatmap import (
    GATE_LAYER,
    Heatmap,
    format_attention_layer,
    format_count_layer,
)
from qulymph.subtyping.model_config import ModelConfig

_BOX_COLUMNS = "left_um", "top_um", "right_um", "bottom_um"
type TableChunks = Iterator[tuple[str, pa.Table]]
"""Consecutive rows, each chunk with the name of its table."""


def _build_cell_table(
    analysis: SlideAnalysis,
    cells: CellTable,
    type_indices: NDArray[np.uint8],
    is_corrected: NDArray[np.bool_],
    cell_ids: NDArray[np.int64],
) -> pa.Table:
    type_names = np.array([cell_type.name for cell_type in analysis.cell_types])
    compartments = analysis.compartments
    compartment_names = np.full(NO_CLASS + 1, None, object)
    compartment_names[: len(compartments.classes)] = [name for name, _ in compartments.classes]
    columns = {
        "cell": cell_ids,
        "type": type_names[type_indices],
        "corrected": is_corrected,
        "compartment": pa.array(
            compartment_names[compartments.get_class_indices(cells.centres_um)], pa.string()
        ),
    }
    if not analysis.cell_models.encoder and cells.coarse_probabilities is not None:
        columns["coarse_type"] = np.array(COARSE_TYPES)[cells.coarse_probabilities.argmax(1)]
    measurements = cells.to_arrow(analysis.slide.mpp)
    columns.update(zip(measurements.column_names, measurements.columns, strict=True))
    return pa.table(columns)


def build_empty_cell_table(analysis: SlideAnalysis) -> pa.Table:
    """Return a `cells` table without rows, `coarse_type` or feature dimensions."""
    no_indices = np.zeros(0, np.uint8)
    cells = replace(concatenate_cells([]), type_names=None)
    return _build_cell_table(analysis, cells, no_indices, no_indices > 0, np.arange(0))


def iterate_cell_tables(analysis: SlideAnalysis, names: Collection[str]) -> TableChunks:
    """Yield those of `cells`, `type_probabilities` and `neighbours` that are in `names`, by tile.

    `neighbours` is the output of `iterate_neighbour_tables`, and follows all other rows.
    """
    classifier = analysis.cell_models.cell_classifier
    _ = analysis.compartments  # Its pass over the tiles must not run inside the following one.
    tile_centres_um = []
    next_cell_id = 0
    for cells, type_indices, correction_indices in analysis.map_tiles(
        "Writing cells", analysis.classify_tile
    ):
        if not len(cells):
            continue
        cell_ids = next_cell_id + np.arange(len(cells))
        next_cell_id += len(cells)
        # Copied, because a view would keep the tile's entire cache entry in memory.
        tile_centres_um.append(cells.centres_um.copy())
        if "cells" in names:
            is_corrected = correction_indices >= 0
            yield "cells", _build_cell_table(analysis, cells, type_indices, is_corrected, cell_ids)
        if "type_probabilities" in names:
            probabilities = classifier.predict_probabilities(cells)
            columns = {
                f"p_{cell_type.name}": column
                for cell_type, column in zip(classifier.cell_types, probabilities.T, strict=True)
            }
            yield "type_probabilities", pa.table({"cell": cell_ids, **columns})
    if "neighbours" in names:
        for table in iterate_neighbour_tables(tile_centres_um):
            yield "neighbours", table


def build_patch_table(
    pipeline: Pipeline, analysis: SlideAnalysis, cell_types: tuple[CellType, ...]
) -> pa.Table:
    """Return the `patches` rows of a slide.

    `cell_types` lists the types of all exported slides. Every slide gets the same columns,
    whichever types it contains and whether or not it has a prediction.
    """
    prediction, _ = pipeline.predict_slide(analysis)
    heatmap = Heatmap.from_patches(
        analysis.tissue, analysis.patches, analysis.cell_types, prediction
    )
    patch_count = len(heatmap.coordinates)
    layers = {format_count_layer(cell_type.name): np.zeros(patch_count) for cell_type in cell_types}
    if pipeline.model and pipeline.predicts_subtypes:
        for layer in [*map(format_attention_layer, pipeline.model.metadata.classes), GATE_LAYER]:
            layers[layer] = np.full(patch_count, np.nan)
    columns, rows = heatmap.coordinates.T
    return pa.table({"column": columns, "row": rows, **layers, **heatmap.layers})


def build_embedding_table(pipeline: Pipeline, analysis: SlideAnalysis) -> pa.Table | None:
    """Return the `embeddings` rows of a slide, or None if it has no scorable patch."""
    config = pipeline.model_config or ModelConfig("image", (Encoder.fetch(),))
    bag = pipeline.get_graph_analysis(analysis).build_bag([config])
    if bag is None:
        return None
    columns, rows = bag.patches.coordinates.T
    embeddings = to_vector_array(bag.embeddings[config.primary_embedding])
    boxes = {} if bag.boxes_um is None else dict(zip(_BOX_COLUMNS, bag.boxes_um.T, strict=True))
    return pa.table({"column": columns, "row": rows, "embedding": embeddings, **boxes})


def get_pixel_size(analysis: SlideAnalysis) -> dict[str, float]:
    """Return `mpp_x` and `mpp_y` in µm; NaN for an image without a pixel size."""
    slide = analysis.slide
    mpp_x, mpp_y = (np.nan, np.nan) if slide.is_photograph else slide.mpp.tolist()
    return {"mpp_x": mpp_x, "mpp_y": mpp_y}


def build_slide_table(analysis: SlideAnalysis, provenance_json: str) -> pa.Table:
    """Return the `slides` row of a slide."""
    cell_count = len(analysis.patches.types)
    row = get_pixel_size(analysis) | {"cell_count": cell_count} | analysis.measure_features()
    return pa.Table.from_pylist([{**row, "provenance": provenance_json}])
