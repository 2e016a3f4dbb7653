"""The bag: all inputs that a subtype model receives for one slide."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from qulymph.features.patches import Patches, concatenate_patches
from qulymph.filesystem import write_atomically

# Keys of `Bag.input_widths`. They are stored in saved models, so their values must not change.
CELL_TYPES_INPUT = "types"
NODE_FEATURES_INPUT = "traits"
REGION_FEATURES_INPUT = "regions"
_REGION_MAP_INPUT = "regions map"
_STATISTICS_INPUT = "look"
_CONTEXT_INPUT = "surroundings"
_PIXELS_INPUT = "pixels"
_MPP_INPUT = "mpp"

_EMBEDDING_KEY_PREFIX = "embedding/"
_CONTEXT_RADIUS = 1.25
"""In patch widths. It exceeds 1 because imported patches need not be aligned exactly."""


class EmbeddingVariant(StrEnum):
    """Which image an embedding describes."""

    PLAIN = auto()
    AUGMENTED = auto()
    """A randomly augmented copy of the patch, for training."""
    CONTEXT = auto()
    """The mean over the patch's 3 x 3 neighbourhood."""


class EmbeddingSpec(NamedTuple):
    """The identity of one embedding matrix in a bag."""

    source: str
    """The name of the expert whose encoder computes it."""
    variant: EmbeddingVariant = EmbeddingVariant.PLAIN

    @property
    def input_name(self) -> str:
        """The embedding's key in `Bag.input_widths`."""
        if self.variant is EmbeddingVariant.CONTEXT:
            return _CONTEXT_INPUT
        if self.variant is EmbeddingVariant.AUGMENTED:
            return f"{self.source} augmented"
        return self.source


IMAGE_EMBEDDING = EmbeddingSpec("image")
CONTEXT_EMBEDDING = EmbeddingSpec("image", EmbeddingVariant.CONTEXT)


@dataclass(frozen=True)
class PatchStatistics:
    """The colour and sharpness of P patches."""

    values: NDArray[np.float32]
    """(P, 7): the columns of `rgb_mean`, `rgb_std` and `sharpness`."""

    @property
    def rgb_mean(self) -> NDArray[np.float32]:
        """(P, 3) channel means, on a scale of 0-1."""
        return self.values[:, :3]

    @property
    def rgb_std(self) -> NDArray[np.float32]:
        """(P, 3) channel standard deviations, on a scale of 0-1."""
        return self.values[:, 3:6]

    @property
    def colour_features(self) -> NDArray[np.float32]:
        """(P, 6): `rgb_mean` followed by `rgb_std`."""
        return self.values[:, :6]

    @property
    def sharpness(self) -> NDArray[np.float32]:
        """(P,) log ratio of high-frequency to mid-frequency contrast."""
        return self.values[:, 6]


@dataclass(frozen=True)
class TissueGraph:
    """The tissue regions of P patches, for HACT-Net."""

    region_features: NDArray[np.float16]
    """(P, MAX_REGION_COUNT, D) embeddings; zero for an unused region index."""
    region_map: NDArray[np.uint8]
    """(P, REGION_MAP_PX, REGION_MAP_PX) region index of each pixel."""


@dataclass(frozen=True)
class BagSource:
    """The origin of a bag, which determines whether a model may report a subtype for it."""

    is_synthetic: bool
    is_photograph: bool
    """Whether the image has no pixel size."""
    core_count: int
    """The number of tissue microarray cores in the analysed region."""
    quality_warnings: tuple[str, ...]
    extraction_key: str
    """A digest of the model configuration and the cell models that the bag was extracted with."""


@dataclass(frozen=True)
class Bag:
    """The P scored patches of a slide, in row-major order. Every array has one row per patch."""

    patches: Patches
    mpp: float = np.nan
    """The larger of the slide's two pixel sizes, in µm."""
    statistics: PatchStatistics | None = None
    """Present in every bag that was extracted from a slide."""
    embeddings: Mapping[EmbeddingSpec, NDArray[Any]] = field(default_factory=dict)
    """(P, D) matrices."""
    tissue_graph: TissueGraph | None = None
    pixels: NDArray[np.uint8] | None = None
    """(P, S, S, 3) RGB images, for fine-tuning."""
    source: BagSource | None = None
    """Set by `SlideAnalysis.extract_bag`. It is not a model input, and `save` omits it."""
    boxes_um: NDArray[np.float64] | None = None
    """(P, 4) left, top, right and bottom of imported features' patches, within the analysed region.
    The patches' `coordinates` are then the grid squares of their centres, and may repeat."""

    def __len__(self) -> int:
        return len(self.patches)

    @property
    def input_widths(self) -> dict[str, int]:
        """The size of each input's last axis, for `ModelConfig.input_widths`."""
        widths = {_MPP_INPUT: 1}
        if self.statistics:
            widths[_STATISTICS_INPUT] = self.statistics.values.shape[-1]
        for spec, embeddings in self.embeddings.items():
            widths[spec.input_name] = embeddings.shape[-1]
        if self.tissue_graph:
            widths[REGION_FEATURES_INPUT] = self.tissue_graph.region_features.shape[-1]
            widths[_REGION_MAP_INPUT] = self.tissue_graph.region_map.shape[-1]
        if self.pixels is not None:
            widths[_PIXELS_INPUT] = self.pixels.shape[-1]
        widths[CELL_TYPES_INPUT] = self.patches.type_counts.shape[1]
        widths[NODE_FEATURES_INPUT] = self.patches.node_features.shape[1]
        return widths

    def take(self, indices: NDArray[np.int64]) -> Bag:
        """Return a copy of the patches at `indices`, with all their features."""
        features = {key: rows[indices] for key, rows in _flatten_features(self).items()}
        bag = _assemble_bag(self.patches.take(indices), self.mpp, features)
        return replace(bag, source=self.source)

    def select_features(
        self,
        embeddings: Iterable[EmbeddingSpec] = (),
        tissue_graph: bool = False,
        pixels: bool = False,
    ) -> Bag:
        """Return the patches with only these features, so that `take` copies no others."""
        return Bag(
            self.patches,
            self.mpp,
            embeddings={spec: self.embeddings[spec] for spec in embeddings},
            tissue_graph=self.tissue_graph if tissue_graph else None,
            pixels=self.pixels if pixels else None,
        )

    def save(self, path: Path) -> None:
        """Write the bag atomically as a safetensors file, which `load_bag` reads."""
        arrays = vars(self.patches) | _flatten_features(self) | {"mpp": np.array([self.mpp])}
        contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        write_atomically(path, safetensors.numpy.save(contiguous))


