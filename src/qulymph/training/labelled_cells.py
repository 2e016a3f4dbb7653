"""The cell classifier's training data: a workspace's labelled cells, and unlabelled samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.classifier import ClassifierStage, build_classifier_inputs
from qulymph.cells.table import CellTable, concatenate_cells
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress, ignore_progress
from qulymph.slides.tiling import PATCH_UM, encode_patch_keys
from qulymph.storage.corrections import Correction, CorrectionStore, collect_cell_types
from qulymph.training.cell_classifier import ClassifierTrainingSet, fit_classifier_stages
from qulymph.workspace.slide import WorkspaceSlide, iterate_analyses

POPULATION_CELL_COUNT = 20_000
POPULATION_TILE_COUNT = 40
"""The approximate size of the unlabelled sample, divided among the slides that have labels."""
_FOLD_COUNT = 5


def sample_cells(
    analysis: SlideAnalysis, max_cell_count: int, max_tile_count: int, seed: int = 0
) -> list[CellTable]:
    """Return one table of random unlabelled cells from random tiles, or none if there are none."""
    rng = np.random.default_rng(seed)
    tile_indices = np.sort(rng.permutation(len(analysis.tiles))[:max_tile_count])
    tiles = [analysis.tiles[index] for index in tile_indices]
    # Reservoir sampling: each cell gets a random priority, and the lowest priorities are kept.
    tables = []
    priorities = np.zeros(0)
    for cells, correction_indices in analysis.map_tiles(
        "Reading cells", analysis.load_corrected_cells, tiles
    ):
        is_unlabelled = correction_indices < 0
        priorities = np.concatenate([priorities, rng.random(is_unlabelled.sum())])
        tables.append(cells.select(is_unlabelled))
        if len(priorities) > 3 * max_cell_count:  # Bounds the memory use.
            tables, priorities = _select_lowest_priorities(tables, priorities, max_cell_count)
    if not len(priorities):
        return []
    return _select_lowest_priorities(tables, priorities, max_cell_count)[0]


def _select_lowest_priorities(
    tables: list[CellTable], priorities: NDArray[np.float64], max_cell_count: int
) -> tuple[list[CellTable], NDArray[np.float64]]:
    mask = priorities <= np.sort(priorities)[:max_cell_count][-1]
    return [concatenate_cells(tables).select(mask)], priorities[mask]


@dataclass(frozen=True)
class LabelledCells:
    """N labelled cells with their N corrections, and a sample of the cells around them."""

    cells: CellTable
    corrections: list[Correction]
    population: CellTable
    is_synthetic: bool
    """Whether any label is on a synthetic slide."""

    @classmethod
    def from_slides(
        cls,
        slides: Sequence[WorkspaceSlide],
        pipeline: Pipeline,
        corrections: CorrectionStore,
        progress: Progress = ignore_progress,
    ) -> Self | None:
        """Return the labelled cells of `slides`, or None if there are none."""
        slide_identities = {correction.slide_identity for correction in corrections.list_active()}
        slide_count = max(len(slide_identities), 1)
        labelled_tables = []
        cell_corrections = []
        samples_by_slide: dict[str, list[CellTable]] = {}
        is_synthetic = False
        for _, analysis in iterate_analyses(slides, pipeline, corrections, progress):
            if not analysis.corrections or analysis.slide_identity in samples_by_slide:
                continue
            tiles = analysis.find_tiles_near(analysis.correction_arrays.positions_um)
            if not tiles:
                continue
            is_synthetic |= analysis.slide.reader.is_synthetic
            for cells, correction_indices in analysis.map_tiles(
                "Reading labels", analysis.load_corrected_cells, tiles
            ):
                is_labelled = correction_indices >= 0
                labelled_tables.append(cells.select(is_labelled))
                cell_corrections += [
                    analysis.corrections[index] for index in correction_indices[is_labelled]
                ]
            samples_by_slide[analysis.slide_identity] = sample_cells(
                analysis,
                max_cell_count=POPULATION_CELL_COUNT // slide_count + 200,
                max_tile_count=POPULATION_TILE_COUNT // slide_count + 1,
            )
        if not cell_corrections:
            return None
        population_tables = [table for tables in samples_by_slide.values() for table in tables]
        # If many cells are labelled, the unlabelled ones alone are not a representative sample.
        if len(cell_corrections) > sum(map(len, population_tables)) / 4:
            population_tables += labelled_tables
        population = concatenate_cells(population_tables)
        return cls(concatenate_cells(labelled_tables), cell_corrections, population, is_synthetic)

    def fit_stages(
        self, masks: NDArray[np.bool_], recall_classes: list[str]
    ) -> list[ClassifierStage | None]:
        """Fit one stage per row of the (S, N) `masks`; None where it selects too few labels."""
        cell_types = sorted(collect_cell_types(self.corrections))
        index_by_name = {cell_type.name: index for index, cell_type in enumerate(cell_types)}
        labels = [index_by_name[correction.label or ""] for correction in self.corrections]
        training_set = ClassifierTrainingSet(
            build_classifier_inputs(self.cells),
            np.array(labels),
            cell_types,
            build_classifier_inputs(self.population),
            self.cells.get_rule_types(),
            self.population.get_rule_types(),
        )
        return fit_classifier_stages(training_set, masks, recall_classes)

    def assign_folds(self) -> tuple[NDArray[np.int64], str]:
        """Return the (N,) fold indices, and the unit that they keep together: "slide" or "patch".

        Neighbouring cells are similar, so they must not be on both sides of a split.
        """
        slide_identities = [correction.slide_identity for correction in self.corrections]
        slide_indices = np.unique(slide_identities, return_inverse=True)[1]
        if slide_indices.any():
            return slide_indices % _FOLD_COUNT, "slide"
        patch_coordinates = (self.cells.centres_um // PATCH_UM).astype(int)
        patch_keys = encode_patch_keys(patch_coordinates[:, ::-1])
        return np.unique(patch_keys, return_inverse=True)[1] % _FOLD_COUNT, "patch"
