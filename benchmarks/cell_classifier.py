"""The cell classifier on CoNSeP, with its makers' labels played back as corrections.

    python benchmarks/cell_classifier.py NUCLEI_DIRECTORY [--split test]

Labels come from the training images. `--split validation` holds out every third of those to choose
settings on. A cell that keeps its type by shape counts as wrong.
"""

import csv
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from qulymph.cells.classifier import CellClassifier, build_classifier_inputs
from qulymph.cells.corrections import find_cell_indices
from qulymph.cells.segmenters.unet import SHIPPED_WEIGHTS, UnetSegmenter
from qulymph.cells.table import CellType
from qulymph.features.cell_models import CellModels
from qulymph.features.encoders.encoder import CELL_ENCODER, Encoder
from qulymph.pipeline.analysis import create_analysis
from qulymph.slides.slide import open_slide
from qulymph.training.active_learning import (
    REVIEW_BATCH_SIZE,
    get_lymphoid_probabilities,
    select_review_cells,
)
from qulymph.training.cell_classifier import ClassifierTrainingSet, fit_classifier_stages
from qulymph.training.segmenter.metrics import MATCH_RADIUS_PX

NAMES = "epithelial", "inflammatory", "spindle", "other"
CLASSES = [CellType(name, (0, 0, 0)) for name in NAMES]
SEEDS = range(5)


def merge_type(name):
    return 0 if "epithelial" in name else {"inflammatory": 1, "other": 3}.get(name, 2)


class Examples(NamedTuple):
    """The detected cells of some images, and their true types as indices into NAMES."""

    inputs: np.ndarray
    rule_types: np.ndarray
    lymphoid_probabilities: np.ndarray
    clicked_types: np.ndarray
    """The label that a click on each true nucleus gives; -1 for none."""
    paired_types: np.ndarray
    """The type of the true nucleus that HoVer-Net's metric pairs with each cell; -1 for none."""
    missed_types: np.ndarray
    """The types of the true nuclei that are paired with no cell."""


