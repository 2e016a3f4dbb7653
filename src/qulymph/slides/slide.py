"""A slide in QuPath's coordinate frame, resampled to any pixel size."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.errors import QulymphError
from qulymph.slides.readers.base import SlideReader, convert_decoder_error
from qulymph.slides.readers.registry import open_reader

MIN_MPP = 0.05
MAX_NUCLEI_MPP = 1.1
"""The coarsest pixel size, in µm, at which nuclei are detected."""
MAX_IMAGE_MPP = 4.0
"""The coarsest pixel size, in µm, for a model that uses no nuclei."""
MAX_SIZE_PX = 1_000_000
MAX_AREA_MM2 = 20_000
"""The area of ten glass slides."""
_PHOTOGRAPH_SIZE_UM = 665.0
_MAX_PHOTOGRAPH_SIZE_PX = 10_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frame:
    """The coordinate frame of the displayed image, with its width and height in pixels."""

    width: int
    height: int
    file_transform: tuple[float, ...] = (1, 0, 0, 0, 1, 0)
    """The row-major 2 x 3 affine transform from this frame to the file's level 0, in pixels."""

    @classmethod
    def from_reader(cls, reader: SlideReader, crop: bool = True) -> Self:
        """Return the frame of a file. `crop` limits it to the scanned area, as QuPath's default."""
        if crop and reader.bounds:
            x, y, width, height = reader.bounds
            return cls(width, height, (1, 0, x, 0, 1, y))
        return cls(*reader.level_sizes[0])

    @property
    def matrix(self) -> NDArray[np.float64]:
        """`file_transform` as a homogeneous (3, 3) matrix."""
        return np.array([*self.file_transform, 0, 0, 1], float).reshape(3, 3)

    def create_view(self, width: int, height: int, transform: tuple[float, ...]) -> Frame:
        """Return a crop, rotation or flip, whose pixels `transform` (2 x 3) maps to this frame."""
        combined = self.matrix @ Frame(width, height, transform).matrix
        return Frame(width, height, tuple(combined[:2].ravel().tolist()))


@dataclass(frozen=True)
class EquivalentView:
    """Another frame and reader variant of the same image, under which corrections may be stored."""

    frame: Frame
    variant: str = ""
    offset_px: tuple[float, float] = (0.0, 0.0)
    """Added to a position in this view, it gives the position in the slide's frame."""


