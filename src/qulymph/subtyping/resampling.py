"""Resampling of a prediction from imported features' patches to the slide's patch grid."""

from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from qulymph.slides.tiling import PATCH_UM
from qulymph.subtyping.prediction import SlidePrediction

_MIN_COVERED_FRACTION = 0.5
"""A square that is covered less would show weak evidence at the edge of the scored area."""


def resample_prediction(
    prediction: SlidePrediction, boxes_um: NDArray[np.float64]
) -> SlidePrediction:
    """Return `prediction`, which has a row for each of the (P, 4) `boxes_um`, by grid square.

    A box's attention is divided by area among the squares that it overlaps, so `scores` is
    unchanged. A square is included if it is half covered, or contains the centre of a box.
    """
    from scipy.sparse import coo_array

    starts, ends = boxes_um[:, :2] / PATCH_UM, boxes_um[:, 2:] / PATCH_UM
    span = int(np.ceil((ends - starts).max())) + 1
    # (P, span², 2): every square that a box can overlap.
    squares = np.floor(starts)[:, None] + list(product(range(span), repeat=2))
    lengths = np.minimum(squares + 1, ends[:, None]) - np.maximum(squares, starts[:, None])
    areas = lengths.clip(0).prod(2)
    has_centre = (squares == np.floor((starts + ends) / 2)[:, None]).all(2)
    box_indices = np.arange(len(boxes_um)).repeat(span**2)
    # Sorting by row and then column gives the row-major order.
    keys, square_indices = np.unique(squares.reshape(-1, 2)[:, ::-1], axis=0, return_inverse=True)
    is_included = np.bincount(square_indices, areas.ravel()) >= _MIN_COVERED_FRACTION
    is_included[square_indices[has_centre.ravel()]] = True
    overlaps = coo_array((areas.ravel(), (square_indices, box_indices))).tocsr()[is_included]
    gate_weights = prediction.gate_weights
    return replace(
        prediction,
        coordinates=keys[is_included, ::-1].astype(np.int64),
        attention=overlaps @ (prediction.attention / overlaps.sum(0)[:, None]),
        gate_weights=None if gate_weights is None else overlaps @ gate_weights / overlaps.sum(1),
    )
