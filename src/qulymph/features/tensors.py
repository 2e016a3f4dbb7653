"""Conversion of a bag's patches to the input tensors of the graph networks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional as F

from qulymph.features.bag import TissueGraph
from qulymph.features.extractors import MAX_REGION_COUNT, REGION_MAP_PX, compute_region_adjacency
from qulymph.features.graphs import RADIUS_UM, build_radius_graph
from qulymph.features.patches import SHAPE_FEATURE_COUNT, Patches
from qulymph.slides.tiling import PATCH_UM

_CPU = torch.device("cpu")
_PATCHES_PER_CHUNK = 128
# HACT-Net connects each cell to its five nearest neighbours within 50 px at 40x.
_HACT_NEIGHBOUR_COUNT = 5
_HACT_RADIUS_UM = 13.0


def build_radius_graph_on_device(patches: Patches, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the output of `build_radius_graph`, computed on `device` from all pairs of cells."""
    positions = torch.from_numpy(patches.positions_um).to(device)
    patch_offsets = patches.offsets
    degrees = []
    neighbours = []
    for first_patch in range(0, len(patches), _PATCHES_PER_CHUNK):
        chunk_offsets = patch_offsets[first_patch : first_patch + _PATCHES_PER_CHUNK + 1]
        offsets = torch.from_numpy(chunk_offsets).to(device)
        indices = offsets[:-1, None] + torch.arange(np.diff(chunk_offsets).max(), device=device)
        is_cell = indices < offsets[1:, None]
        # Padding reads cell 0 and is then set to NaN, which is within no radius.
        x, y = positions[indices * is_cell].masked_fill(~is_cell[..., None], torch.nan).unbind(2)
        squared_distances = (x[:, :, None] - x[:, None]) ** 2 + (y[:, :, None] - y[:, None]) ** 2
        is_edge = squared_distances <= RADIUS_UM**2
        del squared_distances
        is_edge.diagonal(dim1=1, dim2=2).fill_(False)
        patch_indices, _, columns = is_edge.nonzero().unbind(1)
        degrees.append(is_edge.sum(2)[is_cell])
        neighbours.append(offsets[patch_indices] + columns)
    return F.pad(torch.cat(degrees).cumsum(0), (1, 0)).int(), torch.cat(neighbours).int()


