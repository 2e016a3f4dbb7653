"""Base classes and shared layers of the modules in `qulymph.models.fusions`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.models.experts import EXPERT_WIDTH, AdditiveHead, ExpertOutput, build_mlp_layers


class FusionOutput(NamedTuple):
    """A fusion's output for the P patches of one slide."""

    patch_logits: Tensor
    """(P, classes)."""
    expert_weights: Tensor | None = None
    """(P, experts); set only if `patch_logits` is a weighted sum of the experts' logits."""


def _mix_logits(expert_weights: Tensor, outputs: tuple[ExpertOutput, ...]) -> FusionOutput:
    expert_logits = torch.stack([output.patch_logits for output in outputs], 1)
    return FusionOutput((expert_weights[:, :, None] * expert_logits).sum(1), expert_weights)


class WeightedSum(nn.Module):
    """One constant weight per expert: 1 for a single expert, or a stack's second level."""

    def __init__(self, expert_count: int) -> None:
        super().__init__()
        self.weights = nn.Buffer(torch.full((expert_count,), 1 / expert_count))

    def forward(self, *outputs: ExpertOutput) -> FusionOutput:
        """Return the weighted sum of the experts' (P, classes) logits."""
        return _mix_logits(self.weights.expand(len(outputs[0].patch_logits), -1), outputs)


class Gate(nn.Module):
    """A mixture of two experts with per-patch weights, which are initially equal.

    With `graph_only`, this is the weak-expert gate, whose input is the graph features alone.
    """

    def __init__(self, graph_only: bool) -> None:
        super().__init__()
        self.graph_only = graph_only
        input_width = EXPERT_WIDTH if graph_only else 2 * EXPERT_WIDTH
        self.gate = nn.Sequential(*build_mlp_layers(input_width, 2))
        for parameter in self.gate[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, graph: ExpertOutput, image: ExpertOutput) -> FusionOutput:
        """Return the gated sum of the (P, classes) logits, and the (P, 2) weights."""
        if self.graph_only:
            gate_input = graph.features
        else:
            gate_input = torch.cat([graph.features, image.features], 1)
        return _mix_logits(self.gate(gate_input).softmax(1), (graph, image))


class VectorFusion(nn.Module):
    """A new additive head on the experts' combined features. Subclasses override `combine`."""

    def __init__(self, class_count: int, combined_width: int = 2 * EXPERT_WIDTH) -> None:
        super().__init__()
        self.head = AdditiveHead(combined_width, class_count)

    def combine(self, graph: Tensor, image: Tensor) -> Tensor:
        """Map two (P, EXPERT_WIDTH) tensors to (P, combined_width); by default, concatenate."""
        return torch.cat([graph, image], 1)

    def forward(self, graph: ExpertOutput, image: ExpertOutput) -> FusionOutput:
        """Return (P, classes) logits of the combined features."""
        return FusionOutput(self.head(self.combine(graph.features, image.features)))


class CrossAttention(nn.Module):
    """Single-head attention over all patches of a slide."""

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(EXPERT_WIDTH, EXPERT_WIDTH)
        self.key_value = nn.Linear(EXPERT_WIDTH, 2 * EXPERT_WIDTH)

    def forward(self, query_features: Tensor, key_features: Tensor) -> Tensor:
        """Return a mixture of `key_features` per query. All tensors are (P, EXPERT_WIDTH)."""
        keys, values = self.key_value(key_features[None, None]).chunk(2, -1)
        queries = self.query(query_features[None, None])
        return F.scaled_dot_product_attention(queries, keys, values)[0, 0]


class CoAttentionFusion(VectorFusion):
    """MCAT (Chen et al., 2021). With `graph_to_image`, the image features are the queries."""

    def __init__(self, class_count: int, graph_to_image: bool) -> None:
        super().__init__(class_count)
        self.graph_to_image = graph_to_image
        self.cross_attention = CrossAttention()

    def combine(self, graph: Tensor, image: Tensor) -> Tensor:
        """Concatenate the query features with their attention over the other expert's."""
        queries, keys = (image, graph) if self.graph_to_image else (graph, image)
        return torch.cat([queries, self.cross_attention(queries, keys)], 1)
