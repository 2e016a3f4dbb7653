"""The registry of subtyping methods. Imports no third-party package, so the CLI can list them."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass

from qulymph.errors import QulymphError
from qulymph.models import fusions

GRAPH_EXPERT = "graph"
IMAGE_EXPERT = "image"
HACT_EXPERT = "hact"
ABMIL_EXPERT = "abmil"
MORPHOMETRY_EXPERT = "morphometry"


@dataclass(frozen=True)
class MethodSpec:
    """The experts and the fusion of a subtyping method, which determine its inputs and trainer."""

    expert_names: tuple[str, ...] = ()
    """Empty for a stacked method, which has one linear expert per backbone."""
    fusion_module: str | None = None
    """The module that defines `build_fusion`; None for a weighted sum of the experts."""
    combines_backbones: bool = False
    """Whether one model of a stacked method has all backbones, instead of exactly one."""
    model_module: str | None = None
    """The module that defines `build_member` and `predict_bag`, if the method has its own."""
    training_module: str | None = None
    """The module that defines `fit_ensemble`, if the method has its own trainer."""
    custom_fusion: Callable[..., object] | None = None
    """The argument of `register_fusion`, for a user's method."""

    @property
    def is_stacked(self) -> bool:
        """Whether the method is trained by `fit_stack`."""
        return not self.expert_names

    @property
    def is_mixture(self) -> bool:
        """Whether the method is trained by `fit_mixtures`."""
        return not self.is_stacked and not self.training_module

    @property
    def uses_cell_graph(self) -> bool:
        """Whether an expert needs segmented nuclei."""
        return not {GRAPH_EXPERT, HACT_EXPERT, MORPHOMETRY_EXPERT}.isdisjoint(self.expert_names)

    @property
    def uses_morphometry(self) -> bool:
        """Whether an expert needs the slide's interpretable features."""
        return MORPHOMETRY_EXPERT in self.expert_names

    @property
    def uses_tissue_graph(self) -> bool:
        """Whether an expert needs tissue regions and deep cell features."""
        return HACT_EXPERT in self.expert_names


def _find_fusion_methods() -> dict[str, MethodSpec]:
    """Return a method per module of `qulymph.models.fusions`, without importing the modules."""
    return {
        module.name.replace("_", "-"): MethodSpec(
            (GRAPH_EXPERT, IMAGE_EXPERT), f"{fusions.__name__}.{module.name}"
        )
        for module in pkgutil.iter_modules(fusions.__path__)
    }


METHODS = {
    "image": MethodSpec((IMAGE_EXPERT,)),
    "abmil": MethodSpec((ABMIL_EXPERT,)),
    "graph": MethodSpec((GRAPH_EXPERT,)),
    "hact": MethodSpec((HACT_EXPERT,)),
    **_find_fusion_methods(),
    "cnn": MethodSpec(),
    "ensemble": MethodSpec(combines_backbones=True),
    "morphometry": MethodSpec(
        (MORPHOMETRY_EXPERT,),
        model_module="qulymph.subtyping.morphometry",
        training_module="qulymph.training.morphometry",
    ),
}

PAPER_METHODS = (
    "image",
    "graph",
    "hact",
    "concat",
    "pathomic",
    "mcat-g2i",
    "mcat-i2g",
    "mutual",
    "moe",
    "weg-moe",
)
"""The rows of Table 1 in the WEG-MoE paper (arXiv 2503.00925), in order."""


def register_fusion(name: str, fusion: Callable[..., object]) -> None:
    """Make a fusion of the graph and image experts available as the method `name`.

    `fusion` is a `torch.nn.Module`, which is copied for each ensemble member, or a callable that
    builds one from the number of classes. Its `forward(graph, image)` receives each expert's output
    for the P patches of one slide, with (P, 256) `features` and (P, classes) `patch_logits`, and
    returns (P, classes) logits. A saved model holds the weights but no code, so the same call must
    precede loading it.
    """
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
        raise QulymphError(f"name is {name!r}; use lowercase letters, digits and hyphens.")
    if name == "all" or (name in METHODS and METHODS[name].custom_fusion is None):
        raise QulymphError(f"name is {name!r}, which is a built-in method; choose another.")
    if not callable(fusion):
        raise QulymphError(
            f"fusion is a {type(fusion).__name__}; give a torch.nn.Module, or its class."
        )
    METHODS[name] = MethodSpec((GRAPH_EXPERT, IMAGE_EXPERT), custom_fusion=fusion)
