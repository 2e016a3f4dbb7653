"""Annotated and synthetic examples of large, pale nuclei, which the labelled data sets lack."""

import csv
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.segmenters.base import Segmenter
from qulymph.cells.table import compute_equivalent_diameter
from qulymph.errors import QulymphError
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.slides.padded_tile import read_padded_tile
from qulymph.slides.slide import Slide, open_slide
from qulymph.slides.stains import HED_TO_DENSITY
from qulymph.slides.tiling import ANALYSIS_MPP, Tile
from qulymph.training.segmenter.labelled_images import LabelledImage
from qulymph.training.segmenter.metrics import rasterise
from qulymph.training.segmenter.samples import (
    LOSS_WEIGHT,
    SAMPLE_MPP,
    SIZE_WEIGHT,
    Sample,
    build_sample,
    upsample_pixels,
)

REGION_SIZE_PX = 256
_PASTE_SIZE_PX = 192


@dataclass
class AnnotatedRegion:
    """A square of REGION_SIZE_PX at 0.5 µm/px in which every large nucleus is annotated."""

    slide_name: str
    left: int
    top: int
    coarse_type: str
    """The type of all its nuclei; empty if they have several types."""
    polygons: dict[str, list[shapely.Polygon]] = field(default_factory=lambda: defaultdict(list))
    """By class (`nucleus`, `ambiguous` or `vacuole`), in the region's pixels."""

    def open_slide(self, slide_directory: Path) -> Slide:
        """Open the region's slide in `slide_directory`."""
        return open_slide(slide_directory / f"{self.slide_name}.tif", ANALYSIS_MPP)

    def segment_nuclei(self, slide: Slide, segmenter: Segmenter) -> NDArray[np.object_]:
        """Return the polygons that `segmenter` detects in and around the region, in its pixels."""
        tile = Tile(self.left, self.top, self.left + REGION_SIZE_PX, self.top + REGION_SIZE_PX)
        cells = segmenter.segment_tile(read_padded_tile(slide, tile.expand_by(5)))
        polygons_um = cells.to_polygons_um()
        origin = self.left, self.top
        return np.asarray(shapely.transform(polygons_um, lambda xy: xy / ANALYSIS_MPP - origin))


@dataclass
class PasteSource:
    """An annotated nucleus or vacuole for copy-paste augmentation."""

    density: NDArray[np.float32]
    """The optical density of its entire region, at SAMPLE_MPP."""
    polygon: shapely.Polygon
    is_nucleus: bool


def read_annotated_regions(path: Path, split: str) -> list[AnnotatedRegion]:
    """Read the regions of `split` from the table at `path`; docs/nuclei.md gives its columns."""
    regions: dict[str, AnnotatedRegion] = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                if row["split"] != split:
                    continue
                region = regions.setdefault(
                    row["field"],
                    AnnotatedRegion(row["slide"], int(row["left"]), int(row["top"]), row["type"]),
                )
                region.polygons[row["kind"]].append(shapely.from_wkt(row["outline"]))
    except (OSError, KeyError, ValueError, shapely.errors.ShapelyError) as error:
        raise QulymphError(f"{path} cannot be read as annotated nuclei ({error!r}).") from error
    return list(regions.values())


def _compute_distance(mask: NDArray[np.bool_]) -> NDArray[Any]:
    """Return each pixel's distance to `mask`."""
    return cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 5)


