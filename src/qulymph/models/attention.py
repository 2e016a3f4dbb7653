"""Experts that pool patches by attention (Ilse et al., 2018), and score several slides at once.

The classifier after the pooling is linear, so a slide's scores are an exact sum over its patches.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.models.experts import (
    EXPERT_WIDTH,
    TRAINING_SCALE,
    ExpertOutput,
    build_image_projection,
    subtract_class_mean,
)
from qulymph.runtime.precision import disable_autocast

_HEAD_COUNT = 4
_SCORER_WIDTH = 64
_ABMIL_SCORER_WIDTH = 128
_FEATURE_DROPOUT = 0.5


class AttentionHead(nn.Module):
    """The mean of `head_count` linear classifiers, each with its own softmax over the patches."""

    def __init__(self, scorer: nn.Module, head_count: int, class_count: int) -> None:
        """`scorer` maps (P, EXPERT_WIDTH) features to (P, head_count) attention scores."""
        super().__init__()
        self.scorer = scorer
        self.classifiers = nn.Linear(EXPERT_WIDTH, head_count * class_count)

    def forward(self, features: Tensor, bag_sizes: Sequence[int]) -> Tensor:
        """Map the (P, EXPERT_WIDTH) patches of consecutive bags to (P, classes) logits."""
        lengths = torch.tensor(bag_sizes, device=features.device)

        def reduce_by_bag(values: Tensor, reduction: str) -> Tensor:
            reduced = torch.segment_reduce(values, reduction, lengths=lengths, unsafe=True)
            return reduced.repeat_interleave(lengths, 0, output_size=len(values))

        # A softmax over each bag with mean 1, since the bag's scores are its mean patch logits.
        scores = self.scorer(features).float()
        exponentials = (scores - reduce_by_bag(scores.detach(), "max")).exp()
        weights = exponentials / reduce_by_bag(exponentials, "mean")
        logits = self.classifiers(features).float().unflatten(1, (weights.shape[1], -1))
        return subtract_class_mean((weights[:, :, None] * logits).mean(1)) / TRAINING_SCALE


def build_multi_head_attention(class_count: int) -> AttentionHead:
    """Return the head of the default experts."""
    scorer = nn.Sequential(
        nn.Linear(EXPERT_WIDTH, _SCORER_WIDTH), nn.Tanh(), nn.Linear(_SCORER_WIDTH, _HEAD_COUNT)
    )
    return AttentionHead(scorer, _HEAD_COUNT, class_count)


class AttentionExpert(nn.Module):
    """A patch encoder and an `AttentionHead`."""

    def __init__(self, patch_encoder: nn.Module, head: AttentionHead) -> None:
        super().__init__()
        self.encode = patch_encoder
        self.head = head

    def forward(self, encoded_patches: Tensor) -> ExpertOutput:
        """Score the (P, EXPERT_WIDTH) output of `encode` for one slide."""
        patch_logits = self.head(encoded_patches, [len(encoded_patches)])
        return ExpertOutput(F.layer_norm(encoded_patches, [EXPERT_WIDTH]), patch_logits)

    def score_bags(self, inputs: Sequence[Tensor], bag_sizes: Sequence[int]) -> Tensor:
        """Return (P, classes) logits, given the arguments of `encode` for consecutive bags."""
        return self.head.forward(self.encode(*inputs), bag_sizes)


class ImageExpert(nn.Module):
    """The sum of an attention network and a linear probe, on patch embeddings.

    The probe is zero while the network is trained; `set_probe` then adds it.
    """

    def __init__(self, embedding_width: int, class_count: int) -> None:
        super().__init__()
        # The cumulative average is accurate from the first step, unlike the exponential one.
        self.standardise = nn.BatchNorm1d(embedding_width, affine=False, momentum=None)
        self.projection = nn.Linear(embedding_width, EXPERT_WIDTH)
        self.head = build_multi_head_attention(class_count)
        self.probe_coefficients = nn.Buffer(torch.zeros(embedding_width + 1, class_count))
        self.network_weight = nn.Buffer(torch.tensor(1.0))

    def set_probe(self, coefficients: Tensor, probe_weight: float) -> None:
        """Give `probe_weight`, in 0-1, to (D + 1, classes) `coefficients` with a last bias row."""
        self.probe_coefficients.copy_(coefficients * probe_weight / TRAINING_SCALE)
        self.network_weight.fill_(1 - probe_weight)

    def encode(self, embeddings: Tensor) -> Tensor:
        """Map (P, D) embeddings to their EXPERT_WIDTH features, followed by the probe's logits."""
        features = F.relu(self.projection(self.standardise(embeddings)))
        with disable_autocast(embeddings):  # The probe's large coefficients nearly cancel.
            logits = embeddings.float() @ self.probe_coefficients[:-1] + self.probe_coefficients[-1]
            return torch.cat([features.float(), logits], 1)

    def forward(self, encoded_patches: Tensor) -> ExpertOutput:
        """Score the output of `encode` for one slide."""
        features, probe_logits = encoded_patches.tensor_split([EXPERT_WIDTH], 1)
        network_logits = self.network_weight * self.head(features, [len(features)])
        patch_logits = network_logits + subtract_class_mean(probe_logits)
        return ExpertOutput(F.layer_norm(features, [EXPERT_WIDTH]), patch_logits)

    def score_bags(self, inputs: Sequence[Tensor], bag_sizes: Sequence[int]) -> Tensor:
        """Return the network's (P, classes) logits for the embeddings of consecutive bags."""
        standardised = self.standardise(*inputs)
        if self.training:
            # A bag's patches share one mask, since pooling would average independent masks out.
            ones = standardised.new_ones(len(bag_sizes), standardised.shape[1])
            masks = F.dropout(ones, _FEATURE_DROPOUT)
            for patches, mask in zip(standardised.split(bag_sizes), masks, strict=True):
                patches.mul_(mask)
        return self.head.forward(F.relu(self.projection(standardised)), bag_sizes)


class _GatedScorer(nn.Module):
    """The gated attention of Ilse et al., equation 9, before the softmax."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(EXPERT_WIDTH, 2 * _ABMIL_SCORER_WIDTH)
        self.output = nn.Linear(_ABMIL_SCORER_WIDTH, 1)

    def forward(self, features: Tensor) -> Tensor:
        values, gates = self.hidden(features).chunk(2, 1)
        return self.output.forward(values.tanh() * gates.sigmoid())


def build_abmil(embedding_width: int, class_count: int) -> AttentionExpert:
    """Return ABMIL: a linear layer, one head of gated attention, and a linear classifier."""
    head = AttentionHead(_GatedScorer(), 1, class_count)
    return AttentionExpert(build_image_projection(embedding_width), head)
