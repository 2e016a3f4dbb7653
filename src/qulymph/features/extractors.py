"""Feature extractors, which compute a subtype model's inputs from the pixels of each patch."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.features.encoders.encoder import Encoder
from qulymph.features.scorable import get_window_origins
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import PATCH_UM

PATCH_PX = 224
FINEST_DETAIL_MPP = PATCH_UM / PATCH_PX
MAX_REGION_COUNT = 16
REGION_MAP_PX = 32
_REGION_MERGE_DISTANCE = 0.05
"""Adjacent superpixels are merged if their mean RGB colours, on a scale of 0-1, are closer."""
# The statistics of a typical H&E patch in CIELAB.
_REFERENCE_LAB_MEAN = np.array([55, 25, -20])
_REFERENCE_LAB_STD = np.array([15, 6, 6])

type Images = NDArray[np.uint8]
type Arrays = dict[str, NDArray[Any]]


def read_patches(slide: Slide, coordinates: NDArray[np.int64], detail_mpp: float) -> Images:
    """Return (P, S, S, 3) RGB images, at about `detail_mpp`, of the patches at `coordinates`."""
    size_px = round(PATCH_UM / detail_mpp)
    mpp = PATCH_UM / size_px
    origins_px = get_window_origins(coordinates, slide.size_um) / mpp
    if size_px < PATCH_PX:  # Subpixel origins would blur some patches more than others.
        origins_px = origins_px.round()
    return np.stack([slide.read_region(x, y, size_px, size_px, mpp) for x, y in origins_px])


def _resize_images(images: Images, size_px: int) -> Images:
    interpolation = cv2.INTER_AREA if size_px < images.shape[1] else cv2.INTER_CUBIC
    size = (size_px, size_px)
    return np.array([cv2.resize(rgb, size, interpolation=interpolation) for rgb in images])


def normalise_colours(rgb: Images) -> Images:
    """Apply Reinhard normalisation to one (H, W, 3) image: a fixed mean and SD in CIELAB."""
    lab = cv2.cvtColor(rgb / np.float32(255), cv2.COLOR_RGB2Lab)
    mean, std = map(np.ravel, cv2.meanStdDev(lab))
    gain = _REFERENCE_LAB_STD / (std + 0.5)
    lab = cv2.transform(lab, np.c_[np.diag(gain), _REFERENCE_LAB_MEAN - gain * mean])
    return np.asarray(cv2.convertScaleAbs(cv2.cvtColor(lab, cv2.COLOR_Lab2RGB), alpha=255))


def augment_patch(rgb: Images, rng: np.random.Generator, restain: bool) -> Images:
    """Rotate and flip one (S, S, 3) image; with `restain`, also jitter stain intensity and hue."""
    if restain:
        density = -np.log((np.arange(256)[:, None, None] + 1) / 256)
        density = density * rng.lognormal(0, 0.15) * rng.lognormal(0, 0.08, 3)
        lookup_table = (256 * np.exp(-density - rng.normal(0, 0.05, 3)) - 0.5).clip(0, 255)
        rgb = np.asarray(cv2.LUT(rgb, lookup_table.astype(np.uint8)))
    rotated = np.rot90(rgb, int(rng.integers(4)))
    row_step = rng.choice([-1, 1])
    return np.ascontiguousarray(rotated[::row_step])


def compute_region_adjacency(region_map: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return the square adjacency matrix, of `MAX_REGION_COUNT` rows, of a 2D label image."""
    adjacency = np.zeros((MAX_REGION_COUNT, MAX_REGION_COUNT), bool)
    adjacency[region_map[1:], region_map[:-1]] = True
    adjacency[region_map[:, 1:], region_map[:, :-1]] = True
    return np.asarray((adjacency | adjacency.T) & ~np.eye(MAX_REGION_COUNT, dtype=bool))


class FeatureExtractor(Protocol):
    """A frozen dataclass that computes features of patches. Its `repr` is their cache key."""

    def extract(self, images: Images, device: str) -> Arrays:
        """Return named arrays with one row for each of the (P, S, S, 3) RGB `images`."""


class PatchTransform(Enum):
    """The transformation of a patch before it is embedded."""

    NONE = auto()
    NORMALISE = auto()
    ROTATE = auto()
    ROTATE_AND_RESTAIN = auto()


