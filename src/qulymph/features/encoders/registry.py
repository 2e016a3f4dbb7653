"""The pathology encoders that can be selected by name. Imports no third-party package."""

from dataclasses import dataclass
from enum import Enum, auto

from qulymph.features.encoders.loaders import EncoderLoader, TimmLoader, TransformersLoader


class Pooling(Enum):
    """How a network's activations are reduced to one embedding per image."""

    DEFAULT = auto()
    """The network's built-in pooling."""
    CLASS_TOKEN = auto()
    CLASS_AND_PATCH_MEAN = auto()
    """The class token, followed by the mean of the patch tokens."""
    TEXTURE = auto()
    """The mean and standard deviation of each channel of the early stages."""


@dataclass(frozen=True)
class EncoderSpec:
    """The source, licence, loader and preprocessing of a pretrained vision transformer."""

    hub_id: str
    licence: str
    loader: EncoderLoader
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pooling: Pooling = Pooling.CLASS_TOKEN


_SWIGLU_ARGUMENTS = {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU", "init_values": 1e-5}

ENCODERS = {
    "uni2-h": EncoderSpec(
        "MahmoodLab/UNI2-h",
        "CC BY-NC-ND 4.0, which extends to models trained on its output",
        TimmLoader(
            "vit_giant_patch14_224",
            {
                **_SWIGLU_ARGUMENTS,
                "depth": 24,
                "num_heads": 24,
                "embed_dim": 1536,
                "mlp_ratio": 2.66667 * 2,
                "no_embed_class": True,
                "reg_tokens": 8,
            },
        ),
    ),
    "virchow2": EncoderSpec(
        "paige-ai/Virchow2",
        "CC BY-NC-ND 4.0",
        TimmLoader(
            "vit_huge_patch14_224", {**_SWIGLU_ARGUMENTS, "reg_tokens": 4, "mlp_ratio": 5.3375}
        ),
        pooling=Pooling.CLASS_AND_PATCH_MEAN,
    ),
    "h-optimus-0": EncoderSpec(
        "bioptimus/H-optimus-0",
        "Apache-2.0",
        TimmLoader("vit_giant_patch14_reg4_dinov2", {"init_values": 1e-5, "global_pool": "token"}),
        mean=(0.707223, 0.578729, 0.703617),
        std=(0.211883, 0.230117, 0.177517),
    ),
    "midnight": EncoderSpec(
        "kaiko-ai/midnight",
        "MIT",
        TransformersLoader(),
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        pooling=Pooling.CLASS_AND_PATCH_MEAN,
    ),
    "phikon-v2": EncoderSpec(
        "owkin/phikon-v2", "Owkin's non-commercial licence", TransformersLoader()
    ),
}
"""Each key is the last component of the `hub_id`, in lower case."""


def find_encoder_spec(hub_id: str) -> EncoderSpec | None:
    """Look up the last component of `hub_id`, so that a local directory of that name matches."""
    return ENCODERS.get(hub_id.rpartition("/")[2].casefold())
