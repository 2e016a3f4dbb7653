"""The graph isomorphism network (Xu et al., 2019), which embeds the cell graph of each patch.

It uses only torch, because importing torch-geometric would delay every first subtype by seconds.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.runtime.precision import disable_autocast

LAYER_COUNT = 4
HIDDEN_WIDTH = 32


class _SumNeighbours(torch.autograd.Function):
    """The sum of each node and its neighbours in a symmetric sparse adjacency matrix.

    torch's own gradient would transpose the matrix, which sorts its edges in every backward pass.
    """

    @staticmethod
    def forward(context: Any, adjacency: Tensor, node_features: Tensor) -> Tensor:
        context.adjacency = adjacency
        return torch.addmm(node_features, adjacency, node_features)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        gradient = gradients[0].contiguous()
        return None, torch.addmm(gradient, context.adjacency, gradient)


class _SumPatches(torch.autograd.Function):
    """The sums of the rows `offsets[i]:offsets[i + 1]`; faster than `torch.segment_reduce`."""

    @staticmethod
    def forward(context: Any, node_features: Tensor, offsets: Tensor) -> Tensor:
        context.offsets = offsets
        context.node_count = len(node_features)
        indices = torch.arange(len(node_features), device=offsets.device)
        return F.embedding_bag(indices, node_features.detach(), offsets[:-1], mode="sum")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        counts = context.offsets.diff()
        return gradients[0].repeat_interleave(counts, 0, output_size=context.node_count), None


class _GinLayer(nn.Module):
    """Equivalent to torch-geometric's GINConv, whose constructor writes a module file to disk."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.register_buffer("eps", torch.zeros(1))  # Always 0; saved models have the key.
        self.nn = nn.Sequential(
            nn.Linear(input_width, output_width),
            nn.BatchNorm1d(output_width),
            nn.ReLU(inplace=True),
            nn.Linear(output_width, output_width),
            nn.BatchNorm1d(output_width),
            nn.ReLU(inplace=True),
        )

    def forward(self, node_features: Tensor, adjacency: Tensor) -> Tensor:
        with disable_autocast(node_features):  # Few GPUs have half-precision sparse kernels.
            sums = _SumNeighbours.apply(adjacency, node_features.float())
        return self.nn(sums)  # type: ignore[no-any-return]


class Gin(nn.Module):
    """A GIN whose readout sums the nodes of a patch at every depth, including the input.

    A node's input is its one-hot cell type and its first `shape_feature_count` features. A training
    batch needs several slides: batch normalisation over one would remove inter-slide differences.
    """

    def __init__(self, type_count: int, shape_feature_count: int, output_width: int) -> None:
        super().__init__()
        self.type_count = type_count
        self.shape_feature_count = shape_feature_count
        widths = [type_count + shape_feature_count] + [HIDDEN_WIDTH] * LAYER_COUNT
        self.layers = nn.ModuleList(_GinLayer(*pair) for pair in pairwise(widths))
        self.readout = nn.Sequential(
            nn.BatchNorm1d(sum(widths)), nn.Linear(sum(widths), output_width)
        )

    def forward(
        self, cell_types: Tensor, node_features: Tensor, adjacency: Tensor, offsets: Tensor
    ) -> Tensor:
        """Return (P, output_width) embeddings of P patches with N cells in total.

        `cell_types` is (N,), `node_features` (N, F) and `adjacency` a symmetric (N, N) CSR matrix.
        Patch i has the cells `offsets[i]:offsets[i + 1]`.
        """
        one_hot_types = F.one_hot(cell_types, self.type_count)
        hidden = torch.cat([one_hot_types, node_features[:, : self.shape_feature_count]], 1)
        patch_sums = [_SumPatches.apply(hidden, offsets)]
        for layer in self.layers:
            hidden = layer(hidden, adjacency)
            patch_sums.append(_SumPatches.apply(hidden.float(), offsets))
        return F.relu(self.readout(torch.cat(patch_sums, 1)))
