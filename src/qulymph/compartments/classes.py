"""Compartment classes, and the user's corrections of areas."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import shapely

from qulymph.cells.colours import Colour

GERMINAL_CENTRE = "Germinal centre"
MANTLE = "Mantle"
INTERFOLLICULAR = "Interfollicular"
NON_LYMPHOID = "Non-lymphoid"


class CompartmentClass(NamedTuple):
    """A compartment class and its RGB display colour."""

    name: str
    colour: Colour


DEFAULT_CLASSES = (
    CompartmentClass(GERMINAL_CENTRE, (255, 176, 0)),
    CompartmentClass(MANTLE, (0, 90, 181)),
    CompartmentClass(INTERFOLLICULAR, (120, 200, 190)),
    CompartmentClass(NON_LYMPHOID, (140, 140, 140)),
)
GERMINAL_CENTRE_INDEX, MANTLE_INDEX, INTERFOLLICULAR_INDEX, NON_LYMPHOID_INDEX = range(4)
NO_CLASS = 255
"""The class index of a position outside the analysed tissue."""

_FALLBACK_COLOURS = (220, 38, 127), (120, 94, 240), (254, 97, 0), (0, 130, 70), (130, 80, 30)
_FOLLICLE_PATTERN = re.compile(r"fol+[ií][ck]|germina|keimzentr|nodul", re.IGNORECASE)
_MANTLE_PATTERN = re.compile(r"mantle(?!.cell)", re.IGNORECASE)
_NON_FOLLICLE_PATTERN = re.compile(
    r"\b(inter|peri|para|extra|non|not?\b)|mantle|diffus|sclero|fibro", re.IGNORECASE
)


@dataclass(frozen=True)
class AreaCorrection:
    """An area that the user labelled. In a sequence, later corrections override earlier ones."""

    polygon_um: shapely.Geometry
    class_name: str
    colour: Colour | None = None
    is_rejection: bool = False
    """Whether the area is not of `class_name`. It then takes the next most probable class."""


def is_follicle_class(name: str) -> bool:
    """Return whether areas of the class `name` are measured as follicles."""
    return bool(_FOLLICLE_PATTERN.search(name)) and not _NON_FOLLICLE_PATTERN.search(name)


def is_follicle_or_mantle_class(name: str) -> bool:
    """Return whether areas of the class `name` count towards the follicular area."""
    return is_follicle_class(name) or bool(_MANTLE_PATTERN.search(name))


def extend_classes(
    classes: tuple[CompartmentClass, ...], additions: Sequence[tuple[str, Colour | None]]
) -> tuple[CompartmentClass, ...]:
    """Return `classes`, followed by each name of `additions` that they lack."""
    classes_by_name = {compartment.name: compartment for compartment in classes}
    for name, colour in additions:
        user_class_count = len(classes_by_name) - len(DEFAULT_CLASSES)
        fallback_colour = _FALLBACK_COLOURS[user_class_count % len(_FALLBACK_COLOURS)]
        classes_by_name.setdefault(name, CompartmentClass(name, colour or fallback_colour))
    return tuple(classes_by_name.values())
