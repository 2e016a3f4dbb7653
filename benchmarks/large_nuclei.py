"""How many of the marked large nuclei have one outline that covers them, with an image.

    python benchmarks/large_nuclei.py SLIDE_DIRECTORY [--split test] [--weights FILE] [--picture P]

The marks, in large_nuclei.csv, are model-labelled. docs/nuclei.md says how the slides are made.
"""

from pathlib import Path

import click
import cv2
import numpy as np
import shapely

from qulymph.cells.segmenters.unet import SHIPPED_WEIGHTS, UnetSegmenter
from qulymph.slides.tiling import ANALYSIS_MPP
from qulymph.training.segmenter.large_nuclei import REGION_SIZE_PX, read_annotated_regions

MIN_COVERAGE, MIN_IOU = 0.7, 0.5


def is_covered(annotation, contours):
    intersection = shapely.area(shapely.intersection(contours, annotation))
    union = shapely.area(contours) + annotation.area - intersection
    return bool(
        ((intersection >= MIN_COVERAGE * annotation.area) & (intersection > MIN_IOU * union)).any()
    )


def draw_region(rgb, contours, annotations):
    image = cv2.resize(rgb[..., ::-1], None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    for polygons, colour in (contours, (0, 255, 0)), (annotations, (0, 255, 255)):
        vertices = [(shapely.get_coordinates(p) * 32 - 8).astype(np.int32) for p in polygons]
        cv2.polylines(image, vertices, True, colour, 1, cv2.LINE_AA, 4)
    return image


@click.command()
@click.argument("slide_directory", type=Path)
@click.option("--split", default="validation", show_default=True)
@click.option("--weights", type=Path, default=SHIPPED_WEIGHTS)
@click.option("--picture", "image_path", type=Path)
def main(slide_directory, split, weights, image_path):
    segmenter = UnetSegmenter(weights)
    found, vacuoles, images = [], [], []
    for region in read_annotated_regions(Path(__file__).with_suffix(".csv"), split):
        with region.open_slide(slide_directory) as slide:
            contours = region.segment_nuclei(slide, segmenter)
            rgb = slide.read_region(
                region.left, region.top, REGION_SIZE_PX, REGION_SIZE_PX, ANALYSIS_MPP
            )
        found += [is_covered(annotation, contours) for annotation in region.polygons["nucleus"]]
        centres = shapely.centroid(contours)
        vacuoles += [
            annotation.contains(centres).any() for annotation in region.polygons["vacuole"]
        ]
        images.append(draw_region(rgb, contours, region.polygons["nucleus"]))
    print(f"{split}: {sum(found)} of {len(found)} large nuclei are whole;", end=" ")
    print(f"{sum(vacuoles)} of {len(vacuoles)} vacuoles hold a detection")
    if image_path:
        images += [np.zeros_like(images[0])] * (-len(images) % 3)
        rows = [np.hstack(images[start : start + 3]) for start in range(0, len(images), 3)]
        cv2.imwrite(image_path, np.vstack(rows))


if __name__ == "__main__":
    main()
