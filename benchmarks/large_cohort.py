"""An epoch of each stage of WEG-MoE on a cohort of the paper's size, from stored bags.

    python benchmarks/measure.py python benchmarks/large_cohort.py DIR [--device cuda]

The bags are synthetic: 2,000 patches of 300 random cells. Each is a file of 12 MB in DIR.
"""

import time
from pathlib import Path

import click
import numpy as np

from qulymph.data.splits import Cohort
from qulymph.features.bag import IMAGE_EMBEDDING, Bag, add_context_embeddings
from qulymph.features.patches import SHAPE_FEATURE_COUNT, Patches
from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.progress import Stage
from qulymph.slides.tiling import PATCH_UM
from qulymph.subtyping.inference import predict_bag
from qulymph.subtyping.model_config import ModelConfig
from qulymph.training import trainer
from qulymph.training.dataset import BagStore
from qulymph.training.mixture import MEMBER_COUNT, create_member_folds, fit_members

PATCH_COUNT = 2000
CELLS_PER_PATCH = 300
EMBEDDING_WIDTH = 512
FOLD_COUNT = 5


def generate_bag(rng):
    types = rng.integers(0, 4, (PATCH_COUNT, CELLS_PER_PATCH), np.uint8)
    patches = Patches(
        np.argwhere(np.ones((40, PATCH_COUNT // 40))),
        np.stack([(types == cell_type).sum(1) for cell_type in range(4)], 1),
        rng.random((types.size, 2), np.float32) * np.float32(PATCH_UM),
        types.ravel(),
        rng.standard_normal((types.size, SHAPE_FEATURE_COUNT), np.float32).astype(np.float16),
    )
    return add_context_embeddings(
        Bag(
            patches,
            embeddings={IMAGE_EMBEDDING: rng.random((PATCH_COUNT, EMBEDDING_WIDTH)).astype("f2")},
        )
    )


@click.command()
@click.argument("directory", type=Path)
@click.option("--bags", default=1233)
@click.option("--device", default="cpu")
def main(directory, bags, device):
    rng = np.random.default_rng(0)
    slides = np.arange(bags)
    start_times = {}
    directory.mkdir(exist_ok=True)
    distinct_bags = [generate_bag(rng) for _ in range(9)]
    for slide in slides:
        if not (directory / str(slide)).exists():
            distinct_bags[slide % len(distinct_bags)].save(directory / str(slide))
    config = ModelConfig("weg-moe", (), input_widths=distinct_bags[0].input_widths).apply_preset(
        None
    )
    cohort = Cohort(
        list("abc"), BagStore([config], directory, {}).load_bag, slides % 3, slides, slides
    )
    training = cohort.create_folds(FOLD_COUNT, rng)[0][0]
    epochs = trainer._EPOCHS
    trainer._EPOCHS = 1
    trainer._MIN_STEPS = trainer._MIN_STEPS_PER_ROUND

    def record_stage(stage, done, total):
        if stage == Stage.MEMBERS:
            return
        start_times.setdefault(stage, time.perf_counter())
        if done == total:
            seconds[stage] = time.perf_counter() - start_times[stage]

    seconds = {}
    start = time.perf_counter()
    folds = create_member_folds(training, False, 0)[:1]
    (((member, _),),) = fit_members(
        [config], training, folds, trainer.Trainer(device, record_stage)
    )
    validation_seconds = time.perf_counter() - start - sum(seconds.values())
    start = time.perf_counter()
    predict_bag(
        config,
        SubtypeEnsemble([member] * MEMBER_COUNT).to(device),
        cohort.classes,
        cohort.load_bag(0),
    )
    prediction_seconds = time.perf_counter() - start
    for stage, stage_seconds in seconds.items():
        print(f"{stage}: {stage_seconds:.1f} s an epoch")
    print(f"Outside the epochs: {validation_seconds:.1f} s per member")
    print(f"Prediction: {prediction_seconds:.1f} s per bag")
    total = (
        FOLD_COUNT * MEMBER_COUNT * (epochs * sum(seconds.values()) + validation_seconds)
        + bags * prediction_seconds
    )
    print(f"Five folds, if nothing stops early: {total / 3600:.1f} h (synthetic)")


if __name__ == "__main__":
    main()
