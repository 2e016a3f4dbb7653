"""The frozen image encoder."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from qulymph.cells.table import CellTable
from qulymph.errors import QulymphError
from qulymph.features.encoders.weights import (
    LOCAL_PREFIX,
    fetch_weights,
    register_local_encoder,
    resolve_encoder_name,
)
from qulymph.filesystem import compute_file_digest
from qulymph.runtime.inference import load_network
from qulymph.slides.padded_tile import PaddedTile
from qulymph.slides.tiling import ANALYSIS_MPP

if TYPE_CHECKING:
    from torch.nn import Module

DEFAULT_ENCODER = "timm/resnet18.a1_in1k"
CELL_ENCODER = "timm/resnet34.a1_in1k"
CROP_PX = 64
_CELL_ENCODER_WIDTH = 512
_CROP_BATCH_SIZE = 64


@dataclass(frozen=True)
class Encoder:
    """A pretrained network, identified by the digest of its weights."""

    hub_id: str
    weights_digest: str
    textures: bool = False
    """Whether embeddings are channel statistics of the early stages, instead of the last layer."""
    licence: str = "apache-2.0"

    def __post_init__(self) -> None:
        """Validate the ID and digest: they become path components and may be untrusted."""
        is_valid_id = re.fullmatch(rf"{LOCAL_PREFIX}[^/]+|[\w.-]+/[\w.-]+", self.hub_id)
        if not is_valid_id or not self.weights_digest.isalnum():
            raise ValueError(f"the encoder '{self.hub_id}' has no valid name")

    @classmethod
    def fetch(cls, name: str | Path = DEFAULT_ENCODER, textures: bool = False) -> Self:
        """Download an encoder if necessary. See `resolve_encoder_name` for the forms of `name`."""
        if name in (DEFAULT_ENCODER, CELL_ENCODER):  # Avoids the slow import of timm.
            return cls(str(name), compute_file_digest(fetch_weights(str(name))), textures)
        hub_id, licence = resolve_encoder_name(name)
        if hub_id.startswith(LOCAL_PREFIX):
            weights_digest = register_local_encoder(Path(name))
        else:
            weights_digest = compute_file_digest(fetch_weights(hub_id))
        return cls(hub_id, weights_digest, textures, licence)

    @property
    def key(self) -> str:
        """The cache key of this encoder's embeddings."""
        return f"{self.weights_digest}-textures" if self.textures else self.weights_digest

    @property
    def title(self) -> str:
        """The architecture's name for display, such as 'resnet18'."""
        return self.hub_id.rpartition("/")[2].partition(".")[0]

    def __str__(self) -> str:
        return f"{self.hub_id} (licence: {self.licence})"

    def build(self) -> Module:
        """Return the torch module, after verifying the weights against `weights_digest`."""
        from qulymph.features.encoders.network import build_network

        weights_path = fetch_weights(self.hub_id, self.weights_digest)
        if compute_file_digest(weights_path) != self.weights_digest:
            raise QulymphError(
                f"{weights_path} is not the copy of {self.hub_id} that the model was trained with; "
                "restore that copy or train the model again."
            )
        return build_network(self.hub_id, weights_path, self.textures)

    def embed_images(self, rgb: NDArray[np.uint8], device: str) -> NDArray[np.float16]:
        """Return (N, D) embeddings of (N, S, S, 3) square RGB images."""
        size_px = rgb.shape[1]
        network = load_network(self.build, f"{self.key}-{size_px}", device, size_px)
        return network(rgb)[0].astype(np.float16)

    def embed_crops(
        self, rgb: NDArray[np.uint8], centres_px: NDArray[Any], device: str
    ) -> NDArray[np.float16]:
        """Return (N, 512) embeddings of the `CROP_PX` squares of `rgb` at (N, 2) x, y centres."""
        margin = (CROP_PX // 2, CROP_PX // 2)
        padded = np.pad(rgb, [margin, margin, (0, 0)], "reflect")
        crops = [padded[y : y + CROP_PX, x : x + CROP_PX] for x, y in centres_px.astype(int)]
        batches = [
            self.embed_images(np.stack(crops[start : start + _CROP_BATCH_SIZE]), device)
            for start in range(0, len(crops), _CROP_BATCH_SIZE)
        ]
        return np.vstack([np.zeros((0, _CELL_ENCODER_WIDTH), np.float16), *batches])

    def embed_cells(self, tile: PaddedTile, cells: CellTable, device: str) -> NDArray[np.float16]:
        """Return (N, 512) embeddings of the 32 µm square around each of the `cells` in `tile`."""
        centres_px = cells.centres_um / ANALYSIS_MPP - tile.origin_px
        return self.embed_crops(tile.rgb, centres_px, device)
