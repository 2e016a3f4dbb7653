"""A pretrained timm or transformers network, wrapped with its preprocessing and pooling."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.errors import QulymphError
from qulymph.features.encoders.loaders import INPUT_SIZE_PX, Normalisation, TransformersLoader
from qulymph.features.encoders.registry import Pooling, find_encoder_spec

_MAX_TEXTURE_STRIDE = 8


class EncoderNetwork(nn.Module):
    """An image encoder with uint8 input. Images are resized to `input_size` if it is given."""

    def __init__(
        self,
        network: Any,
        normalisation: Normalisation,
        pooling: Pooling,
        input_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.pooling = pooling
        self.input_size = input_size
        self.mean = nn.Buffer(255 * torch.tensor(normalisation.mean).view(1, 3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(normalisation.std).view(1, 3, 1, 1))

    @classmethod
    def from_timm_model(cls, network: Any, pooling: Pooling) -> Self:
        """Wrap `network` with the preprocessing in its `pretrained_cfg`."""
        config = network.pretrained_cfg
        input_size = config["input_size"][1:] if config.get("fixed_input_size") else None
        return cls(network, Normalisation(config["mean"], config["std"]), pooling, input_size)

    def forward(self, rgb: Tensor) -> tuple[Tensor]:
        """Map (N, H, W, 3) uint8 RGB images to a 1-tuple of (N, D) embeddings."""
        pixels = (rgb.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if self.input_size and list(pixels.shape[2:]) != list(self.input_size):
            pixels = F.interpolate(pixels, self.input_size, mode="bicubic")
        if self.pooling is Pooling.DEFAULT:
            return (self.network(pixels),)
        if self.pooling is Pooling.TEXTURE:
            return (self._pool_feature_maps(pixels),)
        return (self._pool_tokens(pixels),)

    def _pool_feature_maps(self, pixels: Tensor) -> Tensor:
        is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        statistics = []
        for stage_output in self.network(pixels):
            feature_maps = stage_output.permute(0, 3, 1, 2) if is_channels_last else stage_output
            mean = feature_maps.mean((2, 3), keepdim=True)
            variance = ((feature_maps - mean) ** 2).mean((2, 3))
            statistics += [mean[:, :, 0, 0], (variance + 1e-8).sqrt()]
        return torch.cat(statistics, 1)

    def _pool_tokens(self, pixels: Tensor) -> Tensor:
        if hasattr(self.network, "forward_features"):  # timm
            tokens = self.network.forward_features(pixels)
            prefix_token_count = self.network.num_prefix_tokens
        else:  # transformers
            tokens = self.network(pixels, return_dict=False)[0]
            prefix_token_count = 1 + getattr(self.network.config, "num_register_tokens", 0)
        pooled = [tokens[:, 0]]
        if self.pooling is Pooling.CLASS_AND_PATCH_MEAN:
            pooled.append(tokens[:, prefix_token_count:].mean(1))
        return torch.cat(pooled, 1)


def _load_timm_model(name: str, textures: bool, **options: Any) -> EncoderNetwork:
    # The complete model is loaded first: timm ignores missing weights when it builds a part.
    network: Any = timm.create_model(name, pretrained=True, **options)
    if not textures:
        network.reset_classifier(0)
        return EncoderNetwork.from_timm_model(network, Pooling.DEFAULT)
    with torch.device("meta"):
        strides = timm.create_model(name, features_only=True).feature_info.reduction()  # type: ignore[union-attr, operator]
    early_stages = [index for index, stride in enumerate(strides) if stride <= _MAX_TEXTURE_STRIDE]
    if early_stages:
        options["out_indices"] = early_stages
    network = timm.create_model(name, pretrained=True, features_only=True, **options)
    return EncoderNetwork.from_timm_model(network, Pooling.TEXTURE)


def _load_encoder_network(hub_id: str, weights_path: Path, textures: bool) -> EncoderNetwork:
    input_size = (INPUT_SIZE_PX, INPUT_SIZE_PX)
    if spec := find_encoder_spec(hub_id):
        network = spec.loader.load_network(weights_path)
        return EncoderNetwork(network, Normalisation(spec.mean, spec.std), spec.pooling, input_size)
    if hub_id.startswith("timm/"):
        overlay = {"file": str(weights_path)}
        name = hub_id.removeprefix("timm/")
        return _load_timm_model(name, textures, pretrained_cfg_overlay=overlay)
    # Only timm writes this key; transformers writes "architectures".
    if "architecture" in json.loads(weights_path.with_name("config.json").read_bytes()):
        return _load_timm_model(f"local-dir:{weights_path.parent}", textures)
    loader = TransformersLoader()
    network = loader.load_network(weights_path)
    normalisation = loader.read_normalisation(weights_path)
    return EncoderNetwork(network, normalisation, Pooling.CLASS_TOKEN, input_size)


def build_network(hub_id: str, weights_path: Path, textures: bool) -> EncoderNetwork:
    """Return the encoder `hub_id` in evaluation mode, with exactly the weights in `weights_path`.

    `textures` selects `Pooling.TEXTURE` for a timm model that is not in `ENCODERS`.
    """
    try:
        return _load_encoder_network(hub_id, weights_path, textures).eval()
    except QulymphError:
        raise
    except Exception as error:  # Both libraries raise many exception types for mismatched files.
        reason = " ".join(str(error).split())[:200]
        raise QulymphError(
            f"{weights_path} cannot be loaded as {hub_id} ({type(error).__name__}: {reason}); "
            "download it again, or choose another network."
        ) from error
