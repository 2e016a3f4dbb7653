"""Score the default compartments leaving one case out at a time, or train the shipped weights.

    python benchmarks/compartments.py SLIDE_DIRECTORY [--train] [--scale F]

The outlines, in compartments.csv, are model-labelled on slides of the Pathology Atlas (Serdar Balci
and colleagues, Zenodo 6382734, MIT licence). docs/compartments.md says how the slides are made.
"""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import shapely
from compartment_samples import (
    ALLOWED_CLASSES,
    DIFFUSE,
    IGNORED,
    SCORED,
    SYNTHETIC_CASE,
    UNCERTAIN,
    analyse_region,
    augment_region,
    build_dense_grid,
    generate_samples,
    generate_synthetic_regions,
    label_centres,
    read_outlines,
)
from sklearn.linear_model import LogisticRegression

from qulymph.compartments.areas import find_compartments
from qulymph.compartments.candidates import find_candidates
from qulymph.compartments.classes import DEFAULT_CLASSES, GERMINAL_CENTRE, GERMINAL_CENTRE_INDEX
from qulymph.compartments.grid import MEASUREMENT_CHANNEL_COUNT
from qulymph.compartments.heads import DefaultHead, build_context_inputs
from qulymph.compartments.model import SHIPPED_WEIGHTS, CompartmentModel, Stage, serialise_stages
from qulymph.compartments.network import average_networks, fit_network
from qulymph.compartments.regions import predict_scores
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.pipeline.pipeline import Pipeline

MIN_WIDTH_UM = 80
MIN_MATCH_DICE = 0.5
MAX_FALSE_DICE = 0.1
AUGMENTATION_COUNT = 5
VERIFIER_AUGMENTATION_COUNT = 8
LABEL_WEIGHTS = np.array([0.8, 1.0, 1.5, 1.0, 1.5])
"""Of germinal centre, mantle, interfollicular, non-lymphoid and "not a germinal centre"."""
COLLAGE_WEIGHT = 0.2
SLIDE_OFFSET_STD = 0.3
STAIN_CHANNELS = slice(10, MEASUREMENT_CHANNEL_COUNT)
STAIN_OFFSET_STD = 1.5
IGNORED_CHANNELS = [
    MEASUREMENT_CHANNEL_COUNT + COARSE_TYPES.index(name) for name in ("lymphoid", "spindle")
]
"""On pale slides that it has not seen, the segmenter types many centrocytes as spindle cells."""
INPUT_NOISE_STD = 0.15
MEMBER_COUNT = 3
STEP_COUNT = 500


def collect_samples(regions):
    """Return the features, labels, weights and cases of augmented squares of all `regions`."""
    rng = np.random.default_rng(0)
    parts = []
    for region in regions:
        for features, labels, is_collage in generate_samples(region, rng, AUGMENTATION_COUNT):
            # The square root is a compromise between equal weights for squares and for slides.
            weights = np.bincount(labels)[labels] ** -0.5 * (COLLAGE_WEIGHT if is_collage else 1)
            if region.case == SYNTHETIC_CASE:
                weights *= 0.25
            parts.append((features, labels, weights, np.full(len(labels), region.case)))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def fit_head(features, labels, weights, channel_count):
    rng = np.random.default_rng(0)
    features = features[..., :channel_count]
    mean = features[:, 1].mean(0)
    std = features[:, 1].std(0) + 1e-3
    std[[channel for channel in IGNORED_CHANNELS if channel < channel_count]] = np.inf
    inputs = build_context_inputs((features - mean) / std)
    weights = weights * (LABEL_WEIGHTS / np.bincount(labels, weights))[labels]
    noise = rng.standard_normal((4096, inputs.shape[1]), np.float32) * np.float32(INPUT_NOISE_STD)
    # A stain or a scanner shifts a statistic at all scales alike, so only the local means move.
    offset_stds = np.full(channel_count, SLIDE_OFFSET_STD, np.float32)
    offset_stds[STAIN_CHANNELS] = STAIN_OFFSET_STD
    noise[:, :channel_count] *= offset_stds / INPUT_NOISE_STD

    def get_inputs(indices):
        return inputs[indices] + noise[rng.integers(len(noise), size=len(indices))]

    options = {"hidden_size": 32, "step_count": STEP_COUNT, "weight_decay": 1e-3}
    members = [
        fit_network(get_inputs, ALLOWED_CLASSES[labels], weights, rng, **options)
        for _ in range(MEMBER_COUNT)
    ]
    return DefaultHead(mean, std, average_networks(members), verifier=None)


def build_model(head):
    return CompartmentModel(default_override=Stage(DEFAULT_CLASSES, (head,)))


def label_candidates(region, head):
    """Yield the description of each candidate in augmented copies of `region`, and whether it is a
    marked germinal centre. Candidates that overlap one in part are omitted."""
    rng = np.random.default_rng(1)
    for _ in range(VERIFIER_AUGMENTATION_COUNT):
        sums, labels, lymphocyte_area_um2 = augment_region(region, rng)
        grid = build_dense_grid(sums, lymphocyte_area_um2)
        scores = predict_scores(grid, build_model(head), len(DEFAULT_CLASSES))
        ids, areas = label_centres(labels)
        probability = scores[..., GERMINAL_CENTRE_INDEX] / np.float32(255)
        for window, mask, description in find_candidates(grid, probability):
            overlaps = np.bincount(ids[window][mask], minlength=len(areas))
            dice = (2 * overlaps / (areas + mask.sum()))[1:].max(initial=0)
            is_scored = (labels[window][mask] == IGNORED).mean() < 0.5
            if is_scored and not MAX_FALSE_DICE < dice <= MIN_MATCH_DICE:
                yield description, dice > MIN_MATCH_DICE