def _read_file_state(path: Path) -> tuple[int, int] | None:
    """Return the size and modification time of `path`, or None if it is inaccessible."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class Slide:
    """An open slide. Use it as a context manager, or call `close`.

    Positions in µm are relative to the top left corner of `frame`, with y pointing down.

    A slide with `mpp=None` is a photograph. It is assigned a pixel size that makes its longer
    edge five patches long, and no length or area may be reported for it.
    """

    def __init__(
        self,
        path: Path,
        reader: SlideReader,
        frame: Frame,
        mpp: tuple[float, float] | None,
        equivalent_views: Sequence[EquivalentView] = (),
    ) -> None:
        self.path = path
        self.reader = reader
        self.frame = frame
        self.equivalent_views = equivalent_views
        self.declared_mpp = reader.mpp
        """The pixel size that the file or its project entry declares, even if it is overridden."""
        self.is_photograph = mpp is None
        if mpp is None:
            nominal_mpp = _PHOTOGRAPH_SIZE_UM / max(frame.width, frame.height)
            mpp = nominal_mpp, nominal_mpp
        self.mpp = np.array(mpp, float)
        """The width and height of a pixel of `frame`, in µm."""
        self.size_um = self.mpp * (frame.width, frame.height)
        """The width and height of `frame`."""
        self._is_closed = False
        self._initial_file_state = _read_file_state(path)
        if not self.is_photograph and not self._is_mpp_in_range(np.inf):
            self.close()
            self.validate_scale(needs_nuclei=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the file and the decoded pixels. Further calls have no effect."""
        if not self._is_closed:
            self._is_closed = True
            self.reader.close()

    def _is_mpp_in_range(self, max_mpp: float) -> bool:
        return bool(((self.mpp >= MIN_MPP) & (self.mpp <= max_mpp) & np.isfinite(self.mpp)).all())

    @property
    def resolves_nuclei(self) -> bool:
        """Whether the pixel size is declared or overridden, and fine enough to detect nuclei."""
        return not self.is_photograph and self._is_mpp_in_range(MAX_NUCLEI_MPP)

    def validate_scale(self, needs_nuclei: bool, allow_photographs: bool = False) -> None:
        """Raise QulymphError if the pixel size is missing or out of range, or the slide too large.

        `needs_nuclei` selects MAX_NUCLEI_MPP instead of MAX_IMAGE_MPP as the upper limit.
        `allow_photographs` accepts a small image without a pixel size, unless `needs_nuclei`.
        """
        size_px = max(self.frame.width, self.frame.height)
        max_mpp = MAX_NUCLEI_MPP if needs_nuclei else MAX_IMAGE_MPP
        if self.is_photograph:
            if needs_nuclei or not allow_photographs or size_px > _MAX_PHOTOGRAPH_SIZE_PX:
                raise QulymphError(
                    f"{self.path} has no pixel size; give its microns per pixel with --mpp, "
                    "in the cohort's mpp column, or in QuPath's Image tab."
                )
        elif not self._is_mpp_in_range(max_mpp):
            requirement = "nuclei need" if needs_nuclei else "a model needs"
            raise QulymphError(
                f"{self.path} has {self.mpp[0]:.3g} µm per pixel, but {requirement} {MIN_MPP} to "
                f"{max_mpp}; use a 20x or 40x scan, or correct the pixel size with --mpp."
            )
        if size_px > MAX_SIZE_PX or self.size_um.prod() > MAX_AREA_MM2 * 1e6:
            raise QulymphError(
                f"{self.path} exceeds the limits of {MAX_SIZE_PX:,} pixels in width or height and "
                f"{MAX_AREA_MM2:,} mm²; check its pixel size, or export a part of it."
            )

    def to_microns(self, geometry_px: shapely.Geometry | None) -> shapely.Geometry:
        """Scale a geometry from pixels of `frame` to µm. Return None for None."""
        return shapely.transform(geometry_px, lambda points: points * self.mpp)

    def select_level(self, mpp: float) -> tuple[int, NDArray[np.float64]]:
        """Return the coarsest pyramid level that resolves `mpp`, and its x and y downsample."""
        sizes = np.array(self.reader.level_sizes, float)
        downsamples = sizes[0] / sizes
        # Level sizes are rounded, so an integer factor that reproduces a size is the true factor.
        is_integer = np.abs(sizes[0] / downsamples.round() - sizes) <= 1
        downsamples = np.where(is_integer, downsamples.round(), downsamples)
        candidate_levels = np.flatnonzero((downsamples * self.mpp).max(1) <= mpp * 1.05)
        level = int(candidate_levels[-1]) if len(candidate_levels) else 0
        return level, downsamples[level]

    def require_unchanged(self) -> None:
        """Raise QulymphError if the file was modified or removed since it was opened.

        Otherwise different pixels would be cached and corrected under this slide's identity.
        """
        if _read_file_state(self.path) != self._initial_file_state:
            raise QulymphError(
                f"{self.path} vanished or changed while it was being read; check that its disk "
                "is connected and that it has been copied completely, then run again."
            )

    def read_region(
        self, x: float, y: float, width: int, height: int, mpp: float
    ) -> NDArray[np.uint8]:
        """Return (height, width, 3) RGB pixels of the slide, resampled to `mpp` µm per pixel.

        `x`, `y`, `width` and `height` are in resampled pixels, so the region starts at
        (x * mpp, y * mpp) µm. A pixel has the same value in every region that contains it.
        Pixels beyond the edge of the file are reflected. Thread-safe.
        """
        level, downsample = self.select_level(mpp)
        region_to_frame = np.diag([*(mpp / self.mpp), 1]) @ [[1, 0, x], [0, 1, y], [0, 0, 1]]
        region_to_level = (self.frame.matrix @ region_to_frame)[:2] / downsample[:, None]
        # Blocks of pixels are averaged first, so that the final interpolation cannot alias.
        level_size = np.array(self.reader.level_sizes[level])
        block_size = np.clip(np.abs(region_to_level[:, :2]).max(1) + 0.3, 1, level_size).astype(int)
        block_counts = level_size // block_size
        region_to_blocks = region_to_level / block_size[:, None]
        corners = region_to_blocks @ [[0, width], [0, height], [1, 1]]
        start = np.clip(np.floor(corners.min(1)) - 2, 0, block_counts - 1).astype(int)
        end = np.clip(np.ceil(corners.max(1)) + 2, start + 1, block_counts).astype(int)
        pixels = self._read_level(level, start * block_size, (end - start) * block_size)
        blocks = cv2.resize(pixels, (end - start).tolist(), interpolation=cv2.INTER_AREA)
        # OpenCV's integer coordinates are pixel centres, not corners.
        region_to_blocks[:, 2] += region_to_blocks[:, :2].sum(1) / 2 - 0.5 - start
        is_aligned = np.allclose(region_to_blocks, region_to_blocks.round(), rtol=0, atol=1e-7)
        interpolation = cv2.INTER_NEAREST if is_aligned else cv2.INTER_CUBIC
        warped = cv2.warpAffine(
            blocks,
            region_to_blocks,
            (width, height),
            flags=interpolation | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REFLECT,
        )
        return np.asarray(warped, np.uint8)

    def _read_level(
        self, level: int, origin_px: NDArray[np.int64], size_px: NDArray[np.int64]
    ) -> NDArray[np.uint8]:
        if self._is_closed:
            raise QulymphError(f"{self.path} is closed; read it inside its `with` block.")
        try:
            pixels = self.reader.read_region(level, *origin_px.tolist(), *size_px.tolist())
        except Exception as error:  # Decoders raise arbitrary exception types on corrupt data.
            self.require_unchanged()
            raise convert_decoder_error(self.path, error) from error
        self.require_unchanged()
        return pixels


