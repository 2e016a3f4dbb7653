"""An expert's input batches: kept on the training device if they fit, or else read from disk."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qulymph.data.splits import Cohort, SlideIndices
from qulymph.features.bag import Bag, concatenate_bags
from qulymph.features.tensors import CellGraphs, batch_cell_graphs
from qulymph.subtyping.inference import build_expert_inputs
from qulymph.subtyping.methods import GRAPH_EXPERT, HACT_EXPERT
from qulymph.subtyping.model_config import ModelConfig

_HOST_CAPACITY_BYTES = 1 << 28
_GPU_CAPACITY_FRACTION = 0.4
"""Of the free memory. The rest is for the other expert and the activations."""
_BYTES_PER_CELL = 48
"""In `CellGraphs`, with 18 neighbours."""

type PatchSampler = Callable[[int], NDArray[np.int64]]
"""Returns sorted patch indices, given a bag's patch count."""


def _get_capacity_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return _HOST_CAPACITY_BYTES
    torch.cuda.empty_cache()  # The blocks of an earlier fold would count as used.
    return _GPU_CAPACITY_FRACTION * torch.cuda.mem_get_info(device)[0]


class BatchLoader:
    """Samples patches of a cohort's slides, as the arguments of one expert's `encode`.

    If they fit, the embeddings or cell graphs of all slides stay on `device`. Otherwise, and for
    HACT-Net, each batch is built from the bag files. Both ways give the same tensors.
    """

    def __init__(self, config: ModelConfig, expert_name: str, cohort: Cohort, device: str) -> None:
        self._config = config
        self._expert_name = expert_name
        self._cohort = cohort
        self._device = torch.device(device)
        self._graphs: dict[int, CellGraphs] = {}
        self._embeddings: dict[int, Tensor] = {}
        if expert_name == HACT_EXPERT:
            return
        byte_count = sum(self._estimate_bytes(index) for index in cohort.slide_indices)
        if byte_count > _get_capacity_bytes(self._device):
            return
        for index in cohort.slide_indices:
            bag = self._load_bag(index)
            if expert_name == GRAPH_EXPERT:
                self._graphs[index] = CellGraphs.from_patches(bag.patches, self._device)
            else:
                embeddings = np.concatenate(list(bag.embeddings.values()), 1)
                self._embeddings[index] = torch.from_numpy(embeddings).to(self._device)

    def load_batch(
        self, slide_indices: SlideIndices, sample_indices: PatchSampler
    ) -> tuple[Sequence[Tensor], list[int]]:
        """Return the inputs of the slides' sampled patches, and the patch count of each slide."""
        # Autocast to bfloat16 cannot concatenate float16 tensors.
        with torch.autocast(self._device.type, enabled=False):
            inputs, samples = self._gather_patches(slide_indices, sample_indices)
        return [tensor.to(self._device) for tensor in inputs], [len(sample) for sample in samples]

    def _gather_patches(
        self, slide_indices: SlideIndices, sample_indices: PatchSampler
    ) -> tuple[list[Tensor], list[NDArray[np.int64]]]:
        if self._graphs:
            graphs = [self._graphs[index] for index in slide_indices]
            samples = [sample_indices(len(slide_graphs)) for slide_graphs in graphs]
            inputs = batch_cell_graphs(graphs, samples)
        elif self._embeddings:
            matrices = [self._embeddings[index] for index in slide_indices]
            samples = [sample_indices(len(matrix)) for matrix in matrices]
            all_indices = torch.from_numpy(np.concatenate(samples)).to(self._device)
            indices = all_indices.split([len(sample) for sample in samples])
            rows = [
                matrix.index_select(0, part) for matrix, part in zip(matrices, indices, strict=True)
            ]
            inputs = [torch.cat(rows).float()]
        else:
            bags = [self._load_bag(index) for index in slide_indices]
            samples = [sample_indices(len(bag)) for bag in bags]
            bag = concatenate_bags(list(map(Bag.take, bags, samples, strict=True)))
            inputs = build_expert_inputs(self._config, self._expert_name, bag, self._device)
        return inputs, samples

    def _load_bag(self, slide_index: int) -> Bag:
        bag = self._cohort.load_bag(slide_index)
        return self._config.select_expert_inputs(bag, self._expert_name)

    def _estimate_bytes(self, slide_index: int) -> int:
        bag = self._load_bag(slide_index)
        if self._expert_name == GRAPH_EXPERT:
            return _BYTES_PER_CELL * len(bag.patches.types)
        return sum(embeddings.nbytes for embeddings in bag.embeddings.values())
