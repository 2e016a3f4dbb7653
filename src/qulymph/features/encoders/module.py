"""A user's torch module as the image encoder."""

import copy
import re
import threading
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self, override

import numpy as np
import xxhash
from numpy.typing import NDArray

from qulymph.errors import QulymphError, is_out_of_memory
from qulymph.features.encoders.encoder import Encoder
from qulymph.features.encoders.loaders import INPUT_SIZE_PX, Normalisation
from qulymph.features.encoders.registry import EncoderSpec, Pooling
from qulymph.runtime.inference import Network, compile_openvino_model, convert_network

if TYPE_CHECKING:
    from torch.nn import Module

MODULE_PREFIX = "nn.Module/"
"""The ID prefix of a `ModuleEncoder`; the module's class name follows it."""
MODULE_FILES = "encoder.xml", "encoder.bin"
"""The graph and the weights in a model's directory, in OpenVINO's format."""

_compile_lock = threading.Lock()


def _wrap_module(module: Module) -> Module:
    """Return a copy of `module` for inference on the CPU, with uint8 input."""
    from qulymph.features.encoders.network import EncoderNetwork

    module = copy.deepcopy(module).cpu().float()
    if hasattr(module, "pretrained_cfg"):
        return EncoderNetwork.from_timm_model(module, Pooling.DEFAULT).eval()
    imagenet = Normalisation(EncoderSpec.mean, EncoderSpec.std)
    return EncoderNetwork(module, imagenet, Pooling.DEFAULT).eval()


def _compute_network_digest(network: Module) -> str:
    """Return a digest of the weights and of one output, which also depends on `forward`."""
    import torch

    shape = 2, INPUT_SIZE_PX, INPUT_SIZE_PX, 3
    with torch.inference_mode():
        (output,) = network(torch.tensor(np.random.default_rng(0).integers(0, 256, shape, "u1")))
    if not isinstance(output, torch.Tensor):
        raise TypeError(f"it returned a {type(output).__name__}")
    if output.ndim != 2 or len(output) != shape[0]:
        raise ValueError(f"it returned the shape {tuple(output.shape)} for {shape[0]} images")
    if not output.half().isfinite().all():
        raise ValueError("it returned values that are not finite in float16")
    digest = xxhash.xxh3_128(repr(network).encode())
    for tensor in output, *network.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class ModuleEncoder(Encoder):
    """A user's module. A saved model contains its converted graph, and needs none of its code."""

    source: Module | Path = field(kw_only=True, compare=False, repr=False)
    """The wrapped module, or the directory of the saved model that has its `MODULE_FILES`."""

    @classmethod
    def from_module(cls, module: Module) -> Self:
        """Copy and convert `module`, which maps (N, 3, 224, 224) images to (N, D) embeddings.

        The images are normalised as its timm `pretrained_cfg` states, or else as for ImageNet.
        """
        class_name = re.sub(r"\W", "_", type(module).__name__)
        try:
            network = _wrap_module(module)
            digest = _compute_network_digest(network)
            encoder = cls(MODULE_PREFIX + class_name, digest, licence="not stated", source=network)
            encoder._get_graph_path()  # Fails before training, not when the model is saved.
        except Exception as error:  # A user's code can raise any type of error.
            if isinstance(error, QulymphError) or is_out_of_memory(error):
                raise
            reason = " ".join(str(error).split())[:200]
            raise QulymphError(
                f"The {class_name} cannot be the encoder ({type(error).__name__}: {reason}); give "
                f"an nn.Module that maps (N, 3, {INPUT_SIZE_PX}, {INPUT_SIZE_PX}) images to (N, D) "
                "embeddings and that torch.export can trace, or import its features."
            ) from error
        return encoder

    def _get_graph_path(self) -> Path:
        if isinstance(self.source, Path):
            return self.source / MODULE_FILES[0]
        return convert_network(self.build, f"{self.key}-{INPUT_SIZE_PX}", INPUT_SIZE_PX)

    def serialise(self) -> dict[str, bytes]:
        """Return the content of `MODULE_FILES`, by file name."""
        graph_path = self._get_graph_path()
        return {
            name: graph_path.with_suffix(Path(name).suffix).read_bytes() for name in MODULE_FILES
        }

    @override
    def build(self) -> Module:
        """Return a copy of the wrapped module. An encoder from a saved model has none."""
        assert not isinstance(self.source, Path)
        return copy.deepcopy(self.source)

    @override
    def embed_images(self, rgb: NDArray[np.uint8], device: str) -> NDArray[np.float16]:
        """Return (N, D) embeddings. An encoder from a saved model always runs on the CPU."""
        if not isinstance(self.source, Path):
            return super().embed_images(rgb, device)
        with _compile_lock:
            network = _load_saved_network(self)
        return network(rgb)[0].astype(np.float16)


@cache
def _load_saved_network(encoder: ModuleEncoder) -> Network:
    return compile_openvino_model(encoder._get_graph_path(), INPUT_SIZE_PX)
