"""HACT-Net (Pati et al., 2022): a patch's cell graph, pooled into its graph of tissue regions."""

import math
import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Importing torch-geometric emits warnings about torch features that this package does not use.
with warnings.catch_warnings(action="ignore"):
    from torch_geometric.utils import scatter

LAYER_COUNT = 3
HIDDEN_WIDTH = 32


class _PnaLayer(nn.Module):
    """Principal neighbourhood aggregation on a dense table of neighbour indices.

    Degrees are small, so the table is cheaper than torch-geometric's message tensor per edge.
    """

    def __init__(self) -> None:
        super().__init__()
        self.message = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.root_linear = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.scaled = nn.Linear(4 * HIDDEN_WIDTH, 3 * HIDDEN_WIDTH, bias=False)
        self.norm = nn.BatchNorm1d(HIDDEN_WIDTH)

    def forward(self, nodes: Tensor, neighbours: Tensor) -> Tensor:
        """`neighbours` is (N, max degree), padded with -1. An isolated node gets a self-loop."""
        node_indices = torch.arange(len(nodes), device=nodes.device)
        first_neighbours = torch.where(neighbours[:, 0] < 0, node_indices, neighbours[:, 0])
        is_first_column = torch.arange(neighbours.shape[1], device=nodes.device) == 0
        is_edge = (neighbours >= 0) | is_first_column
        # Padding repeats the first neighbour, which changes neither the maximum nor the minimum.
        table = torch.where(neighbours < 0, first_neighbours[:, None], neighbours)
        degrees = is_edge.sum(1, keepdim=True)

        messages = self.message(nodes).float()
        powers = torch.cat([messages, messages**2], 1)
        signed_messages = torch.cat([messages, -messages], 1)
        moments = F.embedding_bag(table, powers, mode="sum", per_sample_weights=is_edge / degrees)
        mean, mean_square = moments.chunk(2, 1)
        std = ((mean_square - mean**2).relu() + 1e-5).sqrt()
        extremes = F.embedding_bag(table, signed_messages, mode="max")

        aggregates = torch.cat([mean, std, extremes], 1)
        identity, amplified, attenuated = self.scaled(aggregates).chunk(3, 1)
        scaler = (degrees + 1).log() / math.log(5)
        total = self.root_linear(nodes) + identity + amplified * scaler + attenuated / scaler
        return F.relu(self.norm(total))


class _PnaStack(nn.Module):
    """PNA layers whose outputs are concatenated."""

    def __init__(self, input_width: int) -> None:
        super().__init__()
        self.input_block = nn.Sequential(
            nn.BatchNorm1d(input_width, affine=False), nn.Linear(input_width, HIDDEN_WIDTH)
        )
        self.layers = nn.ModuleList(_PnaLayer() for _ in range(LAYER_COUNT))

    def forward(self, nodes: Tensor, neighbours: Tensor) -> Tensor:
        activations = [self.input_block(nodes)]
        for layer in self.layers:
            activations.append(layer(activations[-1], neighbours))
        return torch.cat(activations[1:], 1)


class Hact(nn.Module):
    """The hierarchical cell-to-tissue graph network, which embeds each patch."""

    def __init__(self, cell_width: int, region_width: int, output_width: int) -> None:
        super().__init__()
        self.cells = _PnaStack(cell_width)
        self.regions = _PnaStack(LAYER_COUNT * HIDDEN_WIDTH + region_width)
        self.readout = nn.Linear(LAYER_COUNT * HIDDEN_WIDTH, output_width)

    def forward(
        self,
        cell_features: Tensor,
        cell_neighbours: Tensor,
        region_indices: Tensor,
        region_features: Tensor,
        region_neighbours: Tensor,
        pooling_matrix: Tensor,
    ) -> Tensor:
        """Return (P, output_width) embeddings of P patches with N cells and R regions in total.

        Both neighbour tables are padded with -1. `region_indices` (N,) assigns cells to regions,
        and `pooling_matrix` (P, R) averages the regions of each patch.
        """
        cells = self.cells(cell_features, cell_neighbours).float()
        cell_sums = scatter(cells, region_indices, dim_size=len(region_features))
        regions = self.regions(torch.cat([cell_sums, region_features], 1), region_neighbours)
        return F.relu(self.readout(pooling_matrix @ regions))
