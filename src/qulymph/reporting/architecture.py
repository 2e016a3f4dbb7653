"""A slide's compartments and follicles, with the cells that they contain."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.large_types import find_large_types, select_counted_types
from qulymph.compartments.areas import CompartmentMap
from qulymph.compartments.follicles import FollicleSummary, measure_follicles
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.reporting.profiles import iterate_cell_chunks


@dataclass(frozen=True)
class Architecture:
    """The C compartment classes of a slide with T cell types."""

    compartments: CompartmentMap
    follicle_summary: FollicleSummary
    type_counts: NDArray[np.int64]
    """(C, T): the number of cells of each type in each compartment."""
    large_type_indices: list[int]


def measure_architecture(analysis: SlideAnalysis) -> Architecture:
    """Measure the follicles of `analysis`, and count the cells of its compartments."""
    compartments = analysis.compartments
    type_names = [cell_type.name for cell_type in analysis.cell_types]
    type_counts = np.zeros(len(compartments.classes) * len(type_names), np.int64)
    for centres_um, types in iterate_cell_chunks(analysis.patches):
        keys = compartments.get_class_indices(centres_um).astype(np.int64) * len(type_names) + types
        # The keys of cells in no compartment exceed the length.
        type_counts += np.bincount(keys, minlength=len(type_counts))[: len(type_counts)]
    classifier = analysis.cell_models.cell_classifier
    counted_names = select_counted_types(type_names, classifier)
    summary = measure_follicles(
        compartments, iterate_cell_chunks(analysis.patches), type_names, counted_names
    )
    return Architecture(
        compartments,
        summary,
        type_counts.reshape(-1, len(type_names)),
        find_large_types(type_names, classifier),
    )