def fit_verifier(candidates, channel_count):
    descriptions, is_marked = map(np.array, zip(*candidates, strict=True))
    if channel_count == MEASUREMENT_CHANNEL_COUNT:
        descriptions[:, -1] = 0
    mean = descriptions.mean(0)
    std = descriptions.std(0) + 1e-6
    regression = LogisticRegression().fit((descriptions - mean) / std, is_marked)
    weights = regression.coef_[0] / std
    return np.r_[weights, regression.intercept_ - mean @ weights].astype(np.float32)


def fit_folds(samples, regions, channel_count):
    """Return for each case a head without it, and that head's candidates in the case."""
    *columns, cases = samples
    heads, candidates = {}, {}
    for region in regions:
        if region.case not in heads:
            is_training = cases != region.case
            heads[region.case] = fit_head(
                *(column[is_training] for column in columns), channel_count
            )
        candidates.setdefault(region.case, []).extend(label_candidates(region, heads[region.case]))
    return heads, candidates


def compute_dice(first, second):
    return 2 * first.intersection(second).area / (first.area + second.area)


def score_region(region, model, scale):
    """Return counts and areas of the marked and the predicted germinal centres."""
    outlines = region.outlines_um
    compartments = find_compartments(region.build_grid(), model, outlines[SCORED][0])
    uncertain = shapely.union_all(outlines.get(UNCERTAIN, []))
    predicted = [
        area.polygon_um
        for area in compartments.areas
        if area.class_name == GERMINAL_CENTRE and not uncertain.contains(area.polygon_um.centroid)
    ]
    marked = [outlines[SCORED][0] & polygon for polygon in outlines.get(GERMINAL_CENTRE, [])]
    dice = np.array([[compute_dice(first, second) for second in predicted] for first in marked])
    is_match = dice.reshape(len(marked), len(predicted)) > MIN_MATCH_DICE
    diffuse = shapely.union_all(outlines.get(DIFFUSE, []))
    is_wide = shapely.area(marked) > np.pi * (scale * MIN_WIDTH_UM / 2) ** 2
    return Counter(
        wide=int(is_wide.sum()),
        found=int(is_match[is_wide].any(1).sum()),
        predicted=len(predicted),
        correct=int(is_match.any(0).sum()),
        overlap=(shapely.union_all(marked) & shapely.union_all(predicted)).area,
        area=shapely.area(marked + predicted).sum(),
        diffuse=sum(diffuse.contains(polygon.centroid) for polygon in predicted),
    )


def format_score(name, score):
    dice = 2 * score["overlap"] / score["area"] if score["area"] else float("nan")
    return (
        f"{name:34} found {score['found']:2} of {score['wide']:2}; "
        f"correct {score['correct']:2} of {score['predicted']:2}; Dice {dice:.2f}; "
        f"in the diffuse area {score['diffuse']}"
    )


def build_fold_models(heads, candidates):
    """Complete each case's head with a verifier that is fitted on the other cases' candidates."""
    models = {}
    for case, head in heads.items():
        others = [item for name, items in candidates.items() if name != case for item in items]
        models[case] = build_model(replace(head, verifier=fit_verifier(others, len(head.mean))))
    return models


def print_scores(regions, models, scale=1.0):
    scores = {case: Counter() for case in [*models, "all"]}
    for region in regions:
        score = score_region(region, models[region.case], scale)
        scores[region.case].update(score)
        scores["all"].update(score)
    for case, score in scores.items():
        print(format_score(case, score))


@click.command()
@click.argument("slide_directory", type=Path)
@click.option("--train", is_flag=True, help="Also write the shipped weights, from all cases.")
@click.option(
    "--scale",
    "scales",
    type=float,
    multiple=True,
    help="Also score with the pixel size multiplied by this.",
)
def main(slide_directory, train, scales):
    pipeline = Pipeline.load()

    def analyse_regions(scale):
        return [
            analyse_region(pipeline, slide_directory / f"{name}.tif", case, outlines_um, scale)
            for (name, case), outlines_um in read_outlines().items()
        ]

    regions = analyse_regions(1)
    with tempfile.TemporaryDirectory() as directory:
        synthetic_regions = list(generate_synthetic_regions(pipeline, Path(directory)))
    samples = collect_samples(regions + synthetic_regions)
    shipped_heads = []
    for channel_count in samples[0].shape[2], MEASUREMENT_CHANNEL_COUNT:
        print("Without" if shipped_heads else "With", "coarse types")
        heads, candidates = fit_folds(samples, regions, channel_count)
        models = build_fold_models(heads, candidates)
        print_scores(regions, models)
        for scale in () if shipped_heads else scales:
            print(f"With the pixel size multiplied by {scale}")
            print_scores(analyse_regions(scale), models, scale)
        verifier = fit_verifier(
            [item for items in candidates.values() for item in items], channel_count
        )
        shipped_heads.append(replace(fit_head(*samples[:3], channel_count), verifier=verifier))
    if train:
        SHIPPED_WEIGHTS.write_bytes(
            serialise_stages([Stage(DEFAULT_CLASSES, tuple(shipped_heads))])
        )


if __name__ == "__main__":
    main()
