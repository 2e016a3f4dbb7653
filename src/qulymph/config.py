"""Option types and defaults. The command line imports this, so it imports no numerical library."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypedDict

from qulymph.cells.segmenters.registry import DEFAULT_SEGMENTER, get_segmenter_spec
from qulymph.errors import QulymphError

if TYPE_CHECKING:
    from torch.nn import Module

    from qulymph.runtime.executors import WorkerPool

BAG_TYPES = ("slides", "annotations", "cores")
PRESETS = ("paper",)
NUCLEI_SOURCES = ("find", "existing")
EXPORT_TABLES = (
    "cells",
    "type_probabilities",
    "edges",
    "patches",
    "embeddings",
    "slides",
    "anndata",
)
DEFAULT_METHOD = "weg-moe"
DEFAULT_RESULTS_DIRECTORY = "qulymph-results"


class TrainingOptions(TypedDict, total=False):
    """The keywords that `train` and `evaluate` share. `TrainingConfig` documents them."""

    encoder: str | Path | Module | None
    features: str | Path | None
    backbones: Sequence[str | Path]
    fine_tune: bool
    preset: str | None
    bags: str
    mpp: float | None
    results: str | Path | None
    cells: str | Path | None
    segmenter: str
    weights: str | Path | None
    seed: int
    device: str
    workers: int | None
    scheduler: str | None


def validate_bag_type(bag_type: str) -> None:
    """Raise QulymphError unless `bag_type` is one of BAG_TYPES."""
    if bag_type not in BAG_TYPES:
        raise QulymphError(f"There are no bags '{bag_type}'; choose from {', '.join(BAG_TYPES)}.")


@dataclass(frozen=True)
class RuntimeConfig:
    """Where jobs run. `WorkerPool` validates the values."""

    device: str = "auto"
    worker_count: int | None = None
    """The number of local processes; None selects it from the CPU cores, memory and GPUs."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose workers replace the local processes."""

    def create_worker_pool(self) -> WorkerPool:
        """Return the pool for these settings. It starts no process until it is given jobs."""
        from qulymph.runtime.executors import WorkerPool

        return WorkerPool(self.device, self.worker_count, self.scheduler)


@dataclass(frozen=True)
class SegmenterConfig:
    """The nucleus segmenter to create."""

    name: str = DEFAULT_SEGMENTER
    """A key of SEGMENTERS."""
    weights: str | Path | None = None
    """A weights file; None selects the shipped weights."""

    def __post_init__(self) -> None:
        get_segmenter_spec(self.name)  # Raises for an unknown name.


@dataclass(frozen=True)
class TrainingConfig:
    """The settings for training or evaluating a subtype model."""

    encoder: str | Path | Module | None = None
    """The image expert's encoder: a name, a Hugging Face ID, a directory or a torch module."""
    feature_directory: str | Path | None = None
    """The keyword `features`: a directory with a feature file for each slide, named by its stem."""
    backbones: Sequence[str | Path] = ()
    """The networks of the methods `cnn` and `ensemble`."""
    fine_tune: bool = False
    """Whether the backbones are trained too."""
    preset: str | None = None
    """One of PRESETS, or None for qulymph's defaults."""
    bag_type: str = "slides"
    """The keyword `bags`: which objects of a project have a diagnosis; one of BAG_TYPES."""
    default_mpp: float | None = None
    """The keyword `mpp`: µm per pixel of slides that declare none. It overrides no other value."""
    results_directory: str | Path | None = None
    """The keyword `results`: the directory with the corrections of a cohort table's slides."""
    cell_model: str | Path | None = None
    """The keyword `cells`: a model whose segmenter and cell classifier are used."""
    seed: int = 0
    segmenter: SegmenterConfig = field(default_factory=SegmenterConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def __post_init__(self) -> None:
        validate_bag_type(self.bag_type)
        if self.seed < 0:
            raise QulymphError(f"seed is {self.seed}; give an integer of 0 or more.")

    @classmethod
    def from_options(cls, options: TrainingOptions) -> Self:
        """Convert the keywords of a public function. Raise TypeError for an unknown keyword."""
        if unknown_keywords := options.keys() - TrainingOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument '{min(unknown_keywords)}'")
        return cls(
            encoder=options.get("encoder"),
            feature_directory=options.get("features"),
            backbones=tuple(options.get("backbones") or ()),
            fine_tune=options.get("fine_tune", cls.fine_tune),
            preset=options.get("preset"),
            bag_type=options.get("bags", cls.bag_type),
            default_mpp=options.get("mpp"),
            results_directory=options.get("results"),
            cell_model=options.get("cells"),
            seed=options.get("seed", cls.seed),
            segmenter=SegmenterConfig(
                options.get("segmenter", SegmenterConfig.name), options.get("weights")
            ),
            runtime=RuntimeConfig(
                options.get("device", RuntimeConfig.device),
                options.get("workers"),
                options.get("scheduler"),
            ),
        )
