"""Extraction of a bag from a slide, in cached batches of patches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from qulymph.features.bag import (
    Bag,
    EmbeddingSpec,
    PatchStatistics,
    TissueGraph,
    add_context_embeddings,
)
from qulymph.features.extractors import (
    Arrays,
    EmbeddingExtractor,
    FeatureExtractor,
    PixelExtractor,
    StatisticsExtractor,
    TissueGraphExtractor,
    read_patches,
)
from qulymph.features.patches import Patches
from qulymph.runtime.threads import map_in_threads
from qulymph.slides.slide import Slide

EXTRACTION_REVISION = 1
"""Increment with any change to the output of a `FeatureExtractor`, which is cached."""
_BATCH_COLUMN_COUNT = 8
_STATISTICS_EXTRACTOR = StatisticsExtractor()

type CacheLookup = Callable[[tuple[object, ...], Callable[[], Arrays]], Arrays]
"""Returns the arrays that are cached under a key, calling the function if there are none."""


@dataclass(frozen=True)
class ExtractionPlan:
    """The extractor for each field of a `Bag`. Patch statistics are always extracted."""

    detail_mpp: float
    """The pixel size, in µm, at which patches are read."""
    embeddings: Mapping[EmbeddingSpec, EmbeddingExtractor]
    tissue_graph: TissueGraphExtractor | None = None
    pixels: PixelExtractor | None = None
    use_context: bool = False

    @property
    def extractors(self) -> list[FeatureExtractor]:
        """All extractors that run on each batch."""
        optional = [extractor for extractor in (self.tissue_graph, self.pixels) if extractor]
        return [_STATISTICS_EXTRACTOR, *self.embeddings.values(), *optional]


def _split_into_batches(coordinates: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Split at fixed columns of each row, so adding or removing a patch changes one cache key."""
    batch_coordinates = coordinates // (_BATCH_COLUMN_COUNT, 1)
    return np.split(coordinates, 1 + np.flatnonzero(np.diff(batch_coordinates, axis=0).any(1)))


def extract_bag(
    slide: Slide,
    patches: Patches,
    plan: ExtractionPlan,
    device: str,
    get_cached: CacheLookup,
    on_batch: Callable[[int, int], None],
) -> Bag:
    """Return the bag of `patches`, which must not be empty, with the features in `plan`.

    Pixels are read only for batches that are not cached. `on_batch` is called with the completed
    and the total number of batches.
    """
    extractors = plan.extractors

    def extract_batch(coordinates: NDArray[np.int64]) -> dict[FeatureExtractor, Arrays]:
        read_images = cache(partial(read_patches, slide, coordinates, plan.detail_mpp))

        def run_extractor(extractor: FeatureExtractor) -> Arrays:
            key = "features", EXTRACTION_REVISION, extractor, plan.detail_mpp, coordinates.tolist()
            return get_cached(key, lambda: extractor.extract(read_images(), device))

        return {extractor: run_extractor(extractor) for extractor in extractors}

    # Preallocated, because concatenating the batches would double the peak memory.
    outputs: dict[FeatureExtractor, Arrays] = {extractor: {} for extractor in extractors}
    batches = _split_into_batches(patches.coordinates)
    start = 0
    for batch_index, batch_outputs in enumerate(map_in_threads(extract_batch, batches)):
        end = start + len(batches[batch_index])
        for extractor, arrays in batch_outputs.items():
            for name, rows in arrays.items():
                if batch_index == 0:
                    outputs[extractor][name] = np.empty((len(patches), *rows.shape[1:]), rows.dtype)
                outputs[extractor][name][start:end] = rows
        start = end
        on_batch(batch_index + 1, len(batches))

    bag = Bag(
        patches,
        float(slide.mpp.max()),
        PatchStatistics(**outputs[_STATISTICS_EXTRACTOR]),
        {spec: outputs[extractor]["embeddings"] for spec, extractor in plan.embeddings.items()},
        TissueGraph(**outputs[plan.tissue_graph]) if plan.tissue_graph else None,
        outputs[plan.pixels]["pixels"] if plan.pixels else None,
    )
    return add_context_embeddings(bag) if plan.use_context else bag
