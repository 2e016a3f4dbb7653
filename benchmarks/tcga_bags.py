"""The image methods and the linear probe on real whole slides, as bags of HIPT embeddings.

    python benchmarks/tcga_bags.py DATA/tcga_bags --split published [--task lung] [--method abmil]

`--split validation` trains on each published fold's training set and scores its validation set;
settings are chosen there. `published` gives both sets to the trainer, which holds out its own
validation cases, and scores the test set. `case` is five folds by patient. The result is the mean
over folds of the macro-averaged AUC.
"""

import csv
import time
from pathlib import Path

import click
import numpy as np
from sklearn.metrics import roc_auc_score

from qulymph.data.splits import Cohort
from qulymph.evaluation.baselines import LINEAR_PROBE_BASELINE, predict_by_linear_probe
from qulymph.evaluation.folds import FOLD_COUNT
from qulymph.features.bag import IMAGE_EMBEDDING, Bag
from qulymph.features.patches import create_empty_patches
from qulymph.progress import ignore_progress
from qulymph.subtyping.inference import predict_bag
from qulymph.subtyping.model_config import ModelConfig
from qulymph.training.mixture import fit_mixtures
from qulymph.training.trainer import Trainer

TASKS = "lung", "brca", "kidney"
PUBLISHED_FOLD_COUNT = 10


def read_cohort(directory):
    """Return the cohort, and its (folds, slides) published assignment: train, val or test."""
    with (directory / "cohort.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    with np.load(directory / "bags.npz") as archive:
        matrices = [archive[row["file"]] for row in rows]
    bags = [
        Bag(
            create_empty_patches(np.zeros((len(matrix), 2), int)),
            embeddings={IMAGE_EMBEDDING: matrix},
        )
        for matrix in matrices
    ]
    classes, labels = np.unique([row["diagnosis"] for row in rows], return_inverse=True)
    _, cases = np.unique([row["case"] for row in rows], return_inverse=True)
    assignments = [[row[f"fold{index}"] for row in rows] for index in range(PUBLISHED_FOLD_COUNT)]
    cohort = Cohort(classes.tolist(), bags.__getitem__, labels, cases, np.arange(len(rows)))
    return cohort, np.array(assignments)


def create_folds(cohort, assignments, split):
    if split == "case":
        return cohort.create_folds(FOLD_COUNT, np.random.default_rng(0))
    subsets = (["train"], ["val"]) if split == "validation" else (["train", "val"], ["test"])
    return [
        [cohort.select_slides(np.flatnonzero(np.isin(assignment, names))) for names in subsets]
        for assignment in assignments
    ]


def predict_fold(methods, training, test):
    """Return the (test slides, classes) probabilities of each method and of the linear probe."""
    widths = training.load_bag(0).input_widths
    # The bags have no coordinates, and so no context embeddings.
    configs = [
        ModelConfig(method, (), paper_preset=False, use_transmil=False, input_widths=widths)
        for method in methods
    ]
    results = fit_mixtures(configs, training, Trainer("cpu", ignore_progress))
    probabilities = {
        config.method: [
            predict_bag(config, ensemble, test.classes, test.load_bag(index)).probabilities
            for index in test.slide_indices
        ]
        for config, (ensemble, _) in zip(configs, results, strict=True)
    }
    probe = predict_by_linear_probe(training, test, IMAGE_EMBEDDING, 0)
    return probabilities | {LINEAR_PROBE_BASELINE: probe}


@click.command()
@click.argument("directory", type=Path)
@click.option("--split", type=click.Choice(["validation", "published", "case"]), required=True)
@click.option("--task", "tasks", type=click.Choice(TASKS), multiple=True, default=TASKS)
@click.option("--method", "methods", multiple=True, default=["image"])
@click.option("--fold-stride", default=1, help="Run every n-th fold only.")
def main(directory, split, tasks, methods, fold_stride):
    for task in tasks:
        start = time.process_time()
        aucs = {}
        for training, test in create_folds(*read_cohort(directory / task), split)[::fold_stride]:
            one_hot_labels = np.eye(len(test.classes))[test.labels[test.slide_indices]]
            for method, probabilities in predict_fold(methods, training, test).items():
                aucs.setdefault(method, []).append(roc_auc_score(one_hot_labels, probabilities))
        for method, values in aucs.items():
            summary = f"{np.mean(values):.4f} (SD {np.std(values, ddof=1):.3f})"
            print(f"{task}, {method}: {summary}; by fold {np.round(values, 3).tolist()}")
        print(f"{task}: {time.process_time() - start:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
