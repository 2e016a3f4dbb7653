"""The network of a subtype model: an ensemble whose members each have experts and a fusion."""

import torch
from torch import nn


class EnsembleMember(nn.Module):
    """The experts and the fusion that were trained on one inner fold."""

    def __init__(self, experts: dict[str, nn.Module], fusion: nn.Module) -> None:
        super().__init__()
        self.experts = nn.ModuleDict(experts)
        self.fusion = fusion


class SubtypeEnsemble(nn.Module):
    """Members whose outputs are averaged.

    A slide's scores are `scale` times the mean of its patch logits. With the paper's sum, the
    probabilities of every large slide would saturate.
    """

    def __init__(self, members: list[EnsembleMember], scale: float = 1.0) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.scale = nn.Buffer(torch.tensor(scale))
