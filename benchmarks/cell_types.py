"""The default cell types, on real slides and against human labels. See docs/cell-types.md.

python benchmarks/cell_types.py shares SLIDE...
python benchmarks/cell_types.py follicles NODE_SLIDE
python benchmarks/cell_types.py sheet SLIDE...
python benchmarks/cell_types.py scale SLIDE...
python benchmarks/cell_types.py consep NUCLEI_DIRECTORY [--split test]
python benchmarks/cell_types.py monusac HELD_OUT_DIRECTORY
"""

from collections import Counter
from pathlib import Path

import click
import numpy as np
import shapely
from cell_classifier import NAMES, read_examples, read_rows, score_predictions

from qulymph.cells.reference import estimate_reference
from qulymph.cells.rule_based import (
    EPITHELIAL,
    LARGE,
    LYMPHOID_TYPES,
    RULE_BASED_TYPES,
    SMALL_ROUND,
    STROMAL,
)
from qulymph.features.cell_models import CellModels
from qulymph.pipeline.analysis import create_analysis
from qulymph.slides.slide import open_slide
from qulymph.training.labelled_cells import sample_cells

GERMINAL_CENTRES_PX = (
    (4290, 1295, 195),
    (5730, 3380, 135),
    (1760, 880, 100),
    (4956, 1950, 90),
    (3545, 2495, 60),
    (4050, 3065, 50),
)
"""The x, y and radius of each germinal centre of the node (model-labelled)."""
MANTLE_RANGE_PX = 20, 80
"""A mantle is the annulus at these distances from the edge of a germinal centre."""
SCALE_FACTORS = 0.75, 1.25
SHEET_CELL_COUNT = 600
"""About as many large cells as fit in the fields of the reference."""
TYPE_NAMES = [name.removesuffix(" (by shape)") for name, _ in RULE_BASED_TYPES]


def compute_shares(analysis):
    counts = analysis.patches.type_counts.sum(0)
    return counts / counts.sum()


def format_shares(shares):
    return ", ".join(f"{name} {share:.1%}" for name, share in zip(TYPE_NAMES, shares, strict=True))


def convert_rule_types(rule_types):
    """Return indices into NAMES. Every lymphoid type is inflammatory."""
    names = dict.fromkeys(LYMPHOID_TYPES, "inflammatory")
    names |= {EPITHELIAL: "epithelial", STROMAL: "spindle"}
    indices = [NAMES.index(names.get(index, "other")) for index in range(len(RULE_BASED_TYPES))]
    return np.array(indices)[rule_types]


@click.group()
def main():
    pass


@main.command("shares")
@click.argument("paths", type=Path, nargs=-1)
def print_shares(paths):
    """The share of each type, and the reference, of whole slides."""
    for path in paths:
        with open_slide(path) as slide:
            analysis = create_analysis(slide, CellModels())
            print(f"{path.name}: {format_shares(compute_shares(analysis))}")
            print(f"  {analysis.lymphocyte_reference}", flush=True)


@main.command("follicles")
@click.argument("path", type=Path)
def compare_follicle_zones(path):
    """The share of large cells in the node's germinal centres and in their mantles."""
    with open_slide(path) as slide:
        cells = create_analysis(slide, CellModels()).load_cells()
        positions_px = cells.centres_um / slide.mpp
    edge_distances_px = np.min(
        [np.hypot(*(positions_px - (x, y)).T) - radius for x, y, radius in GERMINAL_CENTRES_PX], 0
    )
    is_large = cells.rule_types == LARGE
    in_centres = is_large[edge_distances_px < 0]
    in_mantles = is_large[np.digitize(edge_distances_px, MANTLE_RANGE_PX) == 1]
    print(
        f"Large: {in_centres.mean():.1%} of {len(in_centres):,} cells in germinal centres, "
        f"{in_mantles.mean():.1%} of {len(in_mantles):,} in mantles; "
        f"ratio {in_centres.mean() / in_mantles.mean():.1f}"
    )


