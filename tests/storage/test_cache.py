"""Resuming an analysis from cached tiles."""

import subprocess
import sys

import numpy as np
from factories import read_features

import qulymph
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.data.synthetic.rendering import save_slide
from qulymph.runtime.threads import WORKER_COUNT

EXIT_DURING_SEGMENTATION = """
import os, sys, qulymph
def exit_at_80_percent(stage, done, total):
    if stage == "Finding nuclei" and done == 0.8 * total:
        os._exit(9)
qulymph.annotate(sys.argv[1], out=sys.argv[2], progress=exit_at_80_percent)
"""


def test_killed_analysis_resumes_from_cached_tiles(pixels, tmp_path, monkeypatch):
    """The slide is a strip of 30 tiles."""
    slide_path = tmp_path / "strip.tif"
    save_slide(slide_path, np.tile(pixels[500:600, 28:1092], (1, 30, 1)))
    command = [sys.executable, "-c", EXIT_DURING_SEGMENTATION, slide_path, tmp_path / "resumed"]
    assert subprocess.run(command).returncode == 9
    segmented_tiles = []
    segment_tile = UnetSegmenter.segment_tile

    def record_tile(segmenter, tile):
        segmented_tiles.append(tile)
        return segment_tile(segmenter, tile)

    monkeypatch.setattr(UnetSegmenter, "segment_tile", record_tile)
    (resumed,) = qulymph.annotate(slide_path, out=tmp_path / "resumed")
    assert 6 - 2 * WORKER_COUNT <= len(segmented_tiles) <= 6
    (expected,) = qulymph.annotate(slide_path, out=tmp_path / "expected", redo=True)
    assert read_features(resumed.folder, "cells*") == read_features(expected.folder, "cells*")
