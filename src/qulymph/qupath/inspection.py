"""The properties of a project's images that can be read without analysing them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest
from qulymph.progress import Progress, ignore_progress
from qulymph.qupath.entries import ProjectEntry
from qulymph.slides.tiling import ANALYSIS_MPP
from qulymph.storage.cache import compute_slide_identity

_STAGE = "Checking the images"
_MIN_TISSUE_SATURATION = 20
"""In 8-bit levels."""


@dataclass(frozen=True)
class ImageInspection:
    """The header of an entry's image or, if `error` is set, the reason why it cannot be opened."""

    entry: ProjectEntry
    error: str = ""
    mpp: tuple[float, float] | None = None
    size_px: tuple[int, int] = (0, 0)
    tissue_fraction: float = 1.0
    """An approximation for time estimates only."""
    file_size: int = 0
    is_synthetic: bool = False
    key: str = ""
    """A digest of the file's path and state, the frame and the pixel size."""
    get_identity: Callable[[], str] = str
    """Returns `compute_slide_identity`, which reads the entire file on the first call."""

    @property
    def pixel_area_mm2(self) -> float:
        """The area of one pixel. An image without a pixel size is assumed to be a 20x scan."""
        mpp_x, mpp_y = self.mpp or (ANALYSIS_MPP, ANALYSIS_MPP)
        return mpp_x * mpp_y / 1e6

    @property
    def area_mm2(self) -> float:
        """The area of the image, including glass."""
        return self.size_px[0] * self.size_px[1] * self.pixel_area_mm2

    @property
    def tissue_mm2(self) -> float:
        """The approximate area of tissue."""
        return self.area_mm2 * self.tissue_fraction


def _estimate_tissue_fraction(thumbnail_path: Path) -> float:
    """Return the stained fraction of QuPath's thumbnail, or 1 if it has none.

    Tissue detection would take seconds for each slide.
    """
    with suppress(OSError), Image.open(thumbnail_path) as thumbnail:
        saturation = np.asarray(thumbnail.convert("RGB").convert("HSV"))[..., 1]
        return float(np.mean(saturation > _MIN_TISSUE_SATURATION))
    return 1.0


def _compute_identity(entry: ProjectEntry) -> str:
    with entry.open_slide(mpp_override=ANALYSIS_MPP) as slide:
        return compute_slide_identity(slide)


def _open_and_inspect(entry: ProjectEntry, project_path: Path) -> ImageInspection:
    thumbnail_path = entry.get_results_directory(project_path).with_name("thumbnail.jpg")
    # With an override, an image whose own pixel size is invalid opens too.
    with entry.open_slide(mpp_override=ANALYSIS_MPP) as slide:
        state = slide.path.stat()
        return ImageInspection(
            entry,
            mpp=slide.declared_mpp,
            size_px=(slide.frame.width, slide.frame.height),
            tissue_fraction=_estimate_tissue_fraction(thumbnail_path),
            file_size=state.st_size,
            is_synthetic=slide.reader.is_synthetic,
            get_identity=cache(partial(_compute_identity, entry)),
            key=compute_digest(
                str(slide.path),
                state.st_mtime_ns,
                slide.frame.matrix.tolist(),
                slide.reader.variant,
                [float(value) for value in slide.declared_mpp or ()],
            ),
        )


class ImageInspector:
    """Inspects images, and caches the results until an entry's builder or file changes."""

    def __init__(self) -> None:
        self._cache: dict[str, ImageInspection] = {}

    def inspect_entries(
        self,
        entries: Sequence[ProjectEntry],
        project_path: Path,
        progress: Progress = ignore_progress,
    ) -> list[ImageInspection]:
        """Return an inspection for each entry. Progress is reported only for uncached ones."""
        inspections = []
        for index, entry in enumerate(entries):
            try:
                path = entry.slide_path
                modification_time = path.stat().st_mtime_ns if path.exists() else None
                key = compute_digest(entry.builder, str(path), modification_time)
                if key not in self._cache:
                    progress(_STAGE, index, len(entries))
                    self._cache[key] = _open_and_inspect(entry, project_path)
                inspections.append(replace(self._cache[key], entry=entry))
            except (QulymphError, OSError) as error:
                inspections.append(ImageInspection(entry, error=str(error)))
        return inspections


def find_identical_images(inspections: Sequence[ImageInspection]) -> list[list[ImageInspection]]:
    """Return the groups of images with the same content and frame.

    Only files of equal size are digested, since digesting a slide takes seconds.
    """
    by_size = defaultdict(list)
    for inspection in inspections:
        if not inspection.error:
            by_size[inspection.file_size, inspection.size_px].append(inspection)
    by_identity = defaultdict(list)
    for candidates in by_size.values():
        for inspection in candidates if len(candidates) > 1 else ():
            by_identity[inspection.get_identity()].append(inspection)
    return [group for group in by_identity.values() if len(group) > 1]
