"""Warnings for staining that differs from the H&E on which the segmenter was trained.

Each rule is applied to single patches, and warns if it holds in most of them, so that ink, blood,
pigment or fat in a part of the slide causes no warning. docs/quality.md gives the measured rates.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from qulymph.slides.appearance import PatchAppearance

MIN_CONTRAST = 0.10
MAX_NUCLEAR_BLUE_TO_RED = 1.18
MAX_CONTRAST_BLUE_TO_RED = 1.08
"""Haematoxylin absorbs less blue than red. Nuclei are reddish if both ratios of OD are exceeded."""
SWAPPED_CONTRAST_BLUE_TO_RED = 1.15
"""Above this, the nuclei's excess OD over the background is sufficient by itself."""
MIN_NUCLEAR_RED_TO_GREEN = 0.43
"""Below this, even the darkest pixels contain mostly eosin."""
MIN_NUCLEAR_BLUE_TO_RED = 0.42
MAX_BLUE_FRACTION = 0.2
MAX_BACKGROUND_RED_TO_GREEN = 0.88
MIN_BACKGROUND_BLUE_TO_RED = 0.62
MAX_MAGENTA_DENSITY = 0.62
MAX_MAGENTA_BLUE_TO_GREEN = 0.46
MIN_BACKGROUND_BLUE_TO_GREEN = 0.26
MAX_MAGENTA_RED_TO_GREEN = 0.7
MIN_BLACK_CHANNEL_RATIO = 0.87
MIN_BLACK_DENSITY = 0.5


def _is_faded(patch: PatchAppearance) -> bool:
    return patch.contrast < MIN_CONTRAST


def _has_reddish_nuclei(patch: PatchAppearance) -> bool:
    red, green, blue = patch.nuclear_colour
    excess_red, _, excess_blue = patch.nuclear_colour - patch.background_colour
    is_red = blue > MAX_NUCLEAR_BLUE_TO_RED * red
    limit = MAX_CONTRAST_BLUE_TO_RED if is_red else SWAPPED_CONTRAST_BLUE_TO_RED
    return bool(excess_blue > limit * excess_red or red < MIN_NUCLEAR_RED_TO_GREEN * green)


def _is_magenta(patch: PatchAppearance) -> bool:
    red, green, blue = patch.background_colour
    is_intense = patch.magenta_density > MAX_MAGENTA_DENSITY
    limit = MAX_MAGENTA_BLUE_TO_GREEN if is_intense else MIN_BACKGROUND_BLUE_TO_GREEN
    return bool(blue < limit * green and red < MAX_MAGENTA_RED_TO_GREEN * green)


def _is_blue(patch: PatchAppearance) -> bool:
    red, green, blue = patch.background_colour
    return bool(
        patch.blue_fraction > MAX_BLUE_FRACTION
        or patch.nuclear_colour[2] < MIN_NUCLEAR_BLUE_TO_RED * patch.nuclear_colour[0]
        or (red > MAX_BACKGROUND_RED_TO_GREEN * green and blue < MIN_BACKGROUND_BLUE_TO_RED * red)
    )


def _is_black(patch: PatchAppearance) -> bool:
    colour: list[float] = patch.nuclear_colour.tolist()
    return min(colour) > max(MIN_BLACK_CHANNEL_RATIO * max(colour), MIN_BLACK_DENSITY)


class _Rule(NamedTuple):
    predicate: Callable[[PatchAppearance], bool]
    patch_fraction: float
    """The rule warns if `predicate` is true for more than this fraction of the patches."""
    warning: str


_RULES = (
    _Rule(
        _is_faded,
        0.75,
        "The haematoxylin is very faint or absent, so cell types are unreliable; "
        "check for failed or faded staining.",
    ),
    _Rule(
        _has_reddish_nuclei,
        0.75,
        "The nuclei are red or brown instead of blue, so cell types are unreliable; check for "
        "weak or reddish haematoxylin, swapped colour channels, or a stain other than H&E.",
    ),
    _Rule(
        _is_magenta,
        0.5,
        "The stain does not look like H&E: it is magenta, as with PAS; use the case's H&E slide.",
    ),
    _Rule(
        _is_blue,
        0.5,
        "The stain does not look like H&E: it is too blue, as with Giemsa, trichrome or failed "
        "eosin; use the case's H&E slide.",
    ),
    _Rule(
        _is_black,
        0.5,
        "The stain does not look like H&E: its darkest structures are black, as with silver; "
        "use the case's H&E slide.",
    ),
)


def check_stain(patches: Sequence[PatchAppearance]) -> list[str]:
    """Return the warning of the first rule that holds, or an empty list."""
    for rule in _RULES:
        if sum(map(rule.predicate, patches)) > rule.patch_fraction * len(patches):
            return [rule.warning]
    return []
