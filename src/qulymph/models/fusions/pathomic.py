"""Pathomic Fusion (Chen et al., 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.models.experts import EXPERT_WIDTH
from qulymph.models.fusion_layers import VectorFusion

_REDUCED_WIDTH = 48


def _compute_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Map (P, A) and (P, B) to (P, A * B)."""
    return torch.flatten(left[:, :, None] * right[:, None], 1)


class PathomicFusion(VectorFusion):
    """Bilinear gating of each expert's features, followed by their Kronecker product."""

    def __init__(self, class_count: int) -> None:
        super().__init__(class_count, (_REDUCED_WIDTH + 1) ** 2)
        self.reduce = nn.ModuleList(nn.Linear(EXPERT_WIDTH, _REDUCED_WIDTH) for _ in range(2))
        self.gates = nn.Linear(_REDUCED_WIDTH**2, 2 * _REDUCED_WIDTH)  # Both gates in one layer.
        self.out = nn.ModuleList(nn.Linear(_REDUCED_WIDTH, _REDUCED_WIDTH) for _ in range(2))

    def combine(self, graph: Tensor, image: Tensor) -> Tensor:
        """Return the outer products of the gated features, each extended by a constant 1."""
        reduced = [self.reduce[0](graph), self.reduce[1](image)]
        gates = self.gates(_compute_outer_products(*reduced)).sigmoid().chunk(2, 1)
        gated = [
            F.pad(layer(gate * features.relu()).relu(), (0, 1), value=1.0)
            for layer, gate, features in zip(self.out, gates, reduced, strict=True)
        ]
        return _compute_outer_products(*gated)


def build_fusion(class_count: int) -> PathomicFusion:
    """Return an untrained Pathomic Fusion."""
    return PathomicFusion(class_count)
