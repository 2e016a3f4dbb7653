"""How far cell counts move with the magnification, the stain and the tile grid.

python benchmarks/stability.py DATA [--weights FILE]
"""

import csv
import tempfile
from itertools import pairwise, product
from pathlib import Path

import click
import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from qulymph.cells.segmenters.unet import SHIPPED_WEIGHTS, UnetSegmenter
from qulymph.features.cell_models import CellModels
from qulymph.pipeline.analysis import create_analysis
from qulymph.slides.padded_tile import read_padded_tile
from qulymph.slides.slide import open_slide
from qulymph.slides.stains import HED_TO_DENSITY
from qulymph.slides.tiling import Tile

NODE = "slides/node_with_follicles_20x.tif"
SIZE_PX = 448


def count_cells(segmenter, rgb, mpp):
    """Return the cell count of `rgb` through a file and the full analysis, exclusions included."""
    with tempfile.TemporaryDirectory() as directory:
        Image.fromarray(rgb).save(Path(directory, "field.bmp"))
        with open_slide(Path(directory, "field.bmp"), mpp) as slide:
            return int(create_analysis(slide, CellModels(segmenter)).patches.type_counts.sum())


def read_rows(table):
    with table.open() as file:
        return list(csv.DictReader(file))


def measure_magnification_changes(segmenter, data):
    """A 20x scan is imitated by halving a 40x field, with its own blur and JPEG compression."""
    fields = [r for r in read_rows(data / "nuclei/index.csv") if r["split"] == "validation"]
    for row in fields:
        if (mpp := float(row["um_per_px"])) < 0.3:
            image = Image.open(data / "nuclei" / row["dataset"] / f"{row['name']}.jpg")
            with tempfile.TemporaryFile() as file:
                image.resize((500, 500), Image.BICUBIC).save(file, "JPEG", quality=85)
                coarse = count_cells(segmenter, np.array(Image.open(file)), 2 * mpp)
            yield coarse / count_cells(segmenter, np.array(image), mpp) - 1


def read_cohort_fields(data):
    """Three lymphoid fields at 0.5 µm/px from each cohort."""
    with open_slide(data / NODE) as node:
        origins = (4100, 1000), (3400, 2350), (1800, 3200)
        yield "node", [node.read_region(x, y, SIZE_PX, SIZE_PX, 0.5) for x, y in origins]
    nia = [data / "nia_full" / row["file"] for row in read_rows(data / "nia_full/cohort.csv")]
    yield "nia_full", [np.array(Image.open(file))[:SIZE_PX, :SIZE_PX] for file in nia[4::10]]
    patches = [
        data / "fl_reactive" / row["file"] for row in read_rows(data / "fl_reactive/cohort.csv")
    ]
    for name, paths in ("fl", patches[:300]), ("reactive", patches[300:]):
        read = [
            np.array(Image.open(file).resize((206, 206), Image.LANCZOS)) for file in paths[::25]
        ]
        yield name, [np.hstack(read[start::3]) for start in range(3)]


def measure_stain_changes(segmenter, data):
    """Each field gets the mean and SD of each other cohort's optical densities."""
    fields = dict(read_cohort_fields(data))
    densities = {
        name: [-np.log((f + 1.0) / 256) for f in images] for name, images in fields.items()
    }
    statistics = {
        name: [np.mean([measure(d, (0, 1)) for d in images], 0) for measure in (np.mean, np.std)]
        for name, images in densities.items()
    }
    before = {
        name: [count_cells(segmenter, f, 0.5) for f in images] for name, images in fields.items()
    }
    for source, target in product(fields, repeat=2):
        if source != target:
            (mean, std), (new_mean, new_std) = statistics[source], statistics[target]
            shifted = [(d - mean) / std * new_std + new_mean for d in densities[source]]
            pixels = [(256 * np.exp(-d) - 1).clip(0, 255).astype(np.uint8) for d in shifted]
            after = [count_cells(segmenter, rgb, 0.5) for rgb in pixels]
            yield f"{source} as {target}", np.divide(after, before[source]) - 1


def measure_haematoxylin_changes(segmenter, data):
    """A field of the node is deconvolved, and recombined with another haematoxylin vector."""
    with open_slide(data / NODE) as node:
        rgb = node.read_region(3950, 1000, 600, 600, 0.5)
    concentrations = -np.log((rgb + 1.0) / 256) @ np.linalg.inv(HED_TO_DENSITY)
    count = count_cells(segmenter, rgb, 0.5)
    for name, vector in ("faded", HED_TO_DENSITY[0] / 4), ("reddish", [0.440, 0.783, 0.440]):
        density = concentrations @ np.array([vector, *HED_TO_DENSITY[1:]])
        pixels = (256 * np.exp(-density) - 1).clip(0, 255).astype(np.uint8)
        yield name, count_cells(segmenter, pixels, 0.5) / count - 1


def measure_grid_changes(segmenter, data):
    """Return the fraction of cells that move by over 1 µm with the tile grid, and the total."""
    with open_slide(data / NODE) as node:

        def detect_centres(edges):
            intervals = list(pairwise(edges))
            tiles = [
                Tile(x, y, right, bottom)
                for (x, right), (y, bottom) in product(intervals, intervals)
            ]
            return np.vstack(
                [segmenter.segment_tile(read_padded_tile(node, t)).centres_um for t in tiles]
            )

        baseline = detect_centres([2128, 3192, 4256])
        moved = detect_centres([2128, 2567, 3631, 4256])
    unmatched = [
        (KDTree(a).query(b)[0] > 1).sum() for a, b in ((baseline, moved), (moved, baseline))
    ]
    return sum(unmatched) / len(baseline), len(baseline)


def format_changes(changes):
    return f"mean {np.mean(changes):+.1%}, from {min(changes):+.1%} to {max(changes):+.1%}"


@click.command()
@click.argument("data", type=Path)
@click.option("--weights", type=Path, default=SHIPPED_WEIGHTS)
def main(data, weights):
    segmenter = UnetSegmenter(weights)
    changes = list(measure_magnification_changes(segmenter, data))
    within = sum(abs(change) <= 0.03 for change in changes)
    print(f"20x against 40x: {format_changes(changes)}")
    print(f"{within} of {len(changes)} fields within 3%")
    for name, change in measure_haematoxylin_changes(segmenter, data):
        print(f"{name} haematoxylin: {change:+.1%}")
    for name, changes in measure_stain_changes(segmenter, data):
        print(f"{name:24}{format_changes(changes)}")
    print(
        "Moving the tile grid changes {:.3%} of {:,} cells".format(
            *measure_grid_changes(segmenter, data)
        )
    )


if __name__ == "__main__":
    main()
