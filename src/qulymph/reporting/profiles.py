"""The cell type composition and adjacency of a set of patches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.features.graphs import count_edges_by_type
from qulymph.features.patches import Patches
from qulymph.features.regions import select_top_patches
from qulymph.slides.tiling import PATCH_UM
from qulymph.storage.summary import TypeShares
from qulymph.subtyping.prediction import SlidePrediction

TOP_PATCH_FRACTION = 0.25
"""The paper explains a class by the 25% of patches with the highest attention for it."""
_MIN_NOTABLE_EXCESS = 0.03
"""The smallest difference in cell type frequency that a region's description mentions."""
_PATCHES_PER_CHUNK = 256


@dataclass
class CellProfile:
    """Cell and edge counts over T cell types."""

    patch_count: int
    type_counts: NDArray[np.int64]
    """(T,): the number of cells of each type."""
    edge_counts: NDArray[np.int64]
    """(T, T): element [a, b] counts the graph edges from type a to type b."""

    @classmethod
    def from_patches(cls, patches: Patches) -> Self:
        """Count the cells and graph edges of all `patches`."""
        return cls(len(patches), patches.type_counts.sum(0), count_edges_by_type(patches))

    @classmethod
    def from_top_patches(
        cls, patches: Patches, prediction: SlidePrediction, class_index: int
    ) -> Self:
        """Count those of the patches with the highest attention for `class_index`."""
        top_indices = select_top_patches(prediction.attention[:, class_index], TOP_PATCH_FRACTION)
        return cls.from_patches(patches.select_by_coordinates(prediction.coordinates[top_indices]))

    @property
    def frequencies(self) -> NDArray[np.float64]:
        """(T,): the fraction of cells of each type."""
        return np.asarray(self.type_counts / max(int(self.type_counts.sum()), 1))

    @property
    def neighbours(self) -> NDArray[np.float64]:
        """(T, T): element [a, b] is the mean number of type b neighbours of a type a cell."""
        return np.asarray(self.edge_counts / np.maximum(self.type_counts, 1)[:, None])


def iterate_cell_chunks(
    patches: Patches, area_um: shapely.Geometry | None = None
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.uint8]]]:
    """Yield the (N, 2) centres in slide µm and (N,) types of the cells, a few patches at a time.

    With `area_um`, only the cells inside it are yielded.
    """
    indices = np.arange(len(patches))
    if area_um is not None:
        start_um, end_um = np.reshape(area_um.bounds, (2, 2))
        origins_um = patches.coordinates * PATCH_UM
        indices = indices[((origins_um + PATCH_UM > start_um) & (origins_um < end_um)).all(1)]
    for start in range(0, len(indices), _PATCHES_PER_CHUNK):
        chunk = patches.take(indices[start : start + _PATCHES_PER_CHUNK])
        cell_coordinates = chunk.coordinates.repeat(chunk.type_counts.sum(1), 0)
        centres_um = cell_coordinates * PATCH_UM + chunk.positions_um
        mask = slice(None) if area_um is None else shapely.contains_xy(area_um, centres_um)
        yield centres_um[mask], chunk.types[mask]


def count_cells_in_area(patches: Patches, area_um: shapely.Geometry) -> NDArray[np.int64]:
    """Return the (T,) numbers of cells of each type whose centres lie in `area_um`."""
    counts = np.zeros(patches.type_counts.shape[1], np.int64)
    for _, types in iterate_cell_chunks(patches, area_um):
        counts += np.bincount(types, minlength=len(counts))
    return counts


def compare_type_shares(
    polygon_um: shapely.Geometry,
    patches: Patches,
    type_names: list[str],
    training_frequencies: Sequence[float],
) -> dict[str, TypeShares]:
    """Return the shares of each type that occurs in `patches` or in the training slides.

    `training_frequencies` is as for `describe_region`. The result is empty if `polygon_um` has no
    cell.
    """
    region_counts = count_cells_in_area(patches, polygon_um)
    if not region_counts.any():
        return {}
    slide_counts = patches.type_counts.sum(0)
    # Corrected cells may have further types than the model.
    medians = dict(enumerate(training_frequencies))
    return {
        name: {
            "region": round(float(region_counts[index] / region_counts.sum()), 4),
            "slide": round(float(slide_counts[index] / slide_counts.sum()), 4),
            "training": medians.get(index),
        }
        for index, name in enumerate(type_names)
        if slide_counts[index] or medians.get(index)
    }


def describe_region(
    polygon_um: shapely.Geometry,
    patches: Patches,
    type_names: list[str],
    training_frequencies: Sequence[float],
) -> str:
    """Return sentences that compare the cells in `polygon_um` with those of all `patches`.

    `training_frequencies` are the medians by type in the top patches of a class's training slides.
    """
    region_patches = patches.clip_to_area(polygon_um)
    cell_count = len(region_patches.types)
    if not cell_count:
        return "It holds no cell."
    region_frequencies = region_patches.type_counts.sum(0) / cell_count
    slide_frequencies = patches.type_counts.sum(0) / len(patches.types)
    excess = region_frequencies - slide_frequencies
    type_index = int(excess.argmax())
    composition = "no type is notably commoner than elsewhere"
    comparison = ""
    if excess[type_index] >= _MIN_NOTABLE_EXCESS:
        composition = (
            f"{region_frequencies[type_index]:.0%} are {type_names[type_index]}, "
            f"against {slide_frequencies[type_index]:.0%} of all"
        )
        if type_index < len(training_frequencies):
            comparison = (
                f" In the top patches of this class's training slides, that type's median share "
                f"is {training_frequencies[type_index]:.0%}."
            )
    return (
        f"Of its {cell_count:,} cells, {composition}, and the median nucleus covers "
        f"{region_patches.median_area_um2:.0f} µm², against {patches.median_area_um2:.0f}."
        f"{comparison}"
    )