def _compute_density(rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(-np.log((rgb.astype(np.float32) + 1) / 256))


def _upscale_geometry(geometry: Any) -> Any:
    """Convert shapely geometries from pixels at 0.5 µm/px to pixels at SAMPLE_MPP."""
    return shapely.transform(geometry, lambda points: 2 * points)


def build_annotated_sample(
    region: AnnotatedRegion, slide_directory: Path, segmenter: Segmenter
) -> tuple[Sample, list[PasteSource]]:
    """Return the sample of `region`, and its annotations that can be pasted into other tissue.

    Its small nuclei are pseudo-labels from `segmenter`, with a lower weight than the annotations.
    """
    with region.open_slide(slide_directory) as slide:
        rgb = upsample_pixels(
            slide.read_region(region.left, region.top, REGION_SIZE_PX, REGION_SIZE_PX, ANALYSIS_MPP)
        )
        detections = region.segment_nuclei(slide, segmenter)

    def rasterise_polygons(polygons: Any) -> NDArray[np.int32]:
        return rasterise(_upscale_geometry(np.array(polygons, object)), rgb.shape[:2])

    labels = rasterise_polygons(detections)
    large_labels = rasterise_polygons(region.polygons["nucleus"])
    is_large = large_labels > 0
    is_ambiguous = rasterise_polygons(region.polygons["ambiguous"]) > 0
    is_vacuole = rasterise_polygons(region.polygons["vacuole"]) > 0

    # Remove the detections that lie mainly within annotations.
    is_annotated = is_large | is_vacuole
    overlap_areas = np.bincount(labels[is_annotated], minlength=labels.max() + 1)
    is_superseded = overlap_areas > 0.4 * np.bincount(labels.ravel())
    labels[is_superseded[labels]] = 0

    # Dark background may be a nucleus that the segmenter missed, so its weight is zero.
    red = cv2.GaussianBlur(rgb[..., 0], (0, 0), 2)
    background_weight = np.zeros(labels.shape)
    if labels.any():
        background_weight[red > np.percentile(red[labels > 0], 85)] = 0.7
    weight = np.where(_compute_distance(labels > 0) <= 1, 0.3, background_weight)
    labels = np.where(is_large, large_labels + labels.max(), np.where(is_vacuole, 0, labels))
    weight[is_ambiguous] = 0
    weight[(_compute_distance(is_large) <= 5) & (labels == 0) & ~is_ambiguous] = 1
    weight[is_annotated] = 1.5

    image = LabelledImage("large_nuclei", rgb, labels.astype(np.uint16), SAMPLE_MPP)
    if region.coarse_type:
        image.types = dict.fromkeys(image.bounding_boxes, COARSE_TYPES.index(region.coarse_type))
    sample = build_sample(image)
    sample.targets[..., LOSS_WEIGHT] = weight
    sample.targets[..., SIZE_WEIGHT] *= weight
    sample.is_annotated = (weight >= 1) | is_ambiguous

    density = _compute_density(rgb)
    interior = shapely.box(3, 3, REGION_SIZE_PX - 3, REGION_SIZE_PX - 3)
    sources = [
        PasteSource(density, _upscale_geometry(polygon), is_nucleus=class_name == "nucleus")
        for class_name in ("nucleus", "vacuole")
        for polygon in region.polygons[class_name]
        if region.coarse_type == "lymphoid" and interior.contains(polygon)
    ]
    return sample, sources


def paste_annotated_cells(
    image: LabelledImage, sources: list[PasteSource], count: int, rng: np.random.Generator
) -> None:
    """Paste up to `count` of `sources`, each with a rim of cytoplasm, into `image`."""
    tissue_density = np.percentile(_compute_density(image.rgb[::4, ::4]), 65, (0, 1)).clip(0.15)
    occupied = np.zeros(image.labels.shape, bool)
    size = (_PASTE_SIZE_PX, _PASTE_SIZE_PX)
    for index in rng.integers(len(sources), size=count):
        source = sources[index]
        max_scale = 62 / shapely.minimum_bounding_radius(source.polygon)  # 31 µm across.
        scale = min(np.exp(rng.uniform(-0.65, 0.4)), max_scale)
        centre = np.array(source.polygon.centroid.coords[0])
        transform = cv2.getRotationMatrix2D(centre.tolist(), rng.uniform(0, 360), scale)
        transform[:, 2] += _PASTE_SIZE_PX / 2 - centre
        density = cv2.warpAffine(
            source.density, transform, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
        )
        source_mask = rasterise([source.polygon], source.density.shape[:2]).astype(np.float32)
        mask = cv2.warpAffine(source_mask, transform, size) > 0.5
        distance = _compute_distance(mask)
        rim_px = rng.uniform(2, 9) * scale
        top, left = (rng.integers(length - _PASTE_SIZE_PX + 1) for length in occupied.shape)
        window = np.s_[top : top + _PASTE_SIZE_PX, left : left + _PASTE_SIZE_PX]
        if occupied[window][distance < rim_px].any():
            continue
        # Match the stain of `image`; otherwise colour alone would identify the pasted cell.
        gain = (tissue_density / np.median(source.density[::8, ::8], (0, 1))) ** rng.uniform(0.6, 1)
        density = density * gain * rng.uniform(0.85, 1.25)
        if source.is_nucleus and rng.random() < 0.35:  # Darker, as in other large-cell tumours.
            chromatin = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.5) * density.mean(2)
            density += chromatin[..., None] * rng.uniform(0.1, 0.7) * HED_TO_DENSITY[0]
        alpha = np.clip((rim_px - distance) / 4 + 0.5, 0, 1)[..., None]
        blended = image.rgb[window] * (1 - alpha) + alpha * (256 * np.exp(-density) - 1)
        image.rgb[window] = blended.clip(0, 255)
        occupied[window] |= distance < rim_px
        image.labels[window][distance < rim_px] = 0
        if source.is_nucleus:
            image.labels[window][mask] = image.labels.max() + 1


