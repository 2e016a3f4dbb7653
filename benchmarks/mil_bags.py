"""Our MIL head on the classic bags, in ten folds.

    python benchmarks/mil_bags.py DATA/mil_bags [--seed N]

It is the image expert, trained as in `qulymph train`, with instances in place of patches.
"""

from pathlib import Path

import click
import numpy as np

from qulymph.data.splits import Cohort
from qulymph.features.bag import IMAGE_EMBEDDING, Bag
from qulymph.features.patches import create_empty_patches
from qulymph.progress import ignore_progress
from qulymph.subtyping.inference import predict_bag
from qulymph.subtyping.model_config import ModelConfig
from qulymph.training.mixture import fit_mixtures
from qulymph.training.trainer import Trainer

# The columns of the bag, the label and the features.
LAYOUTS = {"musk1.data": (0, -1, slice(2, -1)), "elephant.csv": (1, 0, slice(2, None))}


def read_bags(file):
    rows = np.loadtxt(file, str, delimiter=",")
    name, label, features = LAYOUTS[file.name]
    parts = [rows[rows[:, name] == bag_id] for bag_id in np.unique(rows[:, name])]
    bags = [
        Bag(
            create_empty_patches(np.zeros((len(instances), 2), int)),
            embeddings={IMAGE_EMBEDDING: instances[:, features].astype("f4")},
        )
        for instances in parts
    ]
    return bags, np.array([instances[:, label].astype(float).max() > 0 for instances in parts], int)


@click.command()
@click.argument("directory", type=Path)
@click.option("--only", type=click.Choice(list(LAYOUTS)))
@click.option("--seed", default=0)
def main(directory, only, seed):
    for name in [only] if only else LAYOUTS:
        bags, labels = read_bags(directory / name)
        slides = np.arange(len(bags))
        correct_count = 0
        cohort = Cohort(["no", "yes"], bags.__getitem__, labels, slides, slides)
        config = ModelConfig(
            "image", (), False, use_transmil=False, input_widths=bags[0].input_widths
        )
        for training, test in cohort.create_folds(10, np.random.default_rng(seed)):
            ((model, _),) = fit_mixtures([config], training, Trainer("cpu", ignore_progress, seed))
            for slide in test.slide_indices:
                prediction = predict_bag(config, model, cohort.classes, bags[slide])
                correct_count += prediction.scores.argmax() == labels[slide]
        print(f"{name}: {correct_count / len(bags):.3f} of {len(bags)} bags")


if __name__ == "__main__":
    main()
