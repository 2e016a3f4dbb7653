"""The identity of imported features, which a model records and checks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median, mode

from qulymph.errors import QulymphError

_MAX_PATCH_SIZE_RATIO = 1.3
"""The pixel sizes of scanners differ by up to 20% at one nominal magnification."""


@dataclass(frozen=True)
class FeatureSpec:
    """What is known about the features of a file or a cohort. None stands for unknown."""

    width: int | None = None
    """The number of features of a patch."""
    encoder_name: str | None = None
    patch_px: int | None = None
    """The size of the image that the encoder was given, before its own resizing."""
    patch_um: float | None = None
    has_coordinates: bool = True

    def __str__(self) -> str:
        text = f"{self.width} {self.encoder_name or 'imported'} features"
        sizes = [f"{self.patch_px} px"] if self.patch_px else []
        sizes += [f"{self.patch_um:.0f} µm"] if self.patch_um else []
        return f"{text} per patch of {' and '.join(sizes)}" if sizes else f"{text} per patch"

    def validate_match(self, expected: FeatureSpec, subject: object, requirement: str) -> None:
        """Raise QulymphError if a property that both specs know differs from `expected`.

        The message names the file `subject`. `requirement` precedes `expected` in it.
        """
        size_ratio = self.patch_um / expected.patch_um if self.patch_um and expected.patch_um else 1
        if self.width and self.width != expected.width:
            difference = "width"
        elif _are_different(self.encoder_name, expected.encoder_name):
            difference = "encoder"
        elif (
            _are_different(self.patch_px, expected.patch_px)
            or max(size_ratio, 1 / size_ratio) > _MAX_PATCH_SIZE_RATIO
        ):
            difference = "patch size"
        else:
            return
        raise QulymphError(
            f"{subject} has another {difference}: it holds {self}, but {requirement} {expected}; "
            "compute all features with one encoder, patch size and magnification."
        )


def _are_different(first: object, second: object) -> bool:
    return first is not None and second is not None and first != second


def _find_mode[T](values: Iterable[T | None]) -> T | None:
    known_values = [value for value in values if value is not None]
    return mode(known_values) if known_values else None


def merge_feature_specs(specs: Sequence[FeatureSpec]) -> FeatureSpec:
    """Return the most common value of each property of `specs`, and their median `patch_um`."""
    patch_sizes_um = [spec.patch_um for spec in specs if spec.patch_um]
    return FeatureSpec(
        _find_mode(spec.width for spec in specs),
        _find_mode(spec.encoder_name for spec in specs),
        _find_mode(spec.patch_px for spec in specs),
        median(patch_sizes_um) if patch_sizes_um else None,
        all(spec.has_coordinates for spec in specs),
    )
