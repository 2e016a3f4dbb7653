"""Experts: networks that map one representation of a slide's patches to per-patch class logits."""

from typing import NamedTuple

from torch import Tensor, nn

from qulymph.models.transmil import TransMil
from qulymph.runtime.precision import disable_autocast

EXPERT_WIDTH = 256
TRAINING_SCALE = 20.0
"""The factor from mean patch logits to scores, until the model's scale is calibrated."""


class ExpertOutput(NamedTuple):
    """An expert's output for the P patches of one slide."""

    features: Tensor
    """(P, EXPERT_WIDTH)."""
    patch_logits: Tensor
    """(P, classes). The slide's scores are their mean times a calibrated scale."""


def build_mlp_layers(input_width: int, output_width: int) -> list[nn.Module]:
    """Return the layers of a perceptron with two hidden layers of `EXPERT_WIDTH` units."""
    return [
        nn.Linear(input_width, EXPERT_WIDTH),
        nn.ReLU(),
        nn.Linear(EXPERT_WIDTH, EXPERT_WIDTH),
        nn.ReLU(),
        nn.Linear(EXPERT_WIDTH, output_width),
    ]


def build_image_projection(embedding_width: int) -> nn.Module:
    """Return a patch encoder, from (P, embedding_width) to (P, EXPERT_WIDTH)."""
    return nn.Sequential(
        nn.BatchNorm1d(embedding_width, affine=False),
        nn.Dropout(0.25),
        nn.Linear(embedding_width, EXPERT_WIDTH),
        nn.ReLU(),
    )


def subtract_class_mean(patch_logits: Tensor) -> Tensor:
    """Centre each row. The softmax is unchanged, and the sign then means for or against a class."""
    return patch_logits - patch_logits.mean(1, keepdim=True)


class AdditiveHead(nn.Sequential):
    """The classification head of additive MIL (Javed et al., 2022)."""

    def __init__(self, input_width: int, class_count: int) -> None:
        super().__init__(*build_mlp_layers(input_width, class_count))

    def forward(self, features: Tensor) -> Tensor:
        """Map (P, input_width) features to (P, classes) logits whose rows sum to zero."""
        return subtract_class_mean(super().forward(features).float().sigmoid())


class Expert(nn.Module):
    """The paper's expert: a patch encoder, TransMIL and an additive head.

    `encode` accepts patches of several slides at once; `forward` takes its output for one slide.
    """

    def __init__(self, patch_encoder: nn.Module, class_count: int) -> None:
        super().__init__()
        self.encode = patch_encoder
        self.context = TransMil(EXPERT_WIDTH)
        self.head = AdditiveHead(EXPERT_WIDTH, class_count)

    def forward(self, encoded_patches: Tensor) -> ExpertOutput:
        """Score the (P, EXPERT_WIDTH) patches of one slide, in row-major order."""
        features = self.context(encoded_patches)
        return ExpertOutput(features, self.head(features))

    def score_without_context(self, encoded_patches: Tensor) -> Tensor:
        """Return (P, classes) logits computed without self-attention between patches."""
        return self.head.forward(self.context.norm(encoded_patches))


class LinearExpert(nn.Module):
    """A linear head on a backbone's features. `backbone` is given only if it is fine-tuned."""

    def __init__(
        self, input_width: int, class_count: int, backbone: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(input_width, class_count)

    def encode(self, patches: Tensor) -> Tensor:
        """Embed (P, H, W, 3) pixels with the backbone; without one, return the input embeddings."""
        return self.backbone(patches)[0] if self.backbone else patches

    def forward(self, encoded_patches: Tensor) -> ExpertOutput:
        """Score (P, input_width) embeddings. The output's `features` has no columns."""
        with disable_autocast(encoded_patches):  # The head's large weights nearly cancel.
            patch_logits = subtract_class_mean(self.head(encoded_patches.float()))
        return ExpertOutput(encoded_patches[:, :0], patch_logits)
