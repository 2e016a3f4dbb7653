"""Segmentation with HoVer-Net, the paper's segmenter, from a checkpoint that the user supplies."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.cells.measurements import Instances, measure_cells
from qulymph.cells.segmenters.contours import trace_contours
from qulymph.cells.segmenters.registry import SEGMENTERS
from qulymph.cells.segmenters.unet import SHIPPED_WEIGHTS, UnetSegmenter
from qulymph.cells.table import CellTable
from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest, compute_file_digest, require_file
from qulymph.runtime.inference import load_network
from qulymph.slides.padded_tile import PaddedTile
from qulymph.slides.tiling import ANALYSIS_MPP

if TYPE_CHECKING:
    from torch.nn import Module

INPUT_PX = 270
OUTPUT_PX = 80
_HOVERNET_MPP = ANALYSIS_MPP / 2
_MIN_AREA_PX = 10


def _remove_small_instances(labels: NDArray[np.integer]) -> NDArray[np.int32]:
    """Remove instances under `_MIN_AREA_PX`, and relabel the others consecutively from 1."""
    is_retained = np.bincount(labels.ravel()) >= _MIN_AREA_PX
    is_retained[0] = False
    new_labels = np.where(is_retained, is_retained.cumsum(), 0)
    return np.asarray(new_labels[labels], np.int32)


def _compute_boundary_strength(distance_map: NDArray[np.float32], dx: int, dy: int) -> np.ndarray:
    """Return the negated Sobel derivative of order (`dx`, `dy`), scaled to the range 0 to 1."""
    gradient = cv2.Sobel(distance_map, cv2.CV_64F, dx, dy, ksize=21)
    return np.asarray((gradient.max() - gradient) / (np.ptp(gradient) or 1))


def split_by_gradients(maps: NDArray[np.float32]) -> NDArray[np.int32]:
    """Return (H, W) instance labels from HoVer-Net's (3, H, W) maps, by the paper's watershed.

    Nuclei are separated where the horizontal or vertical distance map decreases sharply.
    """
    from scipy import ndimage
    from skimage.segmentation import watershed

    logits, horizontal_map, vertical_map = maps
    is_foreground = _remove_small_instances(ndimage.label(logits >= 0)[0]) > 0
    boundary_strength = np.maximum(
        _compute_boundary_strength(horizontal_map, dx=1, dy=0),
        _compute_boundary_strength(vertical_map, dx=0, dy=1),
    )
    seeds = ndimage.binary_fill_holes(is_foreground & (boundary_strength < 0.4)).astype(np.uint8)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
    seeds = cv2.morphologyEx(seeds, cv2.MORPH_OPEN, kernel)
    markers = _remove_small_instances(ndimage.label(seeds)[0])
    elevation = cv2.GaussianBlur((boundary_strength - 1) * is_foreground, (3, 3), 0)
    return _remove_small_instances(watershed(elevation, markers, mask=is_foreground))


class HoverNetSegmenter:
    """Implements `Segmenter`. HoVer-Net gives the polygons, and a U-Net gives their features."""

    name = "hovernet"

    def __init__(self, checkpoint: Path, unet_weights: Path, device: str) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self._unet = UnetSegmenter(unet_weights, device)

    @classmethod
    def from_weights(cls, weights: Path | None, device: str) -> Self:
        """Create a segmenter from the HoVer-Net checkpoint `weights`, which is validated."""
        if weights is None:
            raise QulymphError("HoVer-Net's weights do not ship; give them with --weights FILE.")
        require_file(weights)
        segmenter = cls(weights, SHIPPED_WEIGHTS, device)
        segmenter.build_hovernet()
        return segmenter

    @classmethod
    def load(cls, files: Sequence[Path], device: str) -> Self:
        """Create a segmenter from the two files that `save` returned."""
        unet_weights, checkpoint = files
        return cls(checkpoint, unet_weights, device)

    def save(self) -> dict[str, bytes]:
        """Return the U-Net's weights file, and the checkpoint converted to safetensors."""
        from safetensors.torch import save

        from qulymph.models.hovernet import read_checkpoint

        unet_file_name, checkpoint_file_name = SEGMENTERS[self.name].weight_files
        tensors = read_checkpoint(self.checkpoint)
        contiguous_tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        return {
            unet_file_name: self._unet.weights.read_bytes(),
            checkpoint_file_name: save(contiguous_tensors),
        }

    @cached_property
    def _checkpoint_digest(self) -> str:
        return compute_file_digest(self.checkpoint)

    @property
    def identity(self) -> str:
        """The name of the segmenter and the digest of its checkpoint."""
        return f"{self.name} {self._checkpoint_digest}"

    @cached_property
    def cache_key(self) -> str:
        """A digest of the checkpoint and of the U-Net's cache key."""
        return compute_digest(self._unet.cache_key, self._checkpoint_digest)

    def build_hovernet(self) -> Module:
        """Return the torch module, after validating the checkpoint's shapes on the meta device."""
        import torch

        from qulymph.models.hovernet import HoverNetwork, read_checkpoint

        try:
            tensors = read_checkpoint(self.checkpoint)
            meta_tensors = {name: tensor.to("meta") for name, tensor in tensors.items()}
            meta_input = torch.empty(1, INPUT_PX, INPUT_PX, 3, device="meta")
            (maps,) = HoverNetwork(meta_tensors)(meta_input)
            if maps.shape != (1, 3, OUTPUT_PX, OUTPUT_PX):
                raise ValueError(f"unexpected output shape {tuple(maps.shape)}")
        except Exception as error:  # torch raises many exception types for an invalid file.
            raise QulymphError(
                f"{self.checkpoint} is not a HoVer-Net checkpoint of the original mode that holds "
                f"only weights ({type(error).__name__}); give the CoNSeP one."
            ) from error
        return HoverNetwork(tensors)

    def segment_tile(self, padded_tile: PaddedTile) -> CellTable:
        """Return the nuclei whose centres lie in `padded_tile.tile`, in slide microns."""
        feature_map = self.compute_feature_map(padded_tile)
        cells = measure_cells(padded_tile, self._extract_instances(padded_tile), feature_map)
        return cells.select(padded_tile.tile.contains_points(cells.centres_um))

    def compute_feature_map(self, padded_tile: PaddedTile) -> NDArray[np.float32]:
        """Return the U-Net's (F, H/k, W/k) features."""
        return self._unet.compute_feature_map(padded_tile)

    def get_coarse_probabilities(self, cells: CellTable) -> NDArray[np.float16] | None:
        """Return the U-Net's coarse type probabilities, if it has any."""
        return self._unet.get_coarse_probabilities(cells)

    def _predict_maps(self, padded_tile: PaddedTile) -> NDArray[np.float32]:
        """Return (3, 2H, 2W) maps at 0.25 µm/px.

        The windows have the published size, because the network was trained with their padding.
        """
        network = load_network(self.build_hovernet, self._checkpoint_digest, self.device, INPUT_PX)
        width, height = np.ceil(2 * padded_tile.valid_size_px).astype(int).tolist()
        maps = np.zeros((3, height + OUTPUT_PX, width + OUTPUT_PX), np.float32)
        left, top = 2 * padded_tile.origin_px - (INPUT_PX - OUTPUT_PX) // 2
        slide = padded_tile.slide
        for y, x in product(range(0, height, OUTPUT_PX), range(0, width, OUTPUT_PX)):
            rgb = slide.read_region(left + x, top + y, INPUT_PX, INPUT_PX, _HOVERNET_MPP)
            maps[:, y : y + OUTPUT_PX, x : x + OUTPUT_PX] = network(rgb[None])[0][0]
        return np.ascontiguousarray(maps[:, :height, :width])

    def _extract_instances(self, padded_tile: PaddedTile) -> Instances:
        """Segment at 0.25 µm/px, and scale the instances to the tile's pixels."""
        maps = self._predict_maps(padded_tile)
        labels = split_by_gradients(maps)
        width, height = 2 * padded_tile.valid_size_px
        count = int(labels.max())
        centres, vertices, offsets = trace_contours(labels, count, maps[0], width, height)
        downsampled = labels[::2, ::2]
        tile_labels = np.zeros(padded_tile.rgb.shape[:2], np.int32)
        tile_labels[: downsampled.shape[0], : downsampled.shape[1]] = downsampled
        return Instances(tile_labels, centres / 2, vertices / np.float32(2), offsets)
