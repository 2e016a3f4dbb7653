"""The forward pass of a subtype model on a bag, shared by training, evaluation and annotation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qulymph.features.bag import Bag
from qulymph.features.tensors import build_gin_inputs, build_hact_inputs
from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.models.experts import ExpertOutput
from qulymph.models.fusion_layers import Gate
from qulymph.runtime.inference import run_with_batch_splitting
from qulymph.runtime.precision import enable_mixed_precision
from qulymph.subtyping.methods import GRAPH_EXPERT, HACT_EXPERT
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.prediction import SlidePrediction

_PATCHES_PER_CHUNK = 64


def build_expert_inputs(
    config: ModelConfig, expert_name: str, bag: Bag, device: torch.device
) -> list[Tensor]:
    """Return the arguments of the expert's `encode`. Only a CUDA graph's edges are on `device`."""
    if expert_name == GRAPH_EXPERT:
        return build_gin_inputs(bag.patches, device)
    if expert_name == HACT_EXPERT:
        assert bag.tissue_graph
        return build_hact_inputs(bag.patches, bag.tissue_graph)
    if config.fine_tuned:
        return [torch.from_numpy(bag.pixels).float()]
    embeddings = [bag.embeddings[spec] for spec in config.list_embedding_inputs(expert_name)]
    return [torch.from_numpy(np.concatenate(embeddings, -1)).float()]


@torch.no_grad()
def _run_experts(
    config: ModelConfig, expert_name: str, experts: Sequence[Any], bag: Bag
) -> list[ExpertOutput]:
    """Run each member's copy of one expert on `bag`, building each chunk's inputs only once."""
    device = next(experts[0].parameters()).device
    bag = config.select_expert_inputs(bag, expert_name)

    def encode_chunk(patch_indices: NDArray[np.int64]) -> list[Tensor]:
        inputs = build_expert_inputs(config, expert_name, bag.take(patch_indices), device)
        inputs = [tensor.to(device) for tensor in inputs]
        return [expert.encode(*inputs) for expert in experts]

    chunks = []
    outputs = []
    with enable_mixed_precision(device):
        for start in range(0, len(bag), _PATCHES_PER_CHUNK):
            patch_indices = np.arange(start, min(start + _PATCHES_PER_CHUNK, len(bag)))
            chunks += run_with_batch_splitting(encode_chunk, patch_indices)
        for index, expert in enumerate(experts):
            features, patch_logits = expert(torch.cat([chunk[index] for chunk in chunks]))
            outputs.append(ExpertOutput(features.float(), patch_logits))
    return outputs


def run_expert(config: ModelConfig, expert_name: str, expert: Any, bag: Bag) -> ExpertOutput:
    """Put `expert` in evaluation mode and run it on `bag`, encoding the patches in chunks."""
    (output,) = _run_experts(config, expert_name, [expert.eval()], bag)
    return output


def _compute_member_mean(tensors: list[Tensor]) -> NDArray[np.float64]:
    return torch.stack(tensors).cpu().double().mean(0).numpy()


@torch.no_grad()
def predict_bag(
    config: ModelConfig, ensemble: SubtypeEnsemble, classes: list[str], bag: Bag
) -> SlidePrediction:
    """Return the mean prediction of the ensemble's members for `bag`, without no-call checks."""
    attention = []
    gate_weights = []
    expert_scores = []
    members: Any = ensemble.eval().members
    outputs_by_expert = [
        _run_experts(config, name, [member.experts[name] for member in members], bag)
        for name in members[0].experts
    ]
    for member, *outputs in zip(members, *outputs_by_expert, strict=True):
        patch_logits, expert_weights = member.fusion(*outputs)
        attention.append(ensemble.scale * patch_logits / len(bag))
        if isinstance(member.fusion, Gate):
            gate_weights.append(expert_weights[:, 0])
        if expert_weights is not None and len(outputs) > 1:
            expert_logits = torch.stack([output.patch_logits for output in outputs], 1)
            weighted_logits = expert_weights[:, :, None] * expert_logits
            expert_scores.append(ensemble.scale * weighted_logits.mean(0))

    scores_by_expert = {}
    if expert_scores:
        mean_scores = _compute_member_mean(expert_scores)
        scores_by_expert = dict(zip(config.expert_titles, mean_scores, strict=True))
    return SlidePrediction(
        classes,
        np.array(bag.patches.coordinates),
        _compute_member_mean(attention),
        _compute_member_mean(gate_weights) if gate_weights else None,
        scores_by_expert,
    )
