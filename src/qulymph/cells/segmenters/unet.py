"""The default segmenter: a student network, or the U-Net that older models and projects hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from qulymph.cells.measurements import Instances, measure_cells
from qulymph.cells.segmenters.contours import trace_contours
from qulymph.cells.segmenters.instances import label_instances
from qulymph.cells.segmenters.registry import DEFAULT_SEGMENTER, SEGMENTERS
from qulymph.cells.segmenters.settings import UnetSettings
from qulymph.cells.table import CellTable
from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest, compute_file_digest, require_file
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.runtime.inference import Network, load_network
from qulymph.slides.padded_tile import PaddedTile
from qulymph.slides.tiling import ANALYSIS_MPP

if TYPE_CHECKING:
    from torch.nn import Module

SHIPPED_WEIGHTS = Path(__file__).parents[1] / "student.safetensors"
LEGACY_WEIGHTS = Path(__file__).parents[1] / "nuclei.safetensors"
"""The default up to version 0.5, with which a workspace of that time keeps its results."""

# Increment this whenever the output of `segment_tile` changes, to invalidate cached tiles.
_REVISION = 2
_NETWORK_STRIDE_PX = 16
_FEATURE_STRIDE_PX = 4
_MAX_UPSCALE_FACTOR = 4

type FloatArray = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class UnetSegmenter:
    """Implements `Segmenter` with centre voting on a U-Net's maps. `weights` is read on demand."""

    name: ClassVar[str] = DEFAULT_SEGMENTER

    weights: Path = SHIPPED_WEIGHTS
    device: str = "cpu"

    @classmethod
    def from_weights(cls, weights: Path | None, device: str) -> Self:
        """Create a segmenter from a user's `weights`, which are validated, or the shipped ones."""
        if weights is None:
            return cls(device=device)
        require_file(weights)
        segmenter = cls(weights, device)
        segmenter.build_network()
        return segmenter

    @classmethod
    def load(cls, files: Sequence[Path], device: str) -> Self:
        """Create a segmenter from the one file that `save` returned."""
        (weights,) = files
        return cls(weights, device)

    def save(self) -> dict[str, bytes]:
        """Return the unmodified weights file under its name in a model."""
        (file_name,) = SEGMENTERS[self.name].weight_files
        return {file_name: self.weights.read_bytes()}

    @cached_property
    def identity(self) -> str:
        """The digest of the weights file."""
        return compute_file_digest(self.weights)

    @cached_property
    def cache_key(self) -> str:
        """A digest of the weights and the revision of the postprocessing."""
        return compute_digest(self.identity, _REVISION)

    @cached_property
    def settings(self) -> UnetSettings:
        """The settings in the metadata of the weights file."""
        with safe_open(self.weights, "numpy") as file:
            metadata = file.metadata() or {}
        settings = UnetSettings.from_json(metadata.get("settings", "{}"))
        if not 0 < settings.upscale_factor <= _MAX_UPSCALE_FACTOR:
            raise QulymphError(
                f"{self.weights} has an upscale factor of {settings.upscale_factor}; "
                f"it must be above 0 and at most {_MAX_UPSCALE_FACTOR}."
            )
        return settings

    def build_network(self) -> Module:
        """Return the torch module, which converts RGB bytes (N, H, W, 3) to maps and features."""
        from safetensors.torch import load_file

        from qulymph.models.student import InferenceNetwork, StudentNetwork
        from qulymph.models.unet import NucleusUnet

        try:
            if self.settings.architecture:
                student = StudentNetwork(self.settings.architecture)
                student.load_state_dict(load_file(self.weights))
                return InferenceNetwork(student)
            unet = NucleusUnet()
            unet.load_stored_weights(load_file(self.weights))
            unet.enable_clamping()
            return unet
        except (SafetensorError, RuntimeError, KeyError, TypeError, ValueError) as error:
            raise QulymphError(
                f"{self.weights} holds no weights of qulymph's segmenter; give a file that "
                "'train-segmenter' wrote, or add --segmenter hovernet for a HoVer-Net checkpoint."
            ) from error

    def segment_tile(self, padded_tile: PaddedTile) -> CellTable:
        """Return the nuclei whose centres lie in `padded_tile.tile`, in slide microns."""
        maps, feature_map = self.predict_maps(padded_tile)
        cells = measure_cells(padded_tile, self.extract_instances(padded_tile, maps), feature_map)
        return cells.select(padded_tile.tile.contains_points(cells.centres_um))

    def compute_feature_map(self, padded_tile: PaddedTile) -> FloatArray:
        """Return the decoder's (F, H/k, W/k) features."""
        _, feature_map = self.predict_maps(padded_tile)
        return feature_map

    def get_coarse_probabilities(self, cells: CellTable) -> NDArray[np.float16] | None:
        """Return (N, len(COARSE_TYPES)) for a student's `cells`; None for `NucleusUnet`."""
        if not self.settings.architecture:
            return None
        return cells.features[:, -len(COARSE_TYPES) :]

    def predict_maps(self, padded_tile: PaddedTile) -> tuple[FloatArray, FloatArray]:
        """Return the (4, H, W) maps in the tile's pixels, and the (F, H/k, W/k) features."""
        network = load_network(self.build_network, self.identity, self.device, quantise=True)
        if self.settings.architecture:
            return self._run_student(network, padded_tile)
        return self._run_unet(network, padded_tile)

    def extract_instances(self, padded_tile: PaddedTile, maps: FloatArray) -> Instances:
        """Label and trace the nuclei in `maps`, which is masked in place outside the slide."""
        width, height = padded_tile.valid_size_px
        maps[0, int(np.ceil(height)) :] = -np.inf
        maps[0, :, int(np.ceil(width)) :] = -np.inf
        labels, count = label_instances(maps, self.settings)
        logits = maps[0] - np.float32(self.settings.logit_threshold)
        return Instances(labels, *trace_contours(labels, count, logits, width, height))

    def _run_student(
        self, network: Network, padded_tile: PaddedTile
    ) -> tuple[FloatArray, FloatArray]:
        height, width = padded_tile.rgb.shape[:2]
        # Pad to the network's stride in slide coordinates, so that a pixel has the same phase in
        # every tile.
        left, top = (padded_tile.origin_px % _NETWORK_STRIDE_PX).tolist()
        bottom = -(top + height) % _NETWORK_STRIDE_PX
        right = -(left + width) % _NETWORK_STRIDE_PX
        rgb = cv2.copyMakeBorder(padded_tile.rgb, top, bottom, left, right, cv2.BORDER_REFLECT)
        (maps,), (feature_map,) = network(np.asarray(rgb, np.uint8)[None])
        feature_rows = slice(top // _FEATURE_STRIDE_PX, (top + height) // _FEATURE_STRIDE_PX)
        feature_columns = slice(left // _FEATURE_STRIDE_PX, (left + width) // _FEATURE_STRIDE_PX)
        return (
            maps[:, top : top + height, left : left + width],
            feature_map[:, feature_rows, feature_columns],
        )

    def _run_unet(self, network: Network, padded_tile: PaddedTile) -> tuple[FloatArray, FloatArray]:
        """Run `NucleusUnet` on stain-normalised, upscaled pixels, and resize its maps back."""
        upscale_factor = self.settings.upscale_factor
        tile_height, tile_width = padded_tile.rgb.shape[:2]
        width = round(tile_width * upscale_factor)
        height = round(tile_height * upscale_factor)
        normalised = self.settings.normalise_stain(padded_tile.rgb, ANALYSIS_MPP)
        rgb = cv2.resize(normalised, (width, height), interpolation=cv2.INTER_CUBIC)
        bottom = -height % _NETWORK_STRIDE_PX
        right = -width % _NETWORK_STRIDE_PX
        rgb = cv2.copyMakeBorder(rgb, 0, bottom, 0, right, cv2.BORDER_REFLECT)
        (upscaled_maps,), (feature_map,) = network(np.asarray(rgb, np.uint8)[None])
        maps = np.empty((4, tile_height, tile_width), np.float32)
        for source, destination in zip(upscaled_maps, maps, strict=True):
            cv2.resize(source[:height, :width], (tile_width, tile_height), destination)
        maps[2:] /= upscale_factor  # The centre offsets are in pixels.
        return maps, feature_map[:, : height // _FEATURE_STRIDE_PX, : width // _FEATURE_STRIDE_PX]
