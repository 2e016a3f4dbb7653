"""Display colours for the classes that a user creates without choosing one."""

from collections.abc import Collection

type Colour = tuple[int, int, int]

CLASS_COLOURS: tuple[Colour, ...] = (
    (0, 238, 170),
    (102, 17, 17),
    (70, 110, 255),
    (136, 187, 85),
    (136, 0, 187),
    (0, 85, 85),
    (153, 51, 17),
    (0, 0, 17),
)
"""Chosen greedily for the largest CIELAB distance from H&E, the built-in types and each other,
with normal vision, protanopia and deuteranopia."""


def choose_class_colour(name: str, used_colours: Collection[Colour]) -> Colour:
    """Return a colour for the class `name` that is not in `used_colours`, while one is left.

    The search starts at a hash of `name`, so a class usually has the same colour on every slide.
    """
    start_index = sum(name.encode()) % len(CLASS_COLOURS)
    candidates = CLASS_COLOURS[start_index:] + CLASS_COLOURS[:start_index]
    return next((colour for colour in candidates if colour not in used_colours), candidates[0])
