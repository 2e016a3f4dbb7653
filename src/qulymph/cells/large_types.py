"""Which of a slide's cell types are large lymphoid cells, whatever the user has named them."""

import re
from collections.abc import Sequence

from qulymph.cells.classifier import CellClassifier
from qulymph.cells.rule_based import LARGE, RULE_BASED_TYPES

_CENTROBLAST_PATTERN = re.compile(r"(?<!non.)(?<!not.)[cz]entroblast|^cb$", re.IGNORECASE)
_LARGE_CELL_PATTERN = re.compile(r"^large|^lbc$|immunoblast|hodgkin|sternberg", re.IGNORECASE)


def find_large_types(type_names: Sequence[str], classifier: CellClassifier) -> list[int]:
    """Return the indices of the `type_names` that denote large cells or absorb the type Large."""
    absorbing_names = {
        name
        for stage in classifier.stages
        for name in stage.absorbing_classes.get(RULE_BASED_TYPES[LARGE].name, ())
    }
    return [
        index
        for index, name in enumerate(type_names)
        if name in absorbing_names
        or _CENTROBLAST_PATTERN.search(name)
        or _LARGE_CELL_PATTERN.search(name)
    ]


def select_counted_types(type_names: Sequence[str], classifier: CellClassifier) -> tuple[str, ...]:
    """Return the types counted per field: centroblasts if they are predicted, or else large."""
    if any(_CENTROBLAST_PATTERN.search(cell_type.name) for cell_type in classifier.cell_types):
        return tuple(filter(_CENTROBLAST_PATTERN.search, type_names))
    return tuple(type_names[index] for index in find_large_types(type_names, classifier))
