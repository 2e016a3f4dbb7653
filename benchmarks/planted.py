"""Whether attention finds a region of real follicular lymphoma, planted among reactive patches.

    python benchmarks/planted.py DATA/fl_reactive DIR

Source patches are stain-normalised, and split in halves for training and test mosaics. They
have no case ids, so a patient may be in both: this tests the explanation, not the diagnosis.
"""

from pathlib import Path

import click
import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import qulymph
from qulymph.data.synthetic.rendering import save_slide
from qulymph.features.bag import add_context_embeddings
from qulymph.features.extractors import normalise_colours
from qulymph.slides.slide import open_slide
from qulymph.slides.tiling import PATCH_UM

MPP = 0.46
SOURCE_PX = 224
GRID_SIZE = 8
LESION_SIZE = 4
TRAINING_COUNT = 20
TEST_COUNT = 8


def write_mosaic(path, sources, planted, rng):
    """Write a mosaic of `sources` to `path`, and return the pixel mask of its FL region."""
    lesion = np.zeros((GRID_SIZE, GRID_SIZE), bool)
    row, column = rng.integers(GRID_SIZE - LESION_SIZE + 1, size=2)
    lesion[row : row + LESION_SIZE, column : column + LESION_SIZE] = planted
    patches = np.empty((GRID_SIZE, GRID_SIZE, SOURCE_PX, SOURCE_PX, 3), np.uint8)
    for mask, pool in zip((lesion, ~lesion), sources, strict=True):
        patches[mask] = np.rot90(rng.choice(pool, mask.sum(), False), rng.integers(4), (1, 2))
    save_slide(path, patches.swapaxes(1, 2).reshape(GRID_SIZE * SOURCE_PX, -1, 3), MPP)
    return lesion.repeat(SOURCE_PX, 0).repeat(SOURCE_PX, 1)


@click.command()
@click.argument("data", type=Path)
@click.argument("directory", type=Path)
@click.option("--seed", default=0)
@click.option("--in-order", is_flag=True, help="Halves by number, which share fewer patients.")
def main(data, directory, seed, in_order):
    rng = np.random.default_rng(seed)
    rows = ["file,diagnosis,case"]
    files = [
        sorted(subdirectory.glob("*.jpg"))
        for subdirectory in sorted(data.glob("*/"), key=lambda p: p.name != "FL")
    ]
    pools = [
        np.array([normalise_colours(np.asarray(Image.open(f))) for f in paths]) for paths in files
    ]
    pools = pools if in_order else [rng.permutation(pool) for pool in pools]
    training, test = zip(*(np.array_split(pool, 2) for pool in pools), strict=True)
    directory.mkdir(parents=True)
    for index in range(TRAINING_COUNT):
        write_mosaic(directory / f"{index}.tif", training, index % 2, rng)
        rows.append(f"{index}.tif,{'FL' if index % 2 else 'Reactive'},{index}")
    (directory / "cohort.csv").write_text("\n".join(rows))
    model = qulymph.train(directory / "cohort.csv", directory / "model", seed=seed)
    pipeline = qulymph.Pipeline.load(model.folder, device="cpu")
    classifier = model.load_subtype_classifier("cpu")
    aucs, top_drops, random_drops = [], [], []
    size_px = PATCH_UM / MPP
    for index in range(TEST_COUNT):
        lesion = write_mosaic(path := directory / f"test-{index}.tif", test, True, rng)
        with open_slide(path) as slide:
            bag = pipeline.analyse_slide(slide).extract_bag()
        attention = classifier.predict(bag).attention[:, 0]
        origins = (bag.patches.coordinates * size_px).astype(int)
        inside = [
            lesion[y : y + int(size_px), x : x + int(size_px)].mean() > 0.5 for x, y in origins
        ]
        aucs.append(roc_auc_score(inside, attention))
        orders = [np.argsort(-attention), *(rng.permutation(len(bag)) for _ in range(20))]
        subsets = (
            add_context_embeddings(bag.take(np.sort(order[len(bag) // 4 :]))) for order in orders
        )
        top, *others = (
            attention.sum() - classifier.predict(subset).scores[0] for subset in subsets
        )
        top_drops.append(top)
        random_drops += others
    print(f"AUC of attention: mean {np.mean(aucs):.3f}, minimum {min(aucs):.3f}")
    print(f"Fall of the score without the top quarter: {np.mean(top_drops):.3f}")
    print(f"A random one: {np.mean(random_drops):.3f}; unsigned {np.abs(random_drops).mean():.3f}")


if __name__ == "__main__":
    main()
