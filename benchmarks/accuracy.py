"""PQ, AJI, detection F1 and recall by type of the outlines that `annotate` writes.

python benchmarks/accuracy.py NUCLEI_DIRECTORY [--split test] [--weights FILE]
"""

import csv
import gzip
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
import shapely
from PIL import Image
from skimage.metrics import contingency_table

import qulymph
from qulymph.training.segmenter.metrics import rasterise, score_images


def iterate_label_maps(directory, rows, out, weights):
    """Yield the expected and the predicted label map of each row of index.csv."""
    for row in rows:
        stem = directory / row["dataset"] / row["name"]
        (result,) = qulymph.annotate(
            f"{stem}.jpg", mpp=float(row["um_per_px"]), out=out, weights=weights
        )
        polygons = [
            shapely.geometry.shape(feature["geometry"])
            for file in sorted(result.folder.glob("cells*.geojson.gz"))
            for feature in json.loads(gzip.decompress(file.read_bytes()))["features"]
        ]
        expected = np.array(Image.open(f"{stem}.labels.png"))
        yield expected, rasterise(polygons, expected.shape)


def compute_type_recalls(directory, rows, label_maps):
    """Return, by cell type, the fraction of nuclei that a prediction matches with IoU > 0.5."""
    matches = defaultdict(list)
    for row, (expected, predicted) in zip(rows, label_maps, strict=True):
        types_file = directory / row["dataset"] / f"{row['name']}.types.csv"
        if not types_file.exists():
            continue
        table = contingency_table(expected, predicted, sparse_type="array").toarray()
        unions = table.sum(1, keepdims=True) + table.sum(0) - table
        is_matched = (table > 0.5 * unions)[:, 1:].any(1)
        with types_file.open() as file:
            for nucleus in csv.DictReader(file):
                matches[f"{nucleus['type']} recall"].append(is_matched[int(nucleus["id"])])
    return {name: np.mean(values) for name, values in matches.items()}


@click.command()
@click.argument("directory", type=Path)
@click.option("--split", default="validation", show_default=True)
@click.option("--weights", type=Path)
def main(directory, split, weights):
    with (directory / "index.csv").open() as index:
        rows = [row for row in csv.DictReader(index) if row["split"] == split]
    for dataset in sorted({row["dataset"] for row in rows}):
        dataset_rows = [row for row in rows if row["dataset"] == dataset]
        with tempfile.TemporaryDirectory() as out:
            label_maps = list(iterate_label_maps(directory, dataset_rows, out, weights))
        scores = score_images(label_maps)
        scores |= compute_type_recalls(directory, dataset_rows, label_maps)
        print(
            dataset,
            split,
            f"{len(dataset_rows)} images:",
            *(f"{k} {v:.4f}" for k, v in scores.items()),
        )


if __name__ == "__main__":
    main()
