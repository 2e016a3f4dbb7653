"""The analysis of a slide whose patch embeddings come from a feature file."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self, override

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.features.bag import IMAGE_EMBEDDING, Bag, PatchStatistics, add_context_embeddings
from qulymph.features.extraction import ExtractionPlan, extract_bag
from qulymph.features.imported.pairing import (
    PairedFeatures,
    load_paired_features,
    locate_centres,
    regroup_cells,
    require_feature_path,
)
from qulymph.features.patches import MIN_CELLS, Patches, create_empty_patches
from qulymph.features.scorable import find_scorable_patches
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.progress import Stage
from qulymph.slides.tiling import PATCH_UM
from qulymph.storage.cache import digest_contents
from qulymph.subtyping.model_config import ModelConfig


@dataclass(frozen=True, eq=False, repr=False)
class ImportedFeatureAnalysis(SlideAnalysis):
    """A `SlideAnalysis` whose bags have the patches and embeddings of the slide's feature file.

    The file is read on first use, so the other stages work without it.
    """

    feature_directory: Path | None = None

    @classmethod
    def from_analysis(cls, analysis: SlideAnalysis, feature_directory: Path | None) -> Self:
        """Return a copy of `analysis`, whose `model_config` must have `imported_features`."""
        values = {item.name: getattr(analysis, item.name) for item in fields(analysis) if item.init}
        return cls(**values, feature_directory=feature_directory)

    @cached_property
    def _features(self) -> PairedFeatures:
        assert self.model_config and self.model_config.imported_features
        expected = self.model_config.imported_features
        features = load_paired_features(self.feature_directory, self.slide, expected.patch_um)
        features.spec.validate_match(expected, features.file.path, "the model needs")
        return features

    @override
    def has_bag(self, config: ModelConfig) -> bool:
        """Return whether a patch of the feature file can be scored."""
        return bool(len(self._select_boxes(config, use_labels=True)[0]))

    @override
    def build_bag(
        self, configs: Sequence[ModelConfig], *, training: bool = False, use_labels: bool = True
    ) -> Bag | None:
        """Return the scorable patches of the feature file with their cells; None if it has none."""
        config = configs[0]
        indices, patches = self._select_boxes(config, use_labels)
        if not len(indices):
            return None
        origins_um = self._features.origins_um[indices]
        size_um = self._features.size_um
        bounds_um = np.reshape(self.region_um.bounds, (2, 2))
        boxes_um = np.hstack([(origins_um + shift).clip(*bounds_um) for shift in (0, size_um)])
        bag = Bag(
            patches,
            float(self.slide.mpp.max()),
            self._measure_squares(patches.coordinates, config.detail_mpp),
            {IMAGE_EMBEDDING: self._features.file.embeddings[indices]},
            boxes_um=boxes_um,
        )
        return add_context_embeddings(bag, origins_um / size_um) if config.use_context else bag

    def _select_boxes(
        self, config: ModelConfig, use_labels: bool
    ) -> tuple[NDArray[np.int64], Patches]:
        """Return the row indices of the file's scorable patches, and those patches."""
        origins_um = self._features.origins_um  # First: an invalid file fails before segmentation.
        size_um = self._features.size_um
        centres_um = origins_um + size_um / 2
        is_scorable = ((centres_um >= 0) & (centres_um < self.slide.size_um)).all(1)
        if config.requires_cells:
            type_count = len(self.cell_models.cell_classifier.cell_types)
            has_same_types = use_labels and type_count == len(self.cell_types)
            cells = self.patches if has_same_types else self._build_patches(type_count, use_labels)
            patches = regroup_cells(cells, origins_um, size_um)
            min_cell_count = max(round(MIN_CELLS * size_um.prod() / PATCH_UM**2), 1)
            is_scorable &= patches.type_counts.sum(1) >= min_cell_count
        else:
            patches = create_empty_patches(locate_centres(origins_um, size_um))
            is_scorable &= shapely.contains_xy(self.region_um, centres_um)
        is_scorable &= find_scorable_patches(
            origins_um / size_um, self.slide.size_um, self._collect_artefact_runs(), size_um
        )
        indices = np.flatnonzero(is_scorable)
        return indices, patches.take(indices)

    def _measure_squares(self, coordinates: NDArray[np.int64], mpp: float) -> PatchStatistics:
        """Return the colour and sharpness of the grid squares at the (P, 2) `coordinates`."""
        keys, square_indices = np.unique(coordinates[:, ::-1], axis=0, return_inverse=True)
        bag = extract_bag(
            self.slide,
            create_empty_patches(keys[:, ::-1]),
            ExtractionPlan(mpp, embeddings={}),
            "cpu",
            self.cache.get,
            partial(self.progress, Stage.PATCH_ENCODING),
        )
        assert bag.statistics
        return replace(bag.statistics, values=bag.statistics.values[square_indices])


def get_feature_digest(analysis: SlideAnalysis) -> str | None:
    """Return the digest of the analysis's feature file; None if its model imports no features.

    Raises QulymphError if the slide has no feature file.
    """
    if not isinstance(analysis, ImportedFeatureAnalysis):
        return None
    path = require_feature_path(analysis.feature_directory, analysis.slide.path)
    return digest_contents([path])[0]
