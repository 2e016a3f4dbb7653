"""Loaders of pretrained vision transformers. Each imports its library only when it is called."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qulymph.errors import QulymphError

INPUT_SIZE_PX = 224


class Normalisation(NamedTuple):
    """The per-channel mean and standard deviation of a network's RGB input, on a scale of 0-1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class TimmLoader:
    """Loads a bare checkpoint into a timm architecture."""

    architecture: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `timm.create_model`. The classes SwiGLUPacked and SiLU are given by name."""

    def build_architecture(self) -> Any:
        """Return the network with random weights and no classifier."""
        import timm
        from timm.layers.mlp import SwiGLUPacked
        from torch import nn

        layer_classes: dict[Any, Any] = {"SwiGLUPacked": SwiGLUPacked, "SiLU": nn.SiLU}
        arguments = {key: layer_classes.get(value, value) for key, value in self.arguments.items()}
        return timm.create_model(
            self.architecture, num_classes=0, img_size=INPUT_SIZE_PX, **arguments
        )

    def load_network(self, weights_path: Path) -> Any:
        """Return the network with the weights in `weights_path`."""
        from timm.models import load_checkpoint

        network = self.build_architecture()
        load_checkpoint(network, str(weights_path), weights_only=True)
        return network


@dataclass(frozen=True)
class TransformersLoader:
    """Loads a model directory of the transformers library, without running code from it."""

    def load_network(self, weights_path: Path) -> Any:
        """Return the vision transformer in the directory of `weights_path`."""
        import torch

        try:
            from transformers import AutoModel
        except ImportError as error:
            raise QulymphError(
                "This encoder needs the transformers package; run 'pip install transformers'."
            ) from error
        network, loading_info = AutoModel.from_pretrained(
            weights_path.parent,
            trust_remote_code=False,
            attn_implementation="sdpa",  # config.json could name a kernel to download and run.
            dtype=torch.float32,
            output_loading_info=True,
        )
        missing_keys = [key for key in loading_info["missing_keys"] if not key.startswith("pooler")]
        if missing_keys:
            raise ValueError(f"it lacks {missing_keys[0]}")
        if not hasattr(network.config, "patch_size"):
            raise ValueError("it is not a vision transformer")
        return network

    def read_normalisation(self, weights_path: Path) -> Normalisation:
        """Return the normalisation in the preprocessor_config.json beside `weights_path`."""
        config = json.loads(weights_path.with_name("preprocessor_config.json").read_bytes())
        return Normalisation(config["image_mean"], config["image_std"])


type EncoderLoader = TimmLoader | TransformersLoader