def paste_vesicular_nucleus(
    mosaic: LabelledImage, source: LabelledImage, rng: np.random.Generator
) -> None:
    """Paste one of the larger nuclei of `source`, enlarged to 9 to 22 µm and made vesicular."""
    areas = np.bincount(source.labels.ravel())
    candidates = [label for label in source.bounding_boxes if areas[label] > 600]
    if not candidates or mosaic.labels.all():
        return
    label = max(  # The palest of three candidates.
        rng.choice(candidates, 3),
        key=lambda candidate: source.rgb[source.bounding_boxes[candidate]][..., 0].mean(),
    )
    size = mosaic.labels.shape[::-1]
    centre = source.centres[label]
    scale = rng.uniform(36, 88) / compute_equivalent_diameter(areas[label])
    transform = cv2.getRotationMatrix2D(centre.tolist(), rng.uniform(0, 360), scale)
    transform[:, 2] += rng.uniform(40, np.array(size) - 40) - centre
    mask = cv2.warpAffine((source.labels == label).astype(np.float32), transform, size) > 0.5
    if not mask.any():
        return
    rgb = cv2.warpAffine(source.rgb, transform, size, borderMode=cv2.BORDER_REFLECT).astype(float)
    # Clear the chromatin, except for the membrane and the darkest spots, which imitate nucleoli.
    clearing = np.clip((_compute_distance(~mask) - 2) / 4, 0, 1) * rng.uniform(0, 0.65)
    clearing *= np.clip((rgb[..., 0] - np.percentile(rgb[mask, 0], 4)) / 15, 0, 1)
    rgb += clearing[..., None] * (235 - rgb)
    stroma = np.median(mosaic.rgb[mosaic.labels == 0], 0)
    rgb *= stroma / np.median(source.rgb[::4, ::4], (0, 1))
    distance = _compute_distance(mask)
    rim_px = rng.uniform(2, 12)
    cytoplasm = stroma + cv2.GaussianBlur(rng.normal(0, 30, mask.shape), (0, 0), 1.5)[..., None]
    rim_alpha = np.clip((rim_px - distance) / 3 + 0.5, 0, 1)[..., None]
    blended = mosaic.rgb + rim_alpha * (cytoplasm - mosaic.rgb)
    nucleus_alpha = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.2)[..., None]
    mosaic.rgb[:] = (blended + nucleus_alpha * (rgb - blended)).clip(0, 255)
    mosaic.labels[distance < rim_px] = 0
    mosaic.labels[mask] = mosaic.labels.max() + 1
