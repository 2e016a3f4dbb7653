"""Builders and readers that several test modules share."""

import gzip
import json

import cv2
import numpy as np
import shapely
from click.testing import CliRunner

from qulymph.cli.main import main
from qulymph.features.patches import group_into_patches
from qulymph.slides.slide import open_slide
from qulymph.slides.tiling import PATCH_UM
from qulymph.storage.cache import compute_slide_identity
from qulymph.storage.corrections import Correction
from qulymph.storage.settings import load_corrections

FEATURE_WIDTHS = {"types": 4, "image": 8, "traits": 4, "regions": 3}


def build_patch_row(rng, cell_counts, types=None):
    """Return a row of patches with `cell_counts` random cells each."""
    patch_indices = np.repeat(np.arange(len(cell_counts)), cell_counts)
    centres = (
        rng.random((len(patch_indices), 2)) + np.stack([patch_indices, 0 * patch_indices], 1)
    ) * PATCH_UM
    types = rng.integers(0, 4, len(patch_indices)) if types is None else types
    shapes = rng.normal(size=(len(patch_indices), 4)).astype("f2")
    return group_into_patches([(centres, types.astype(np.uint8), shapes)], 4)


def read_features(directory, pattern):
    """Return the features of the GeoJSON files in `directory` that match `pattern`."""
    features = []
    for path in sorted(directory.glob(pattern)):
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        features += json.loads(text)["features"]
    return features


def parse_geometries(features):
    """Return the Shapely geometries of GeoJSON `features`."""
    return np.array([shapely.geometry.shape(feature["geometry"]) for feature in features], object)


def compute_centroids(features):
    """Return the (N, 2) centroids of GeoJSON `features`, in pixels."""
    return shapely.get_coordinates(shapely.centroid(parse_geometries(features)))


def run_command(*arguments):
    """Run the command line in this process and return its result."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_expecting_error(*arguments, line_count=1):
    """Run a command that must exit with status 1, and return its `line_count` error lines."""
    result = run_command(*arguments)
    assert result.exit_code == 1
    errors = result.stderr[result.stderr.index("Error: ") :].splitlines()
    assert len(errors) == line_count, errors
    return "\n".join(errors)


def render_nuclei(size, positions_px, mpp=0.5, radius_um=3.5):
    """Return pink tissue of `size` (width, height) with round nuclei at `positions_px`."""
    rng = np.random.default_rng(0)
    rgb = np.full((size[1], size[0], 3), (226, 170, 205), np.uint8)
    for x, y in positions_px:
        centre = round(16 * (x - 0.5)), round(16 * (y - 0.5))
        cv2.circle(rgb, centre, round(16 * radius_um / mpp), (62, 40, 112), -1, cv2.LINE_AA, 4)
    return (rgb + rng.normal(0, 3, (*rgb.shape[:2], 1))).astype(np.uint8)


def add_corrections(results_directory, slide, positions_px, label, source="point", polygon=None):
    """Store corrections of `slide` in `results_directory`, as the map or QuPath would."""
    with open_slide(slide) as opened_slide:
        slide_reference = compute_slide_identity(opened_slide), slide.name
    corrections = [
        Correction(*slide_reference, x, y, label, source, polygon)
        for x, y in np.array(positions_px).tolist()
    ]
    load_corrections(results_directory).add(corrections)
    return corrections
