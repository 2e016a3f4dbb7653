"""One-time costs that the backend pays while idle, so that the first request does not."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import cast

import numpy as np

from qulymph.pipeline.pipeline import Pipeline
from qulymph.reporting.html import load_template
from qulymph.slides.padded_tile import PaddedTile
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import Tile

_TILE_SIZE_PX = 48


def _segment_blank_tile() -> None:
    """Compile the default segmenter's network, and load numba and the segmenter's kernels."""
    rgb = np.full((_TILE_SIZE_PX, _TILE_SIZE_PX, 3), 255, np.uint8)
    tile = Tile(0, 0, _TILE_SIZE_PX, _TILE_SIZE_PX)
    # The default segmenter reads only `rgb`, not the slide.
    padded_tile = PaddedTile(
        cast(Slide, None), tile, rgb, np.zeros(2, np.int64), np.full(2, float(_TILE_SIZE_PX))
    )
    Pipeline.load().cell_models.segmenter.segment_tile(padded_tile)


WARM_UP_STEPS: tuple[Callable[[], object], ...] = (
    partial(import_module, "tiffslide"),
    partial(import_module, "openslide"),
    _segment_blank_tile,
    *(partial(load_template, name) for name in ("report.html", "macros.html", "head.html")),
)
"""A request that arrives waits for the running step only."""
