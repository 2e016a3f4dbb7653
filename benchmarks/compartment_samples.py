"""Labelled regions for compartments.py, and augmented training samples from them."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import shapely
from scipy.special import softmax

from qulymph.cells.reference import LymphocyteReference
from qulymph.cells.table import CellTable
from qulymph.compartments.classes import (
    DEFAULT_CLASSES,
    GERMINAL_CENTRE,
    GERMINAL_CENTRE_INDEX,
    INTERFOLLICULAR,
    INTERFOLLICULAR_INDEX,
    MANTLE,
    NON_LYMPHOID,
    NON_LYMPHOID_INDEX,
)
from qulymph.compartments.features import blur, compute_features
from qulymph.compartments.grid import (
    EPITHELIAL_CHANNEL,
    GRID_UM,
    LYMPHOCYTE_CHANNEL,
    SQUARES_PER_PATCH,
    CellGrid,
    GridBlock,
    build_cell_grid,
    summarise_cells,
)
from qulymph.data.synthetic import layout
from qulymph.data.synthetic.rendering import render_node, save_slide
from qulymph.slides.slide import open_slide
from qulymph.slides.tiling import PATCH_UM
from qulymph.slides.tissue import TissueMask

SCORED, UNCERTAIN, DIFFUSE = "Scored", "Uncertain", "Diffuse"
SYNTHETIC_CASE = "synthetic"
CLASS_NAMES = [compartment.name for compartment in DEFAULT_CLASSES]
# Labels after the indices of CLASS_NAMES. Every germinal centre of a scored region is outlined, so
# the rest of it is known to be one of the other three classes.
NOT_GERMINAL_CENTRE, IGNORED = 4, 5
ALLOWED_CLASSES = np.r_[np.eye(4, dtype=bool), [[False, True, True, True]]]
SQUARES_PER_LABEL = 500


@dataclass
class LabelledRegion:
    name: str
    case: str
    outlines_um: dict[str, list[shapely.Polygon]]
    cells: CellTable
    reference: LymphocyteReference
    tissue: TissueMask

    def build_grid(self):
        block = summarise_cells(self.cells, self.cells.coarse_probabilities, self.reference)
        return build_cell_grid([block], self.tissue)


def analyse_region(pipeline, path, case, outlines_um, scale=1.0):
    """Segment the scored region, with a pixel size that is wrong by the factor `scale`."""
    with open_slide(path) as slide:
        mpp = float(slide.mpp[0])
    selection_px = shapely.transform(outlines_um[SCORED][0], lambda points: points / mpp)
    with open_slide(path, None if scale == 1 else mpp * scale) as slide:
        analysis = pipeline.analyse_slide(slide, selection_px)
        scaled_um = {
            name: list(shapely.transform(polygons, lambda points: points * scale))
            for name, polygons in outlines_um.items()
        }
        cells = analysis.load_cells()
        reference = analysis.lymphocyte_reference
        return LabelledRegion(path.stem, case, scaled_um, cells, reference, analysis.tissue)


def read_outlines():
    """Return the outlines of each class, by slide name and case."""
    outlines = {}
    with Path(__file__).with_name("compartments.csv").open() as file:
        for row in csv.DictReader(file):
            slide_outlines = outlines.setdefault((row["slide"], row["case"]), {})
            slide_outlines.setdefault(row["class"], []).append(shapely.from_wkt(row["outline_um"]))
    return outlines


def trace_zones(zones, *zone_labels):
    mask = np.isin(zones, zone_labels).astype(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_L1)
    return [shapely.Polygon(contour[:, 0]).buffer(0) for contour in contours if len(contour) > 8]


def generate_synthetic_regions(pipeline, directory):
    """Yield synthetic nodes, so that the demo's slides have compartments too."""
    rng = np.random.default_rng(1800)
    nodes = [
        layout.generate_follicle_layout(1000, rng, has_mantles=value) for value in (True, False)
    ]
    nodes += [layout.generate_node_layout(name, 800, rng) for name in layout.SYNTHETIC_CLASSES]
    for index, node in enumerate(nodes):
        path = directory / f"synthetic-{index}.tif"
        save_slide(path, render_node(node, rng))
        region_um = shapely.box(0, 0, *node.zones.shape)
        outlines_um = {
            SCORED: [region_um],
            NON_LYMPHOID: [region_um],
            INTERFOLLICULAR: trace_zones(node.zones, *range(layout.PARACORTEX, 7)),
            MANTLE: trace_zones(node.zones, layout.MANTLE),
            GERMINAL_CENTRE: trace_zones(
                node.zones, layout.GERMINAL_CENTRE, layout.NEOPLASTIC_FOLLICLE
            ),
        }
        yield analyse_region(pipeline, path, SYNTHETIC_CASE, outlines_um)


