"""Mutual attention (Cai et al., 2022)."""

import torch
from torch import Tensor

from qulymph.models.fusion_layers import CrossAttention, VectorFusion


class MutualAttentionFusion(VectorFusion):
    """Cross-attention in both directions, with residual connections."""

    def __init__(self, class_count: int) -> None:
        super().__init__(class_count)
        self.graph = CrossAttention()
        self.image = CrossAttention()

    def combine(self, graph: Tensor, image: Tensor) -> Tensor:
        """Update each expert's features with the other's queries, and concatenate them."""
        return torch.cat([graph + self.graph(image, graph), image + self.image(graph, image)], 1)


def build_fusion(class_count: int) -> MutualAttentionFusion:
    """Return an untrained mutual-attention fusion."""
    return MutualAttentionFusion(class_count)