def _build_edges(patches: Patches, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the CSR row offsets and neighbours. For CUDA, they are computed on `device`."""
    if device.type == "cuda":
        return build_radius_graph_on_device(patches, device)
    row_offsets, neighbours = build_radius_graph(patches)
    return torch.from_numpy(row_offsets), torch.from_numpy(neighbours)


def _build_adjacency(row_offsets: Tensor, neighbours: Tensor) -> Tensor:
    edge_weights = torch.ones(len(neighbours), device=neighbours.device)
    cell_count = len(row_offsets) - 1
    with warnings.catch_warnings(action="ignore"):  # torch warns that CSR support is in beta.
        return torch.sparse_csr_tensor(
            row_offsets, neighbours, edge_weights, (cell_count, cell_count), check_invariants=False
        )


def build_gin_inputs(patches: Patches, device: torch.device = _CPU) -> list[Tensor]:
    """Return the arguments of `Gin.forward`. For CUDA, the edges are computed on `device`."""
    return [
        torch.from_numpy(patches.types).long(),
        torch.from_numpy(patches.node_features).float(),
        _build_adjacency(*_build_edges(patches, device)),
        torch.from_numpy(patches.offsets),
    ]


@dataclass(frozen=True)
class CellGraphs:
    """The radius graphs of P patches with N cells and E edges, stored compactly on a device."""

    types: Tensor
    """(N,)."""
    shape_features: Tensor
    """(N, SHAPE_FEATURE_COUNT)."""
    degrees: Tensor
    """(N,)."""
    neighbours: Tensor
    """(E,) cell indices within the patch."""
    cell_offsets: NDArray[np.int64]
    """(P + 1,)."""
    edge_offsets: NDArray[np.int64]
    """(P + 1,)."""

    def __len__(self) -> int:
        return len(self.cell_offsets) - 1

    @classmethod
    def from_patches(cls, patches: Patches, device: torch.device) -> Self:
        """Build the graphs of `patches`, and copy them to `device`."""
        row_offsets, neighbours = (tensor.to(device) for tensor in _build_edges(patches, device))
        cell_offsets = patches.offsets
        edge_offsets = row_offsets.cpu().numpy()[cell_offsets].astype(np.int64)
        neighbours = neighbours - _repeat_per_edge(cell_offsets[:-1], np.diff(edge_offsets), device)
        index_type = torch.int16 if np.diff(cell_offsets).max() < 1 << 15 else torch.int32
        return cls(
            torch.tensor(patches.types, device=device),
            torch.tensor(patches.node_features[:, :SHAPE_FEATURE_COUNT], device=device),
            row_offsets.diff().to(index_type),
            neighbours.to(index_type),
            cell_offsets,
            edge_offsets,
        )


def _repeat_per_edge(
    patch_values: NDArray[np.int64], edge_counts: NDArray[np.int64], device: torch.device
) -> Tensor:
    """Return each of the (P,) `patch_values` once per edge of its patch, as int32."""
    values = torch.tensor(patch_values, dtype=torch.int32, device=device)
    counts = torch.tensor(edge_counts, dtype=torch.int32, device=device)
    return values.repeat_interleave(counts, output_size=int(edge_counts.sum()))


def batch_cell_graphs(
    slide_graphs: Sequence[CellGraphs], patch_indices: Sequence[NDArray[np.int64]]
) -> list[Tensor]:
    """Return the arguments of `Gin.forward` for the patches at `patch_indices` of each slide."""
    types, features, degrees, neighbours = [], [], [], []
    for graphs, indices in zip(slide_graphs, patch_indices, strict=True):
        for index in indices:
            cells = slice(*graphs.cell_offsets[index : index + 2].tolist())
            edges = slice(*graphs.edge_offsets[index : index + 2].tolist())
            types.append(graphs.types[cells])
            features.append(graphs.shape_features[cells])
            degrees.append(graphs.degrees[cells])
            neighbours.append(graphs.neighbours[edges])
    device = types[0].device
    cell_offsets = np.cumsum([0, *map(len, types)])
    edge_counts = np.array([len(patch_neighbours) for patch_neighbours in neighbours])
    first_cells = _repeat_per_edge(cell_offsets[:-1], edge_counts, device)
    row_offsets = F.pad(torch.cat(degrees).cumsum(0), (1, 0)).int()
    return [
        torch.cat(types).long(),
        torch.cat(features).float(),
        _build_adjacency(row_offsets, torch.cat(neighbours) + first_cells),
        torch.from_numpy(cell_offsets).to(device),
    ]


def build_hact_inputs(patches: Patches, tissue_graph: TissueGraph) -> list[Tensor]:
    """Return the arguments of `Hact.forward`."""
    patch_count = len(patches)
    cell_patch_indices = np.arange(patch_count).repeat(patches.type_counts.sum(1))
    # Gaps between the patches let one k-d tree search all of them without edges between patches.
    separated_um = patches.positions_um + cell_patch_indices[:, None] * (2 * PATCH_UM, 0)
    _, nearest = KDTree(separated_um).query(
        separated_um, _HACT_NEIGHBOUR_COUNT + 1, distance_upper_bound=_HACT_RADIUS_UM
    )
    cell_neighbours = np.where(nearest < len(separated_um), nearest, -1)[:, 1:]
    relative_positions = patches.positions_um / np.float32(PATCH_UM)

    # Number the non-empty regions of all patches consecutively.
    region_maps = tissue_graph.region_map
    has_region = (region_maps.reshape(patch_count, -1, 1) == np.arange(MAX_REGION_COUNT)).any(1)
    region_indices = (has_region.cumsum() - 1).reshape(has_region.shape)
    region_patch_indices = has_region.nonzero()[0]
    columns, rows = (relative_positions * REGION_MAP_PX).astype(int).clip(0, REGION_MAP_PX - 1).T
    cell_region_labels = region_maps[cell_patch_indices, rows, columns]

    is_adjacent = np.stack([compute_region_adjacency(labels) for labels in region_maps])[has_region]
    region_neighbours = np.where(is_adjacent, region_indices[region_patch_indices], -1)
    is_in_patch = region_patch_indices == np.arange(patch_count)[:, None]
    arrays = (
        np.hstack([patches.node_features, relative_positions]),
        cell_neighbours,
        region_indices[cell_patch_indices, cell_region_labels],
        tissue_graph.region_features[has_region].astype(np.float32),
        -np.sort(-region_neighbours, axis=1),  # Descending, so that the padding comes last.
        (is_in_patch / has_region.sum(1)[:, None]).astype(np.float32),
    )
    return [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