def build_dense_grid(sums, lymphocyte_area_um2):
    """Return a grid at the origin in which every square of `sums` is tissue."""
    origin = np.zeros(2, np.int64)
    tissue_fraction = np.ones(np.array(sums.shape[:2]) // SQUARES_PER_PATCH, np.float32)
    return CellGrid(origin, tissue_fraction, [GridBlock(origin, sums, lymphocyte_area_um2)])


def augment_region(region, rng):
    """Return the sums, labels and lymphocyte area of a randomly transformed `region`."""
    angle = rng.uniform(0, 2 * np.pi)
    scale = np.exp(rng.uniform(-0.2, 0.3))
    matrix = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners_um = shapely.get_coordinates(region.outlines_um[SCORED]) @ matrix
    offset_um = corners_um.min(0) - GRID_UM
    column_count, row_count = ((corners_um.max(0) - offset_um) // PATCH_UM + 1).astype(int)
    cells = region.cells.select(rng.random(len(region.cells)) < rng.uniform(0.8, 1.1))
    cells = replace(cells, measurements=cells.measurements.copy())
    # Fixation and staining change how much other nuclei differ from small lymphocytes.
    areas = cells.get_measurement("Area µm^2")
    areas *= scale**2 * (areas / region.reference.area_um2) ** rng.uniform(-0.15, 0.25)
    darkness = cells.get_measurement("Haematoxylin mean").clip(0.02) / region.reference.haematoxylin
    stain_factors = darkness ** rng.uniform(-0.55, 0.2)
    for name in "Haematoxylin mean", "Haematoxylin SD", "Chromatin texture":
        cells.get_measurement(name)[:] *= stain_factors
    cells = replace(cells, centres_um=cells.centres_um @ matrix - offset_um)
    reference = LymphocyteReference(
        region.reference.area_um2 * scale**2 * rng.lognormal(0, 0.14),
        region.reference.haematoxylin * rng.lognormal(0, 0.08),
    )
    # The segmenter was trained on several of these slides. On others its types are less certain.
    logits = np.log(cells.coarse_probabilities.astype(np.float32) + 1e-4) * rng.uniform(0.3, 1.1)
    coarse_probabilities = softmax(logits + rng.normal(0, 0.5, logits.shape[1]), axis=1)
    block = summarise_cells(cells, coarse_probabilities, reference)
    grid = CellGrid(np.zeros(2, np.int64), np.ones((row_count, column_count)), [block])
    labels = np.full(grid.shape, IGNORED)
    for name, polygons in region.outlines_um.items():
        if name != DIFFUSE:
            label = {SCORED: NOT_GERMINAL_CENTRE, UNCERTAIN: IGNORED}.get(name)
            for polygon in shapely.transform(polygons, lambda points: points @ matrix - offset_um):
                window, mask = grid.rasterise(polygon)
                labels[window][mask] = label or CLASS_NAMES.index(name)
    return grid.read_sums(np.s_[0 : grid.shape[0], 0 : grid.shape[1]]), labels, reference.area_um2


def find_blocks(mask):
    """Return the first row and column of each 2 x 2 block of squares in `mask`."""
    return np.argwhere(mask[:-1, :-1] & mask[1:, 1:] & mask[1:, :-1] & mask[:-1, 1:])


def sample_texture(sums, mask, shape, rng):
    """Return an array of `shape` squares that repeats 2 x 2 blocks of the squares in `mask`."""
    corners = find_blocks(mask)
    rows, columns = np.indices(shape)
    selected = corners[rng.integers(len(corners), size=shape)[rows // 2, columns // 2]]
    return sums[selected[..., 0] + rows % 2, selected[..., 1] + columns % 2]


def draw_discs(shape, max_radius, gap, rng):
    """Return a mask of random discs, in squares, that are at least `gap` apart."""
    mask = np.zeros(shape, bool)
    discs = np.zeros((0, 3))
    for radius in np.geomspace(max_radius, 2.5, 150):
        centre = rng.uniform(0, shape[0], 2)
        if (np.hypot(*(discs[:, :2] - centre).T) > radius + discs[:, 2] + gap).all():
            discs = np.r_[discs, [[*centre, radius]]]
            mask |= np.hypot(*(np.indices(shape) - centre[:, None, None])) < radius
    return mask


def build_collages(sums, labels, rng):
    """Yield the sums and labels of patterns that few or no labelled slides have, from real squares.

    They are nests of epithelium in lymphoid tissue, a diffuse sheet of germinal centre cells, and
    crowded follicles without mantles.
    """
    shape = 70, 70
    if (labels == INTERFOLLICULAR_INDEX).sum() < 100:
        return
    background = sample_texture(sums, labels == INTERFOLLICULAR_INDEX, shape, rng)
    smoothed = blur(sums, 1.5)
    is_epithelium = (labels == NON_LYMPHOID_INDEX) & (smoothed[..., 0] > 0.08)
    is_epithelium &= smoothed[..., EPITHELIAL_CHANNEL] > 0.12 * smoothed[..., 0]
    if len(find_blocks(is_epithelium)) > 40:
        is_nest = draw_discs(shape, 8, 8, rng)
        nests = sample_texture(sums, is_epithelium, shape, rng) + rng.uniform(0, 0.4) * background
        nest_labels = np.where(is_nest, NON_LYMPHOID_INDEX, IGNORED)
        yield np.where(is_nest[..., None], nests, background), nest_labels
    ids, areas = label_centres(labels)
    if areas[1:].max(initial=0) > 30:
        follicle_id = 1 + rng.choice(np.flatnonzero(areas[1:] > 30))
        follicles = sample_texture(sums, ids == follicle_id, shape, rng)
        yield follicles[:21, :21], np.full((21, 21), INTERFOLLICULAR_INDEX)
        is_follicle = draw_discs(shape, rng.uniform(8, 22), 2, rng)
        follicle_labels = np.where(is_follicle, GERMINAL_CENTRE_INDEX, INTERFOLLICULAR_INDEX)
        yield np.where(is_follicle[..., None], follicles, background), follicle_labels


def label_centres(labels):
    """Return the connected germinal centres and the area of each; 0 is the background."""
    is_centre = (labels == GERMINAL_CENTRE_INDEX).astype(np.uint8)
    _, ids, statistics, _ = cv2.connectedComponentsWithStats(is_centre)
    return ids, statistics[:, cv2.CC_STAT_AREA]


def sample_squares(sums, labels, lymphocyte_area_um2, rng):
    """Return the features and labels of a sample of the squares of each label.

    It favours small germinal centres, and other squares that resemble one in having fewer small
    lymphocytes than their surroundings.
    """
    chunks = list(compute_features(build_dense_grid(sums, lymphocyte_area_um2)))
    features = np.concatenate([chunk.features for chunk in chunks])
    ids, areas = label_centres(labels)
    labels, areas = (
        np.concatenate([image[chunk.window][chunk.is_tissue] for chunk in chunks])
        for image in (labels, areas[ids])
    )
    is_empty = (labels == NOT_GERMINAL_CENTRE) & (features[:, 1, 0] < 0.15)
    labels[is_empty] = np.where(rng.random(is_empty.sum()) < 0.1, NON_LYMPHOID_INDEX, IGNORED)
    contrast = features[:, 2, LYMPHOCYTE_CHANNEL] - features[:, 0, LYMPHOCYTE_CHANNEL]
    weights = np.where(
        labels == GERMINAL_CENTRE_INDEX, areas**-0.7, np.exp(25 * contrast.clip(0, 0.1))
    )
    selected = []
    for label in np.unique(labels[labels != IGNORED]):
        indices = np.flatnonzero(labels == label)
        probabilities = weights[indices] / weights[indices].sum()
        selected += list(rng.choice(indices, min(len(indices), SQUARES_PER_LABEL), p=probabilities))
    return features[selected], labels[selected]


def generate_samples(region, rng, augmentation_count):
    """Yield the features and labels of augmented squares, and whether they are of a collage."""
    for _ in range(augmentation_count):
        sums, labels, area_um2 = augment_region(region, rng)
        yield *sample_squares(sums, labels, area_um2, rng), False
        for collage in build_collages(sums, labels, rng):
            yield *sample_squares(*collage, area_um2, rng), True
