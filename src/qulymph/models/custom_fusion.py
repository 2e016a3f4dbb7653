"""The adapter for a fusion module that a user has registered."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

from qulymph.errors import QulymphError
from qulymph.models.experts import ExpertOutput, subtract_class_mean
from qulymph.models.fusion_layers import FusionOutput


class CustomFusion(nn.Module):
    """A copy of the module `fusion`, or the result of `fusion(class_count)`."""

    def __init__(self, fusion: Callable[..., object], class_count: int) -> None:
        super().__init__()
        module = copy.deepcopy(fusion) if isinstance(fusion, nn.Module) else fusion(class_count)
        if not isinstance(module, nn.Module):
            raise QulymphError(
                f"fusion(class_count) returned {type(module).__name__}; return a torch.nn.Module."
            )
        self.custom_module = module

    def forward(self, graph: ExpertOutput, image: ExpertOutput) -> FusionOutput:
        """Return the module's (P, classes) logits, centred so that their sign has a meaning."""
        logits = self.custom_module(graph, image)
        expected_shape = tuple(graph.patch_logits.shape)
        if not isinstance(logits, Tensor) or logits.shape != expected_shape:
            actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise QulymphError(
                f"{type(self.custom_module).__name__}.forward returned {actual}; return a tensor "
                f"of shape (patch_count, class_count) = {expected_shape}."
            )
        return FusionOutput(subtract_class_mean(logits.float()))
