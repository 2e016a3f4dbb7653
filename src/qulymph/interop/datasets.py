"""Patch graphs and cohorts as torch datasets, for training one's own networks."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset
from torch_geometric.data import Batch, Data

from qulymph.errors import QulymphError
from qulymph.features.bag import IMAGE_EMBEDDING, Bag
from qulymph.features.graphs import build_radius_graph
from qulymph.features.patches import SHAPE_FEATURE_COUNT
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.slides.tiling import PATCH_UM

if TYPE_CHECKING:
    from qulymph.training.dataset import BagDataset


def _get_patch_origins(bag: Bag) -> NDArray[np.float64]:
    """Return the (P, 2) points in slide µm to which the positions of the cells are relative."""
    if bag.boxes_um is None:
        return np.asarray(bag.patches.coordinates * PATCH_UM, np.float64)
    # The boxes of imported features have one size, but the first ones may be clipped to a region.
    starts_um, ends_um = np.hsplit(bag.boxes_um, 2)
    size_um = (ends_um - starts_um).max(0)
    return np.where(starts_um == starts_um.min(0), ends_um - size_um, starts_um)


class PatchGraphs(Dataset[Data]):
    """The cell graph of each patch as a `torch_geometric.data.Data`, built on access.

    `source` is a `SlideAnalysis`, for all patches that have cells, or a `Bag`, for the patches
    that a model scores. A graph of N cells has these attributes:

    - `x`: (N, cell types + 4), the one-hot type, then the standardised log area, elongation,
      solidity and circularity.
    - `cell_type`: (N,) indices into `SlideAnalysis.cell_types`.
    - `pos`: (N, 2) x and y in slide µm.
    - `edge_index`: (2, E), both directions of each pair within 15.6 µm.
    - `coordinates`: (1, 2), the patch's column and row.
    - `embedding`: (1, D), if `source` is a bag with image embeddings.
    """

    def __init__(self, source: SlideAnalysis | Bag) -> None:
        bag = source if isinstance(source, Bag) else Bag(source.patches)
        self._patches = bag.patches
        self._embeddings = bag.embeddings.get(IMAGE_EMBEDDING)
        self._origins_um = _get_patch_origins(bag)

    def __len__(self) -> int:
        return len(self._patches)

    def __getitem__(self, index: int) -> Data:
        indices = np.array([range(len(self))[index]])
        patch = self._patches.take(indices)
        offsets, neighbours = build_radius_graph(patch)
        types = torch.from_numpy(patch.types).long()
        shapes = torch.from_numpy(patch.node_features[:, :SHAPE_FEATURE_COUNT]).float()
        sources = np.arange(len(types)).repeat(np.diff(offsets))
        graph = Data(
            x=torch.cat([F.one_hot(types, patch.type_counts.shape[1]), shapes], 1),
            edge_index=torch.from_numpy(np.stack([sources, neighbours])),
            pos=torch.from_numpy(patch.positions_um + self._origins_um[indices]).float(),
            cell_type=types,
            coordinates=torch.from_numpy(patch.coordinates),
        )
        if self._embeddings is not None:
            graph.embedding = torch.from_numpy(self._embeddings[indices]).float()
        return graph


class CohortItem(TypedDict):
    """An item of a `CohortDataset`, which documents the keys."""

    name: str
    label: int
    embeddings: Tensor
    coordinates: Tensor
    graphs: NotRequired[Batch]


class CohortDataset(Dataset[CohortItem]):
    """The slides of an open `BagDataset` that have a bag, as a torch dataset.

    An item is a dictionary with the slide's `name`, its `label` (an index into `classes`), and
    the (P, D) `embeddings` and (P, 2) `coordinates` of its patches. With `include_graphs`, it also
    has `graphs`, a `torch_geometric.data.Batch` of its `PatchGraphs`. P varies, so give a
    `DataLoader` `batch_size=None`.
    """

    classes: list[str]
    labels: list[int]
    """Each item's `label`."""
    groups: list[int]
    """Each item's group, which joins a case's slides and duplicate images. Split by these."""

    def __init__(self, dataset: BagDataset, *, include_graphs: bool = False) -> None:
        self._store = dataset.stores[0]
        if include_graphs and not self._store.configs[0].requires_cells:
            raise QulymphError(
                "include_graphs is True, but the bags have no cells; build the dataset from "
                "slides, with methods='graph'."
            )
        self._include_graphs = include_graphs
        self._sample_indices = np.flatnonzero(dataset.has_bag).tolist()
        self._names = [sample.name for sample in dataset.samples]
        self.classes = dataset.classes
        self.labels = dataset.labels[dataset.has_bag].tolist()
        self.groups = dataset.compute_groups()[dataset.has_bag].tolist()

    def __len__(self) -> int:
        return len(self._sample_indices)

    def __getitem__(self, index: int) -> CohortItem:
        sample_index = self._sample_indices[index]
        if not self._store.directory.exists():
            raise QulymphError("The BagDataset is closed; read items inside its `with` block.")
        bag = self._store.load_bag(sample_index)
        embeddings = bag.embeddings[self._store.configs[0].primary_embedding]
        item = CohortItem(
            name=self._names[sample_index],
            label=self.labels[index],
            embeddings=torch.tensor(embeddings, dtype=torch.float32),
            coordinates=torch.tensor(bag.patches.coordinates),
        )
        if self._include_graphs:
            graphs = PatchGraphs(bag)
            item["graphs"] = Batch.from_data_list([graphs[index] for index in range(len(graphs))])
        return item
