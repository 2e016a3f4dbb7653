"""Training samples: images at 0.25 µm/px with their target maps."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.training.segmenter.labelled_images import LabelledImage

SAMPLE_MPP = 0.25
# The channels of a target map. Offsets are in pixels.
FOREGROUND, DEPTH, OFFSET_X, OFFSET_Y, LOSS_WEIGHT, SIZE_WEIGHT = range(6)
TYPES = slice(6, 6 + len(COARSE_TYPES))
TARGET_CHANNELS = TYPES.stop


@dataclass
class Sample:
    """An (H, W, 3) image at SAMPLE_MPP with its training targets."""

    source: str
    """The name by which its sampling weight is looked up."""
    rgb: NDArray[np.uint8]
    targets: NDArray[np.float16]
    """(H, W, TARGET_CHANNELS)."""
    embeddings: NDArray[np.float16] | None = None
    """(H/4, W/4, EMBEDDING_SIZE), from the teacher."""
    is_annotated: NDArray[np.bool_] | None = None
    """(H, W): the pixels at which `targets` override the teacher's."""
    type_index: int | None = None
    """The index into COARSE_TYPES of most nuclei of an unlabelled image, if it is known."""


def resample_image(image: LabelledImage) -> LabelledImage:
    """Return `image` at SAMPLE_MPP."""
    if abs(image.mpp - SAMPLE_MPP) <= 0.02:
        return image
    scale = image.mpp / SAMPLE_MPP
    interpolation = cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
    rgb = cv2.resize(image.rgb, None, fx=scale, fy=scale, interpolation=interpolation)
    labels = cv2.resize(image.labels, rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return LabelledImage(
        image.dataset, rgb.astype(np.uint8), labels.astype(np.uint16), SAMPLE_MPP, image.types
    )


def upsample_pixels(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Resize `rgb` from 0.5 µm/px to SAMPLE_MPP."""
    return np.asarray(cv2.resize(rgb, None, fx=2, fy=2, interpolation=cv2.INTER_LANCZOS4), np.uint8)


def build_sample(image: LabelledImage) -> Sample:
    """Compute the target maps of `image`, which is at SAMPLE_MPP."""
    labels = image.labels
    y, x = np.indices(labels.shape)
    # A small nucleus counts as much as a large one, so its pixel weight is higher.
    size_weights = np.sqrt(600 / np.bincount(labels.ravel()).clip(150, 1200))
    size_weights[0] = 0
    one_hot_types = np.zeros((len(size_weights), len(COARSE_TYPES)), np.float16)
    for label, type_index in image.types.items():
        if label < len(one_hot_types):
            one_hot_types[label, type_index] = 1
    targets = np.empty((*labels.shape, TARGET_CHANNELS), np.float16)
    targets[..., FOREGROUND] = labels > 0
    targets[..., DEPTH] = image.depth / 255
    targets[..., OFFSET_X] = image.centres[labels, 0] - x
    targets[..., OFFSET_Y] = image.centres[labels, 1] - y
    targets[..., LOSS_WEIGHT] = image.valid_mask
    targets[..., SIZE_WEIGHT] = size_weights[labels]
    targets[..., TYPES] = one_hot_types[labels]
    return Sample(image.dataset, image.rgb, targets)
