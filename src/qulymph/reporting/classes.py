"""The coloured QuPath classes of a result's annotations, which the report's figures share."""

from qulymph.cells.table import CellType
from qulymph.reporting.cell_regions import ATYPICAL_CLASS
from qulymph.reporting.evidence import format_evidence_class
from qulymph.reporting.explanation import Explanation

FIELD_CLASS = CellType("Counted field", (255, 255, 255))
_REGION_COLOURS = (
    (213, 94, 0),
    (0, 114, 178),
    (0, 158, 115),
    (230, 159, 0),
    (86, 180, 233),
    (110, 60, 0),
    (150, 200, 0),
)
_ATYPICAL_COLOUR = 0, 0, 0
_EXCLUDED_COLOUR = 90, 90, 90


def list_region_classes(explanation: Explanation) -> list[CellType]:
    """Return the classes of the proposed and the excluded regions.

    The subtypes come first, so that each has the same colour on every slide.
    """
    subtypes = explanation.prediction.classes if explanation.prediction else []
    names = dict.fromkeys(map(format_evidence_class, subtypes))
    names |= dict.fromkeys(region.class_name for region in explanation.regions)
    colours = {
        name: _REGION_COLOURS[index % len(_REGION_COLOURS)]
        for index, name in enumerate(name for name in names if name != ATYPICAL_CLASS)
    }
    return [
        *(CellType(name, colours.get(name, _ATYPICAL_COLOUR)) for name in names),
        *(CellType(region.class_name, _EXCLUDED_COLOUR) for region in explanation.excluded_regions),
    ]


def list_annotation_classes(explanation: Explanation) -> list[CellType]:
    """Return the classes of all annotations: regions, compartments and counted fields."""
    classes = list_region_classes(explanation)
    if explanation.architecture:
        classes += map(CellType._make, explanation.architecture.compartments.classes)
        classes.append(FIELD_CLASS)
    return classes