@main.command("sheet")
@click.argument("paths", type=Path, nargs=-1)
def simulate_sheets(paths):
    """How often the reference is within 25% of the slide's in a simulated sheet of large cells.

    Each sheet mixes the slide's own Large and Small round cells.
    """
    rng = np.random.default_rng(0)
    for path in paths:
        with open_slide(path) as slide:
            analysis = create_analysis(slide, CellModels())
            (cells,) = sample_cells(analysis, 100_000, 20)
            expected_um2 = analysis.lymphocyte_reference.area_um2
        for fraction in 0, 0.03, 0.05, 0.1, 0.2:
            outcomes = Counter()
            for _ in range(20):
                mask = np.zeros(len(cells), bool)
                for rule_type, share in (LARGE, 1 - fraction), (SMALL_ROUND, fraction):
                    indices = rng.permutation(np.flatnonzero(cells.rule_types == rule_type))
                    mask[indices[: round(SHEET_CELL_COUNT * share)]] = True
                reference = estimate_reference(cells.select(mask))
                outcome = "found" if abs(reference.area_um2 / expected_um2 - 1) < 0.25 else "wrong"
                outcomes[outcome if reference.is_measured else "absolute"] += 1
            print(f"{path.name}, {fraction:.0%} small cells: {dict(outcomes)}", flush=True)


@main.command("scale")
@click.argument("paths", type=Path, nargs=-1)
@click.option("--size-px", default=3000, help="The width of the central square that is counted.")
def compare_pixel_sizes(paths, size_px):
    """The change in each type's share, in points, when the stated pixel size is 25% off."""
    for path in paths:
        with open_slide(path) as slide:
            mpp = float(slide.mpp[0])
            centre_px = slide.size_um / slide.mpp / 2
        square_px = shapely.box(*(centre_px - size_px / 2), *(centre_px + size_px / 2))
        shares = {}
        for factor in 1, *SCALE_FACTORS:
            with open_slide(path, factor * mpp) as slide:
                selection_um = slide.to_microns(square_px)
                analysis = create_analysis(slide, CellModels(), selection_um=selection_um)
                shares[factor] = compute_shares(analysis)
        print(f"{path.name}: {format_shares(shares[1])}")
        for factor in SCALE_FACTORS:
            print(f"  x{factor}: {(100 * (shares[factor] - shares[1])).round(1)}", flush=True)


@main.command("consep")
@click.argument("directory", type=Path)
@click.option("--split", default="train", show_default=True)
def score_consep(directory, split):
    """The default types against CoNSeP's four merged types."""
    rows = [row for row in read_rows(directory, "consep") if row["split"] == split]
    examples = read_examples(directory, rows, CellModels())
    macro_f1, inflammatory_f1, *rates = score_predictions(
        convert_rule_types(examples.rule_types), examples
    )
    print(f"macro-F1 {macro_f1:.3f}, inflammatory F1 by HoVer-Net's metric {inflammatory_f1:.3f}")
    print(f"{NAMES}: recall {np.round(rates[:4], 2)}, precision {np.round(rates[4:], 2)}")
    true = examples.paired_types
    ideal = np.where(true >= 0, true, convert_rule_types(examples.rule_types))
    print(
        f"With the true type of every paired nucleus: {score_predictions(ideal, examples)[1]:.3f}"
    )


@main.command("monusac")
@click.argument("directory", type=Path)
def score_monusac(directory):
    """Lymphocytes against epithelial cells, among detected nuclei that have one of those labels.

    A cell that is typed as stromal or other counts against the recall of its label.
    """
    name_by_label = {"lymphocyte": "inflammatory", "epithelial": "epithelial"}
    examples = read_examples(
        directory,
        read_rows(directory, "monusac"),
        CellModels(),
        lambda label: NAMES.index(name_by_label.get(label, "other")),
    )
    indices = [NAMES.index(name) for name in name_by_label.values()]
    is_scored = np.isin(examples.paired_types, indices)
    true = examples.paired_types[is_scored]
    predicted = convert_rule_types(examples.rule_types[is_scored])
    for label, index in zip(name_by_label, indices, strict=True):
        counts = np.bincount(predicted[true == index], minlength=len(NAMES))
        f1 = 2 * counts[index] / (counts.sum() + (predicted == index).sum())
        missed_count = (examples.missed_types == index).sum()
        print(f"{label}: F1 {f1:.3f}; typed as {NAMES}: {counts}; {missed_count} undetected")


if __name__ == "__main__":
    main()