def read_examples(directory, rows, cell_models, convert_type=merge_type):
    parts = []
    for row in rows:
        stem = directory / row["dataset"] / row["name"]
        mpp = float(row["um_per_px"])
        with (
            open_slide(Path(f"{stem}.jpg"), mpp) as slide,
            Path(f"{stem}.types.csv").open() as file,
        ):
            cells = create_analysis(slide, cell_models).load_cells()
            types_by_id = {
                int(line["id"]): convert_type(line["type"]) for line in csv.DictReader(file)
            }
        labels = np.array(Image.open(f"{stem}.labels.png"))
        true = np.array(list(types_by_id.values()))
        positions_px = (
            np.array(ndimage.center_of_mass(labels > 0, labels, list(types_by_id))) + 0.5
        )[:, ::-1]
        clicked, paired = np.full((2, len(cells)), -1)
        nearest = find_cell_indices(cells, positions_px * mpp)
        clicked[nearest[nearest >= 0]] = true[nearest >= 0]
        distances = cdist(positions_px, cells.centres_um / mpp)
        true_indices, cell_indices = linear_sum_assignment(distances)
        close = distances[true_indices, cell_indices] <= MATCH_RADIUS_PX
        paired[cell_indices[close]] = true[true_indices[close]]
        missed = np.delete(true, true_indices[close])
        inputs = build_classifier_inputs(cells)
        lymphoid = get_lymphoid_probabilities(cells)
        if lymphoid is None:  # Equal values do not affect the review's ranking.
            lymphoid = np.ones(len(cells))
        parts.append((inputs, cells.rule_types, lymphoid, clicked, paired, missed))
    return Examples(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def read_rows(directory, dataset):
    with (directory / "index.csv").open() as index:
        return [row for row in csv.DictReader(index) if row["dataset"] == dataset]


def score_predictions(predicted, test):
    """Macro-F1, inflammatory F1 as HoVer-Net defines it, recalls and precisions.

    `predicted` has indices into NAMES, or len(NAMES) for a cell with none of those types.
    """
    true = test.paired_types
    table = np.zeros((len(NAMES), len(NAMES) + 1))
    np.add.at(table, (true[true >= 0], predicted[true >= 0]), 1)
    correct = table.diagonal()
    predicted_count = table.sum(0)[:-1]
    true_count = table.sum(1)
    unpaired = (predicted[true < 0] == 1).sum() + (test.missed_types == 1).sum()
    hovernet = 2 * correct[1] / (2 * (predicted_count[1] + true_count[1] - correct[1]) + unpaired)
    return [
        np.mean(2 * correct / (predicted_count + true_count)),
        hovernet,
        *correct / true_count,
        *correct / predicted_count.clip(1),
    ]


def score_stage(stage, test):
    classifier = CellClassifier((stage,))
    probabilities, _ = classifier.classify_inputs(test.inputs, test.rule_types)
    name_indices = np.array(
        [NAMES.index(name) if name in NAMES else len(NAMES) for name, _ in classifier.cell_types]
    )
    return score_predictions(name_indices[probabilities.argmax(1)], test)


def fit_stage(train, selected, seed, recall=()):
    examples = ClassifierTrainingSet(
        train.inputs[selected],
        train.clicked_types[selected],
        CLASSES,
        train.inputs,
        train.rule_types[selected],
        train.rule_types,
    )
    return fit_classifier_stages(examples, np.ones((1, len(selected)), bool), recall, seed)[0]


def fit_random_curve(train, sizes, seed):
    order = np.random.default_rng(seed).permutation(np.flatnonzero(train.clicked_types >= 0))
    return [fit_stage(train, order[:size], seed) for size in sizes]


def fit_review_curve(train, sizes, seed):
    """A cell that nobody outlined is skipped, here as among the random ones."""
    rng = np.random.default_rng(seed)
    reviewed = np.zeros(0, int)
    stage = None
    for size in sizes:
        while (train.clicked_types[reviewed] >= 0).sum() < size:
            remaining = np.delete(np.arange(len(train.inputs)), reviewed)
            selected = select_review_cells(
                train.inputs[remaining],
                train.rule_types[remaining],
                stage,
                REVIEW_BATCH_SIZE,
                rng,
                train.lymphoid_probabilities[remaining],
            )
            reviewed = np.r_[reviewed, remaining[selected]]
            stage = fit_stage(train, reviewed[train.clicked_types[reviewed] >= 0][:size], seed)
        yield stage


def print_scores(title, stages, test):
    scores = np.array([score_stage(stage, test) for stage in stages])
    mean = scores.mean(0)
    print(
        f"{title:36}macro-F1 {mean[0]:.3f} (sd {scores[:, 0].std():.3f}), inflammatory F1 "
        f"{mean[1]:.3f}, recall {mean[2:6].round(2)}, precision {mean[6:].round(2)}",
        flush=True,
    )


@click.command()
@click.argument("directory", type=Path)
@click.option("--split", default="validation", show_default=True)
@click.option("--weights", type=Path, default=SHIPPED_WEIGHTS)
@click.option("--resnet34", is_flag=True, help="Also score the paper's features, which is slow.")
def main(directory, split, weights, resnet34):
    rows = read_rows(directory, "consep")
    training_rows = [row for row in rows if row["split"] == "train"]
    test_rows = (
        [row for row in rows if row["split"] == "test"] if split == "test" else training_rows[1::3]
    )
    parts = [row for row in training_rows if row not in test_rows], test_rows
    cell_models = CellModels(UnetSegmenter(weights))
    train, test = (read_examples(directory, part, cell_models) for part in parts)
    for name, curve, sizes in (
        ("random", fit_random_curve, (100, 200, 300, 500, 1000, 2000)),
        ("review queue", fit_review_curve, (100, 200, 300, 500)),
    ):
        runs = [list(curve(train, sizes, seed)) for seed in SEEDS]
        for size, stages in zip(sizes, zip(*runs, strict=True), strict=True):
            print_scores(f"{size} labels, {name}", stages, test)
    all_labelled = np.flatnonzero(train.clicked_types >= 0)
    for recall in [], ["other"], ["inflammatory"]:
        title = f"all labels, {'CAMRI for ' + recall[0] if recall else 'cross-entropy'}"
        print_scores(title, [fit_stage(train, all_labelled, seed, recall) for seed in SEEDS], test)
    if not resnet34:
        return
    cell_models = replace(cell_models, encoder=Encoder.fetch(CELL_ENCODER))
    train, test = (read_examples(directory, part, cell_models) for part in parts)
    for size in 1000, len(all_labelled):
        print_scores(
            f"{size} labels, ResNet34", [fit_random_curve(train, [size], s)[0] for s in SEEDS], test
        )


if __name__ == "__main__":
    main()
