"""Selecting the scan among the images of one file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

_MAX_PREVIEW_PIXELS = 25_000_000
_MIN_PREVIEW_MPP = 2.0
_PROBE_PX = 64
_MIN_PROBE_PX = 16
_MAX_PROBE_SOURCE_PX = 1024
_MIN_COPY_CORRELATION = 0.6
_MAX_GLASS_STD = 4.0


class MultipleImagesError(NotImplementedError):
    """A file contains more than one scan."""

    def __init__(self) -> None:
        super().__init__("it contains several images")


@dataclass(frozen=True)
class StoredImage:
    """One full-resolution image or pyramid level of a file."""

    size: tuple[int, int]
    mpp: float | None
    read_region: Callable[[int, int, int, int], NDArray[np.uint8]]
    """Returns (height, width, channels) for x, y, width and height."""

    @property
    def pixel_count(self) -> int:
        """The width multiplied by the height."""
        return self.size[0] * self.size[1]


def _read_probe(
    image: StoredImage, origin: NDArray[np.float64], size: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Return 8 x 8 grey values of a region whose `origin` and `size` are fractions of `image`."""
    region = np.round([origin * image.size, size * image.size]).astype(int).ravel().tolist()
    grey = image.read_region(*region)[..., :3].mean(2, dtype=np.float32)
    return np.asarray(cv2.resize(grey, (8, 8), interpolation=cv2.INTER_AREA), np.float32)


def is_downsampled_copy(image: StoredImage, source: StoredImage) -> bool:
    """Return whether `image` has the aspect ratio of `source`, and its content in nine regions."""
    downsample = source.size[0] / image.size[0]
    expected_height = source.size[1] / downsample
    if downsample < 1.7 or abs(image.size[1] - expected_height) > max(0.02 * expected_height, 2):
        return False
    probe_px = min(_PROBE_PX, _MAX_PROBE_SOURCE_PX / downsample, *image.size)
    if probe_px < _MIN_PROBE_PX:  # A thumbnail, too coarse to compare.
        return True
    size = probe_px / np.array(image.size)
    origins = np.array(list(product((0.2, 0.5, 0.8), repeat=2))) * (1 - size)
    image_probes = [_read_probe(image, origin, size) for origin in origins]
    source_probes = [_read_probe(source, origin, size) for origin in origins]
    probes = np.array([image_probes, source_probes])
    # Missing tiles decode as black, and need not be missing in both.
    grey = probes[:, probes.min(0) > 0]
    if grey.size == 0 or grey.std(1).max() < _MAX_GLASS_STD:
        return True
    return bool(grey.std(1).min() > 0 and np.corrcoef(grey)[0, 1] > _MIN_COPY_CORRELATION)


def select_scan(images: Sequence[StoredImage]) -> int:
    """Return the index of the finest image. Raise if another is neither a preview nor a copy."""
    mpps = np.array([image.mpp or np.inf for image in images])
    pixel_counts = np.array([image.pixel_count for image in images])
    # The largest of the images within 20% of the finest pixel size.
    scan_index = int(np.lexsort([-pixel_counts, mpps > 1.2 * mpps.min()])[0])
    scan = images[scan_index]
    source = scan
    for image in sorted(images, key=lambda image: -image.pixel_count):
        if image is scan:
            continue
        if image.mpp and scan.mpp:
            may_be_scan = image.mpp <= max(1.2 * scan.mpp, _MIN_PREVIEW_MPP)
        else:
            may_be_scan = image.pixel_count > scan.pixel_count / 5
        if may_be_scan or image.pixel_count > _MAX_PREVIEW_PIXELS:
            if not is_downsampled_copy(image, source):
                raise MultipleImagesError
            source = image
    return scan_index