@dataclass(frozen=True)
class EmbeddingExtractor:
    """Embeddings by a frozen encoder."""

    encoder: Encoder
    size_px: int = PATCH_PX
    transform: PatchTransform = PatchTransform.NONE

    def extract(self, images: Images, device: str) -> Arrays:
        """Return the (P, D) `embeddings` of the transformed and resized `images`."""
        if self.transform is PatchTransform.NORMALISE:
            images = np.stack([normalise_colours(rgb) for rgb in images])
        elif self.transform is not PatchTransform.NONE:
            restain = self.transform is PatchTransform.ROTATE_AND_RESTAIN
            # The seed depends only on the pixels, so the embedding can be cached.
            images = np.stack(
                [augment_patch(rgb, np.random.default_rng(rgb.sum()), restain) for rgb in images]
            )
        resized = _resize_images(images, self.size_px)
        return {"embeddings": self.encoder.embed_images(resized, device)}


@dataclass(frozen=True)
class PixelExtractor:
    """Resized images, for a backbone that is fine-tuned."""

    size_px: int

    def extract(self, images: Images, device: str) -> Arrays:
        """Return the (P, size_px, size_px, 3) `pixels`."""
        return {"pixels": _resize_images(images, self.size_px)}


@dataclass(frozen=True)
class StatisticsExtractor:
    """Colour and sharpness, for out-of-distribution detection and the colour baseline."""

    def extract(self, images: Images, device: str) -> Arrays:
        """Return the (P, 7) `values` of a `PatchStatistics`."""
        rows = []
        for rgb in images:
            grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)
            # The finest level is blurred too: sensor noise and compression depend on the scanner.
            fine, middle, coarse = (
                cv2.GaussianBlur(grey, (0, 0), sigma) for sigma in (0.8, 1.6, 5)
            )
            sharpness = np.log(((fine - middle).std() + 0.1) / ((middle - coarse).std() + 0.1))
            rows.append([*np.ravel(cv2.meanStdDev(rgb)) / 255, sharpness])
        return {"values": np.array(rows, np.float32)}


@dataclass(frozen=True)
class TissueGraphExtractor:
    """HACT-Net's tissue regions: SLIC superpixels, merged where their colours are similar."""

    encoder: Encoder

    def extract(self, images: Images, device: str) -> Arrays:
        """Return the `region_features` and `region_map` of a `TissueGraph`."""
        regions = [self._segment_patch(normalise_colours(rgb), device) for rgb in images]
        region_features, region_maps = zip(*regions, strict=True)
        return {"region_features": np.stack(region_features), "region_map": np.stack(region_maps)}

    def _segment_patch(
        self, rgb: Images, device: str
    ) -> tuple[NDArray[np.float16], NDArray[np.uint8]]:
        """Return each region's mean superpixel embedding, and the label image of the regions."""
        from scipy import ndimage
        from scipy.sparse.csgraph import connected_components
        from skimage.segmentation import slic

        thumbnail = _resize_images(rgb[None], REGION_MAP_PX)[0] / 255
        superpixels = slic(thumbnail, MAX_REGION_COUNT, compactness=20, start_label=0)
        superpixels = superpixels.clip(max=MAX_REGION_COUNT - 1)
        labels = np.arange(superpixels.max() + 1)
        colours = np.array([thumbnail[superpixels == label].mean(0) for label in labels])
        is_similar = np.linalg.norm(colours[:, None] - colours, axis=2) < _REGION_MERGE_DISTANCE
        is_adjacent = compute_region_adjacency(superpixels)[np.ix_(labels, labels)]
        region_indices = connected_components(is_similar & is_adjacent)[1]

        centres = np.array(ndimage.center_of_mass(superpixels + 1, superpixels, labels))
        centres_px = (centres[:, ::-1] + 0.5) * len(rgb) / REGION_MAP_PX
        embeddings = self.encoder.embed_crops(rgb, centres_px, device)
        membership = region_indices == np.arange(MAX_REGION_COUNT)[:, None]
        region_features = membership / membership.sum(1, keepdims=True).clip(1) @ embeddings
        return region_features.astype(np.float16), region_indices[superpixels].astype(np.uint8)
