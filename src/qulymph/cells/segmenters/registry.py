"""The registry of segmenters.

It imports no segmenter and no third-party library, so that the CLI can list the names quickly.
"""

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from qulymph.errors import QulymphError

if TYPE_CHECKING:
    from qulymph.cells.segmenters.base import Segmenter


class SegmenterSpec(NamedTuple):
    """The location of a segmenter's class, and the files that it stores in a model."""

    class_path: str
    """In the form `package.module:Class`."""
    weight_files: tuple[str, ...]
    """File names in a model directory. They are part of the model format."""

    def import_class(self) -> type[Segmenter]:
        """Import and return the class at `class_path`."""
        segmenter_class: type[Segmenter] = resolve_name(self.class_path)
        return segmenter_class


DEFAULT_SEGMENTER = "qulymph"
SEGMENTERS = {
    DEFAULT_SEGMENTER: SegmenterSpec(
        "qulymph.cells.segmenters.unet:UnetSegmenter", ("segmenter.safetensors",)
    ),
    "hovernet": SegmenterSpec(
        "qulymph.cells.segmenters.hovernet:HoverNetSegmenter",
        ("segmenter.safetensors", "hovernet.safetensors"),
    ),
}


def get_segmenter_spec(name: str) -> SegmenterSpec:
    """Return `SEGMENTERS[name]`, or raise a QulymphError that lists the valid names."""
    if name not in SEGMENTERS:
        raise QulymphError(f"There is no segmenter '{name}'; choose {' or '.join(SEGMENTERS)}.")
    return SEGMENTERS[name]


def create_segmenter(name: str, weights: str | Path | None, device: str) -> Segmenter:
    """Create the segmenter `name`. A `weights` file is validated immediately."""
    segmenter_class = get_segmenter_spec(name).import_class()
    return segmenter_class.from_weights(Path(weights) if weights else None, device)


def load_segmenter(name: str, directory: Path, device: str, file_prefix: str = "") -> Segmenter:
    """Load the segmenter `name` from its files in `directory`, each prefixed by `file_prefix`."""
    spec = get_segmenter_spec(name)
    files = [directory / f"{file_prefix}{file_name}" for file_name in spec.weight_files]
    return spec.import_class().load(files, device)