def _flatten_features(bag: Bag) -> dict[str, NDArray[Any]]:
    """Return the per-patch arrays other than `bag.patches`; the inverse of `_assemble_bag`."""
    features = {
        f"{_EMBEDDING_KEY_PREFIX}{spec.variant}/{spec.source}": embeddings
        for spec, embeddings in bag.embeddings.items()
    }
    if bag.statistics:
        features["statistics"] = bag.statistics.values
    if bag.tissue_graph:
        features["region_features"] = bag.tissue_graph.region_features
        features["region_map"] = bag.tissue_graph.region_map
    if bag.pixels is not None:
        features["pixels"] = bag.pixels
    if bag.boxes_um is not None:
        features["boxes_um"] = bag.boxes_um
    return features


def _assemble_bag(patches: Patches, mpp: float, features: Mapping[str, NDArray[Any]]) -> Bag:
    embeddings = {}
    for key, rows in features.items():
        if key.startswith(_EMBEDDING_KEY_PREFIX):
            _, variant, source = key.split("/", 2)
            embeddings[EmbeddingSpec(source, EmbeddingVariant(variant))] = rows
    statistics = PatchStatistics(features["statistics"]) if "statistics" in features else None
    tissue_graph = None
    if "region_map" in features:
        tissue_graph = TissueGraph(features["region_features"], features["region_map"])
    pixels, boxes_um = features.get("pixels"), features.get("boxes_um")
    return Bag(patches, mpp, statistics, embeddings, tissue_graph, pixels, boxes_um=boxes_um)


def load_bag(path: Path) -> Bag:
    """Read a file from `Bag.save`. It is memory-mapped, so a cohort need not fit in memory."""
    from safetensors.torch import load_file  # The NumPy loader would copy the arrays.

    arrays = {key: tensor.numpy() for key, tensor in load_file(path).items()}
    patches = Patches(*(arrays.pop(column.name) for column in fields(Patches)))
    mpp = float(arrays.pop("mpp")[0])
    return _assemble_bag(patches, mpp, arrays)


def concatenate_bags(bags: Sequence[Bag]) -> Bag:
    """Return the patches of all `bags`, which must have the same features, and the largest mpp."""
    parts = [_flatten_features(bag) for bag in bags]
    features = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    patches = concatenate_patches([bag.patches for bag in bags])
    return _assemble_bag(patches, max(bag.mpp for bag in bags), features)


def sample_patch_indices(
    patch_count: int, max_count: int, rng: np.random.Generator | None = None
) -> NDArray[np.int64]:
    """Return up to `max_count` sorted random indices below `patch_count`; fixed without `rng`."""
    if patch_count <= max_count:
        return np.arange(patch_count)
    rng = rng or np.random.default_rng(0)
    return np.sort(rng.choice(patch_count, max_count, replace=False))


def sample_patches(bag: Bag, max_count: int, rng: np.random.Generator | None = None) -> Bag:
    """Return up to `max_count` random patches in their original order; fixed if `rng` is None."""
    return bag.take(sample_patch_indices(len(bag), max_count, rng))


def add_context_embeddings(bag: Bag, positions: NDArray[np.float64] | None = None) -> Bag:
    """Return `bag` with `CONTEXT_EMBEDDING`, the mean image embedding of each 3 x 3 neighbourhood.

    A neighbourhood is 400 µm wide, about the size of a follicle. `positions` are the patches'
    (P, 2) positions in patch widths, and default to their grid coordinates.
    """
    from scipy.sparse import csr_array
    from scipy.spatial import KDTree

    tree = KDTree(bag.patches.coordinates if positions is None else positions)
    pairs = tree.sparse_distance_matrix(tree, _CONTEXT_RADIUS, p=np.inf, output_type="ndarray")
    adjacency = csr_array((np.ones(len(pairs), np.float32), (pairs["i"], pairs["j"])))
    context = adjacency @ bag.embeddings[IMAGE_EMBEDDING].astype(np.float32)
    context /= adjacency.sum(1)[:, None]
    return replace(
        bag, embeddings={**bag.embeddings, CONTEXT_EMBEDDING: context.astype(np.float16)}
    )