def resolve_mpp(
    mpp_override: float | None, declared_mpp: tuple[float, float] | None, default_mpp: float | None
) -> tuple[float, float] | None:
    """Return the first of the three pixel sizes that is not None, as x and y in µm."""
    if mpp_override is not None:
        return mpp_override, mpp_override
    if declared_mpp is None and default_mpp is not None:
        return default_mpp, default_mpp
    return declared_mpp


def list_legacy_views(reader: SlideReader) -> list[EquivalentView]:
    """Return the frame that release 0.4.0 used for the file, if it differs from the current one."""
    if reader.legacy_bounds is None:
        return []
    x, y, width, height = reader.legacy_bounds
    legacy_frame = Frame(width, height, (1, 0, x, 0, 1, y))
    frame = Frame.from_reader(reader)
    if legacy_frame == frame:
        return []
    offset_px = x - frame.file_transform[2], y - frame.file_transform[5]
    return [EquivalentView(legacy_frame, reader.variant, offset_px)]


def open_slide(
    path: str | os.PathLike[str],
    mpp_override: float | None = None,
    default_mpp: float | None = None,
) -> Slide:
    """Open a slide file or OME-Zarr directory, in the frame that QuPath displays by default.

        with qulymph.open_slide("a.svs") as slide:
            rgb = slide.read_region(0, 0, 512, 512, mpp=0.5)

    `mpp_override` replaces the pixel size that the file declares, and `default_mpp` applies only
    if it declares none; both are in µm per pixel. A Z-stack is read in its sharpest plane.
    Raises QulymphError if the file is missing, corrupt or in an unsupported format.
    """
    slide_path = Path(path)
    reader = open_reader(slide_path)
    if reader.has_implicit_bounds and reader.bounds and any(reader.bounds[:2]):
        logger.warning(
            "%s omits the tiles at its edges. Coordinates are relative to pixel (%d, %d), where "
            "OpenSlide 4.0.1 and later crop it. If QuPath shows the image uncropped, analyse it "
            "in a QuPath project instead of importing the GeoJSON.",
            slide_path.name,
            *reader.bounds[:2],
        )
    mpp = resolve_mpp(mpp_override, reader.mpp, default_mpp)
    return Slide(slide_path, reader, Frame.from_reader(reader), mpp, list_legacy_views(reader))
