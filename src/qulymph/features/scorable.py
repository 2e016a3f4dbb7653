"""Selection of the patches that a subtype model may score: no artefact and little padding."""

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.slides.artefacts import BLOCK_UM
from qulymph.slides.tiling import PATCH_UM

MIN_INSIDE_FRACTION = 0.5
"""The fraction of a patch's area that must lie within the image."""

type Coordinates = NDArray[np.int64] | NDArray[np.float64]
"""In patch widths; they are fractional for the patches of imported features."""
type PatchSize = float | NDArray[np.float64]


def get_window_origins(
    coordinates: Coordinates, slide_size_um: NDArray[np.float64], patch_um: PatchSize = PATCH_UM
) -> NDArray[np.float64]:
    """Return the (P, 2) top left corners, in slide µm, of the pixels that are read for patches.

    The window of a patch that extends past the slide is shifted inside, so it has no padding.
    """
    return np.asarray(np.minimum(coordinates * patch_um, slide_size_um - patch_um).clip(0))


def find_scorable_patches(
    coordinates: Coordinates,
    slide_size_um: NDArray[np.float64],
    artefact_runs: NDArray[np.int32],
    patch_um: PatchSize = PATCH_UM,
) -> NDArray[np.bool_]:
    """Return a (P,) mask of the patches at the (P, 2) `coordinates` that can be scored.

    `artefact_runs` is the output of `qulymph.slides.artefacts.encode_artefact_runs`.
    """
    inside_fractions = (slide_size_um / patch_um - coordinates).clip(0, 1).prod(1)
    mask = np.asarray(inside_fractions >= MIN_INSIDE_FRACTION)
    tops, lefts, rights = artefact_runs[:, :3].T * BLOCK_UM
    artefacts = shapely.STRtree(shapely.box(lefts, tops, rights, tops + BLOCK_UM))
    # An artefact's mask includes a margin of clean tissue, whose outer block may overlap a window.
    origins = get_window_origins(coordinates, slide_size_um, patch_um)
    windows = shapely.box(*(origins + BLOCK_UM).T, *(origins + patch_um - BLOCK_UM).T)
    mask[artefacts.query(windows)[0]] = False
    return mask
