"""The choice of the cell types that count as large."""

import pytest

from qulymph.cells.classifier import CellClassifier, ClassifierStage
from qulymph.cells.large_types import select_counted_types
from qulymph.cells.table import CellType

LARGE_NAME = "Large (by shape)"


@pytest.mark.parametrize(
    ("learned_name", "absorbing_classes", "label_names", "expected"),
    [
        ("Plasma cell", {}, [], (LARGE_NAME,)),
        ("Blast", {LARGE_NAME: ["Blast"]}, [], (LARGE_NAME, "Blast")),
        ("Immunoblast", {}, ["Centroblast"], (LARGE_NAME, "Immunoblast", "Centroblast")),
        ("Centroblast", {}, ["Non-centroblast"], ("Centroblast",)),
    ],
)
def test_counted_types_follow_the_learned_classes(
    learned_name, absorbing_classes, label_names, expected
):
    stage = ClassifierStage(
        [CellType(learned_name, (0, 0, 0))], {}, absorbing_classes=absorbing_classes
    )
    classifier = CellClassifier((stage,))
    type_names = [cell_type.name for cell_type in classifier.cell_types] + label_names
    assert select_counted_types(type_names, classifier) == expected
