"""Images with manually segmented nuclei: the segmenter's training and evaluation data."""

import csv
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from qulymph.errors import QulymphError
from qulymph.models.coarse_types import COARSE_TYPES

PARTIALLY_LABELLED_DATASETS = {"nuinsseg"}
"""Dense areas of these data sets contain unlabelled nuclei."""

# CoNSeP's seven types, merged as in its paper.
_COARSE_TYPE_BY_CONSEP_TYPE = {
    "inflammatory": "lymphoid",
    "healthy_epithelial": "epithelial",
    "malignant_epithelial": "epithelial",
    "fibroblast": "spindle",
    "muscle": "spindle",
    "endothelial": "spindle",
}


@dataclass
class LabelledImage:
    """An (H, W, 3) image and its (H, W) instance labels, in which 0 is background."""

    dataset: str
    rgb: NDArray[np.uint8]
    labels: NDArray[np.uint16]
    mpp: float
    types: dict[int, int] = field(default_factory=dict)
    """Indices into COARSE_TYPES by label, for the nuclei that have a type."""

    @cached_property
    def bounding_boxes(self) -> dict[int, tuple[slice, ...]]:
        """The row and column slices of each nucleus, by label."""
        boxes = ndimage.find_objects(self.labels)
        return {label: box for label, box in enumerate(boxes, 1) if box}

    @cached_property
    def centres(self) -> NDArray[np.float64]:
        """The centroid (x, y) of each nucleus in pixels, indexed by label."""
        centres = np.zeros((int(self.labels.max()) + 1, 2))
        for label, (rows, columns) in self.bounding_boxes.items():
            y, x = np.nonzero(self.labels[rows, columns] == label)
            centres[label] = x.mean() + columns.start, y.mean() + rows.start
        return centres

    @cached_property
    def depth(self) -> NDArray[np.uint8]:
        """The (H, W) distance to the boundary, scaled to a maximum of 255 in each nucleus."""
        depth = np.zeros(self.labels.shape, np.uint8)
        for label, box in self.bounding_boxes.items():
            mask = self.labels[box] == label
            padded_mask = np.pad(mask, 1).astype(np.uint8)
            distance = cv2.distanceTransform(padded_mask, cv2.DIST_L2, 5)[1:-1, 1:-1]
            depth[box][mask] = 255 * distance[mask] / distance.max()
        return depth

    @cached_property
    def valid_mask(self) -> NDArray[np.uint8]:
        """(H, W): 0 where background is as dark as the nuclei and may be an unlabelled one."""
        is_foreground = self.labels > 0
        if self.dataset not in PARTIALLY_LABELLED_DATASETS or not is_foreground.any():
            return np.ones(is_foreground.shape, np.uint8)
        red = cv2.GaussianBlur(self.rgb[..., 0], (0, 0), 2)
        is_near_nucleus = cv2.dilate(is_foreground.astype(np.uint8), np.ones((7, 7), np.uint8)) > 0
        is_pale = red > np.percentile(red[is_foreground], 70)
        return np.asarray(is_near_nucleus | is_pale, np.uint8)


def _read_types(path: Path) -> dict[int, int]:
    if not path.exists():
        return {}
    types = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            coarse_type = _COARSE_TYPE_BY_CONSEP_TYPE.get(row["type"], row["type"])
            types[int(row["id"])] = COARSE_TYPES.index(coarse_type)
    return types


def read_image_types(table_file: Path) -> dict[Path, int]:
    """Return the index into COARSE_TYPES of each image that `table_file` lists, if it exists."""
    if not table_file.exists():
        return {}
    try:
        with table_file.open(encoding="utf-8-sig", newline="") as file:
            return {
                table_file.parent / row["file"]: COARSE_TYPES.index(row["type"])
                for row in csv.DictReader(file)
            }
    except (KeyError, ValueError) as error:
        raise QulymphError(
            f"{table_file} needs the columns 'file' and 'type', and each type must be one of "
            f"{', '.join(COARSE_TYPES)}."
        ) from error


def _read_image(directory: Path, row: dict[str, str]) -> LabelledImage:
    """Read the files of one `row` of index.csv."""
    dataset_directory = directory / row["dataset"]
    name = row["name"]
    return LabelledImage(
        dataset=row["dataset"],
        rgb=np.array(Image.open(dataset_directory / f"{name}.jpg").convert("RGB")),
        labels=np.array(Image.open(dataset_directory / f"{name}.labels.png"), np.uint16),
        mpp=float(row["um_per_px"]),
        types=_read_types(dataset_directory / f"{name}.types.csv"),
    )


def read_labelled_images(
    directory: Path, splits: set[str], for_training: bool
) -> list[LabelledImage]:
    """Read the images that `directory`/index.csv lists in any of `splits`.

    If `for_training` is true, images with a non-commercial licence are omitted from every split.
    """
    try:
        with (directory / "index.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["split"] in splits]
        if for_training:
            rows = [row for row in rows if "-NC" not in row["licence"].upper()]
        images = [_read_image(directory, row) for row in rows]
    except (OSError, KeyError, ValueError) as error:
        raise QulymphError(
            f"{directory} cannot be read as outlined nuclei ({error}); "
            "use the directory layout in docs/nuclei.md."
        ) from error
    if not images:
        raise QulymphError(
            f"{directory / 'index.csv'} lists no usable image in the split {' or '.join(splits)}; "
            "add at least one."
        )
    return images
