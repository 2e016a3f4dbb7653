"""How well a click outlines the nuclei that the segmenter misses.

    python benchmarks/added_nuclei.py NUCLEI_DIRECTORY [--split test]

A nucleus of CoNSeP is missed if no detection overlaps it with an IoU above 0.5. The click is at its
centroid, displaced by a random error with an SD of 0.5 µm on each axis.
"""

from contextlib import suppress
from pathlib import Path

import click
import cv2
import numpy as np
import shapely
from cell_classifier import read_rows
from PIL import Image
from scipy import ndimage

from qulymph.cells.point_prompt import outline_nucleus
from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.slides.slide import open_slide

CLICK_ERROR_UM = 0.5
MIN_AREA_UM2 = 8
CLICKS_PER_IMAGE = 20


def compute_iou(polygon, others):
    intersections = shapely.area(shapely.intersection(polygon, others))
    return np.max(intersections / (polygon.area + shapely.area(others) - intersections), initial=0)


def read_polygons(path):
    labels = np.array(Image.open(path))
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box:
            mask = np.uint8(labels[box] == label)
            contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            vertices = max(contours, key=len)[:, 0] + (box[1].start + 0.5, box[0].start + 0.5)
            if len(vertices) > 3:
                yield shapely.Polygon(vertices).buffer(0.5)


def sample_missed_nuclei(directory, rows, pipeline):
    """Yield the open slide, the polygon and the click of missed nuclei, in pixels."""
    rng = np.random.default_rng(0)
    for row in rows:
        stem = directory / row["dataset"] / row["name"]
        mpp = float(row["um_per_px"])
        with open_slide(Path(f"{stem}.jpg"), mpp) as slide:
            detections = pipeline.analyse_slide(slide).load_cells().to_polygons_um()
            tree = shapely.STRtree(shapely.transform(detections, lambda xy, mpp=mpp: xy / mpp))
            missed = [
                polygon
                for polygon in read_polygons(f"{stem}.labels.png")
                if polygon.area * mpp**2 >= MIN_AREA_UM2
                and compute_iou(polygon, tree.geometries[tree.query(polygon)]) <= 0.5
            ]
            for index in rng.permutation(len(missed))[:CLICKS_PER_IMAGE]:
                error_px = rng.normal(0, CLICK_ERROR_UM / mpp, 2)
                yield slide, missed[index], missed[index].centroid.coords[0] + error_px


@click.command()
@click.argument("directory", type=Path)
@click.option("--split", default="train", show_default=True)
def main(directory, split):
    pipeline = Pipeline()
    rows = [row for row in read_rows(directory, "consep") if row["split"] == split]
    ious = []
    for slide, polygon, click_px in sample_missed_nuclei(directory, rows, pipeline):
        ious.append(np.nan)
        with suppress(QulymphError):
            vertices = outline_nucleus(slide, click_px, pipeline.cell_models.segmenter)
            ious[-1] = compute_iou(polygon, [shapely.Polygon(vertices)])
    print(
        f"{len(ious)} missed nuclei: {np.mean(np.array(ious) > 0.5):.0%} outlined with IoU > 0.5, "
        f"{np.isnan(ious).mean():.0%} refused"
    )


if __name__ == "__main__":
    main()
