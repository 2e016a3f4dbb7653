"""A region that the outputs propose for a closer look."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from qulymph.features.regions import Region
from qulymph.storage.summary import TypeShares


@dataclass(kw_only=True)
class ProposedRegion(Region):
    """A `Region` with what its close-up shows."""

    focus_um: NDArray[np.float64]
    """(2,): the centre of the close-up."""
    outlined_types: tuple[int, ...]
    """The indices of the cell types that are outlined in the close-up."""
    is_weak: bool = False
    """Whether its evidence for a subtype is weak."""
    type_shares: dict[str, TypeShares] = field(default_factory=dict)
    """Of evidence for a subtype, by the name of each of the subtype model's cell types."""


def format_region_class(prefix: str, name: str) -> str:
    """Return a QuPath class name without colons, which QuPath parses as subclass separators."""
    return f"{prefix} {name.replace(':', ' -')}"
