"""Whether the built-in encoder's features, imported in TRIDENT's layout, give the same result.

    python benchmarks/imported_features.py COHORT DIR

Every third case of each class is held out. One model is trained with the built-in encoder, and
another, with the same seed, on that encoder's features as .h5 files.
"""

import csv
from pathlib import Path

import click
import h5py
import numpy as np

import qulymph
from qulymph.features.bag import IMAGE_EMBEDDING
from qulymph.slides.tiling import ANALYSIS_MPP, PATCH_PX, PATCH_UM


def write_trident_file(path, bag, slide):
    """Write the embeddings of `bag` with TRIDENT's datasets and attributes, by column."""
    order = np.lexsort(bag.patches.coordinates.T[::-1])
    step_px = PATCH_UM / slide.mpp
    width, height = slide.reader.level_sizes[0]
    with h5py.File(path, "w") as file:
        file["features"] = bag.embeddings[IMAGE_EMBEDDING][order].astype(np.float32)
        file["features"].attrs.update(name=path.stem, encoder="qulymph")
        file["coords"] = (bag.patches.coordinates[order] * step_px).round().astype(np.int64)
        file["coords"].attrs.update(
            patch_size=PATCH_PX,
            patch_size_level0=round(step_px[0]),
            target_magnification=round(10 / ANALYSIS_MPP),
            level0_width=width,
            level0_height=height,
        )


def write_training_table(path, samples):
    """Write a cohort table of `samples` without the held-out cases, and return those samples."""
    held_out_cases = set()
    for diagnosis in {sample.diagnosis for sample in samples}:
        cases = sorted({sample.case for sample in samples if sample.diagnosis == diagnosis})
        held_out_cases.update(cases[2::3])
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "diagnosis", "case", "mpp"])
        for sample in samples:
            if sample.case not in held_out_cases:
                with sample.open_slide() as slide:
                    writer.writerow([slide.path, sample.diagnosis, sample.case, slide.mpp.max()])
    return [sample for sample in samples if sample.case in held_out_cases]


def predict_samples(pipeline, samples):
    """Return the (N, C) probabilities of `samples`."""
    rows = []
    for sample in samples:
        with sample.open_slide() as slide:
            bag = pipeline.analyse_slide(slide).extract_bag()
        rows.append(pipeline.predict_subtype(bag).probabilities)
    return np.array(rows)


@click.command()
@click.argument("cohort", type=Path)
@click.argument("directory", type=Path)
@click.option("--method", default="weg-moe")
def main(cohort, directory, method):
    feature_directory = directory / "features"
    feature_directory.mkdir(parents=True)
    samples = qulymph.read_samples(cohort)
    table = directory / "training.csv"
    test_samples = write_training_table(table, samples)

    model = qulymph.train(table, directory / "built-in", method=method, workers=1)
    pipeline = qulymph.Pipeline.load(model.folder)
    expected = predict_samples(pipeline, test_samples)
    for sample in samples:
        with sample.open_slide() as slide:
            bag = pipeline.analyse_slide(slide).extract_bag()
            write_trident_file(feature_directory / f"{slide.path.stem}.h5", bag, slide)

    options = {"method": method, "features": feature_directory, "workers": 1}
    model = qulymph.train(table, directory / "imported", **options)
    pipeline = qulymph.Pipeline.load(model.folder, features=feature_directory)
    actual = predict_samples(pipeline, test_samples)
    click.echo(f"{len(samples) - len(test_samples)} training, {len(test_samples)} held-out slides")
    click.echo(f"Probabilities from {expected.min():.3f} to {expected.max():.3f}")
    click.echo(f"Largest difference: {np.abs(actual - expected).max():.2g}")


if __name__ == "__main__":
    main()
