"""Labelled images from a user's slides and the GeoJSON that QuPath exported for them."""

from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.segmenters.imported import NUCLEUS_AREA_RANGE_UM2
from qulymph.data.geojson import GEOJSON_SUFFIXES, read_geojson
from qulymph.errors import QulymphError
from qulymph.slides.readers.registry import READERS
from qulymph.slides.slide import Slide, open_slide
from qulymph.training.segmenter.labelled_images import LabelledImage
from qulymph.training.segmenter.metrics import rasterise
from qulymph.training.segmenter.samples import SAMPLE_MPP

_MAX_REGION_SIZE_UM = 1000


def _read_geometries_px(geojson_file: Path) -> NDArray[np.object_]:
    """Return the geometries of the objects that are neither tiles nor locked."""
    geometries = [
        geojson_object.geometry_px
        for geojson_object in read_geojson(geojson_file)
        if geojson_object.object_type != "tile" and not geojson_object.is_locked
    ]
    return np.array(geometries, object)


def _extract_labelled_regions(slide: Slide, geojson_file: Path) -> list[LabelledImage]:
    """Return one image at SAMPLE_MPP per region: an annotation too large to be a nucleus.

    Every nucleus in a region must be annotated. Without any region, the slide is one.
    """
    geometries = shapely.transform(
        _read_geometries_px(geojson_file), lambda points: points * slide.mpp / SAMPLE_MPP
    )
    areas_um2 = shapely.area(geometries) * SAMPLE_MPP**2
    min_area_um2, max_area_um2 = NUCLEUS_AREA_RANGE_UM2
    nuclei = geometries[(areas_um2 >= min_area_um2) & (areas_um2 <= max_area_um2)]
    slide_box = shapely.box(0, 0, *slide.size_um / SAMPLE_MPP)
    regions = list(geometries[areas_um2 > max_area_um2]) or [slide_box]
    images = []
    for region in shapely.intersection(regions, slide_box):
        region_nuclei = nuclei[shapely.intersects(region, nuclei)]
        if not len(region_nuclei):
            continue
        left, top, right, bottom = np.array(region.bounds, int).tolist()
        width, height = right - left, bottom - top
        if max(width, height) * SAMPLE_MPP > _MAX_REGION_SIZE_UM:
            raise QulymphError(
                f"{geojson_file} has a field over {_MAX_REGION_SIZE_UM} µm across; draw a "
                "rectangle around each area whose nuclei are all outlined, and export only those "
                "and the nuclei."
            )
        local_region, *local_nuclei = shapely.transform(
            [region, *region_nuclei], lambda points, origin=(left, top): points - origin
        )
        rgb = slide.read_region(left, top, width, height, SAMPLE_MPP)
        labels = rasterise(local_nuclei, (height, width)).astype(np.uint16)
        image = LabelledImage("user", rgb, labels, SAMPLE_MPP)
        image.valid_mask = rasterise([local_region], (height, width)).astype(np.uint8)
        images.append(image)
    return images


def _find_geojson_file(image_path: Path, paths_by_name: dict[str, Path]) -> Path | None:
    """Return the GeoJSON file named after `image_path`. `paths_by_name` has lower-case keys."""
    for suffix in GEOJSON_SUFFIXES:
        for stem in (image_path.name, image_path.stem):
            if geojson_file := paths_by_name.get(f"{stem}{suffix}".lower()):
                return geojson_file
    return None


def read_geojson_images(directory: Path, default_mpp: float | None) -> list[LabelledImage]:
    """Read each image in `directory` that has a GeoJSON file of the same name.

    `default_mpp` is the pixel size, in microns, of the images that declare none.
    """
    images = []
    paths_by_name = {path.name.lower(): path for path in sorted(directory.glob("[!.]*"))}
    for path in paths_by_name.values():
        geojson_file = _find_geojson_file(path, paths_by_name)
        if geojson_file and path.suffix.lower() in READERS:
            with open_slide(path, default_mpp=default_mpp) as slide:
                slide.validate_scale(needs_nuclei=True)
                images += _extract_labelled_regions(slide, geojson_file)
    if not images:
        raise QulymphError(
            f"{directory} has no index.csv, and no image with outlined nuclei in a .geojson of "
            "the same name; use the directory layout in docs/nuclei.md."
        )
    return images
