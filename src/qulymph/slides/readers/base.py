"""The interface of slide readers, and their errors. Coordinates here are the file's pixels."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qulymph.errors import OutOfMemoryError, QulymphError, is_out_of_memory

MAX_DECODED_PIXELS = 170_000_000
"""The limit for an image, tile or strip that can only be decoded in one call."""
USE_QUPATH_HINT = "add it to a QuPath project and annotate that."
_UNSUPPORTED_LAYOUT = re.compile("unsupported|not supported|FocalPlanes|find main image", re.I)
"""The last two are OpenSlide's messages for a DICOM Z-stack and for a fluorescence SCN file."""
_CODEC_ALLOCATION_FAILURE = re.compile("out.of.memory|MEM_ERROR|allocation (error|fail)", re.I)
_DECODER_REVISION = 3
"""Increment with any change to the pixels that a reader returns."""


class SlideReader(ABC):
    """A pyramid of 8-bit RGB levels.

    Cache keys include the name of the subclass, so renaming one invalidates cached analyses.
    """

    level_sizes: Sequence[tuple[int, int]]
    """The width and height of each level, starting with the full resolution."""
    mpp: tuple[float, float] | None = None
    """The width and height of a level 0 pixel in µm, if the file declares them."""
    bounds: tuple[int, int, int, int] | None = None
    """The x, y, width and height of the scanned area at level 0, if the file declares one."""
    has_implicit_bounds = False
    """Whether `bounds` is derived from the missing tiles, as OpenSlide does since 4.0.1."""
    legacy_bounds: tuple[int, int, int, int] | None = None
    """The area that release 0.4.0 used for this file, if it may differ from `bounds`."""
    is_synthetic = False
    """Whether qulymph generated the file."""
    has_file_coordinates = True
    """Whether level 0 has the file's own pixel coordinates, as other tools report them."""
    content_digest: str | None = None
    """A digest of the pixels of an image that has no file."""
    variant = ""
    """Identifies the image in a file that provides several. Slide identities include it."""
    version: tuple[object, ...] = ()
    """The decoder's revision, library versions and options. Cache keys include it."""
    z_count = 1
    """The number of focal planes."""
    z_index = 0
    """The plane that is read. It is part of `version` but not of `variant`, since a correction
    applies to its cell in every plane."""

    @abstractmethod
    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return (height, width, 3) RGB pixels. Must be thread-safe.

        The region is in pixels of `level`, and lies inside that level.
        """

    @abstractmethod
    def close(self) -> None:
        """Release open files and decoded pixels."""


class NotRgbError(QulymphError):
    """The file at `path` is greyscale, multichannel or not 8-bit."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is not a single 8-bit colour image; give a brightfield H&E image in RGB."
        )


class ImageTooLargeError(QulymphError):
    """The file at `path` would need more than MAX_DECODED_PIXELS decoded in one call."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} exceeds the limit of {MAX_DECODED_PIXELS:,} pixels in one tile, strip or "
            "untiled image; save it as a tiled TIFF."
        )


class TruncatedFileError(QulymphError):
    """The file at `path` lacks data that its header refers to."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is truncated; copy it again from its source.")


class UnreadableSlideError(QulymphError):
    """A decoder raised `error` for the file at `path`, which is unsupported or corrupt."""

    def __init__(self, path: Path, error: Exception) -> None:
        reason = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, NotImplementedError) or _UNSUPPORTED_LAYOUT.search(reason):
            message = (
                f"{path} has a layout that qulymph does not read ({reason}); {USE_QUPATH_HINT}"
            )
        else:
            message = (
                f"{path} cannot be read, and may be truncated or damaged ({reason}); "
                "copy it again from its source."
            )
        super().__init__(message)


def convert_decoder_error(path: Path, error: Exception) -> QulymphError:
    """Return the error to raise for one that occurred while `path` was opened or decoded."""
    if is_out_of_memory(error) or _CODEC_ALLOCATION_FAILURE.search(str(error)):
        return OutOfMemoryError(path)
    return UnreadableSlideError(path, error)


@cache
def get_decoder_version(*packages: str) -> tuple[object, ...]:
    """Return the `SlideReader.version` of a reader that decodes with these distributions."""
    return _DECODER_REVISION, *(f"{name} {metadata.version(name)}" for name in packages)


def composite_on_white(image: Image.Image) -> NDArray[np.uint8]:
    """Return the (height, width, 3) pixels of an RGB or RGBA `image` on a white background."""
    if image.mode == "RGB":
        return np.asarray(image)
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return np.asarray(background)


def convert_tiff_pixels(pixels: NDArray[np.uint8], page: Any) -> NDArray[np.uint8]:
    """Convert (height, width, samples) pixels of a TIFF `page` to RGB on a white background."""
    # The ExtraSamples tag is 1 for premultiplied alpha, and 2 for straight alpha.
    mode = {(1,): "RGBa", (2,): "RGBA"}.get(tuple(page.extrasamples))
    if mode is None:
        return np.ascontiguousarray(pixels[..., :3])
    return composite_on_white(Image.fromarray(np.ascontiguousarray(pixels), mode).convert("RGBA"))
