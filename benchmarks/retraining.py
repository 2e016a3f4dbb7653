"""Time to learn from 2,000 labels and retype a slide's stored cells, as a whole process.

    python benchmarks/retraining.py SLIDE

The labels are the types by shape under other names: only the time means anything.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from qulymph.cells.rule_based import classify_by_shape
from qulymph.pipeline.pipeline import Pipeline
from qulymph.slides.slide import open_slide
from qulymph.storage.corrections import DEFAULT_CLASSES, Correction
from qulymph.storage.settings import load_corrections
from qulymph.training.labelled_cells import sample_cells


@click.command()
@click.argument("path", type=Path)
def main(path):
    with open_slide(path) as slide, tempfile.TemporaryDirectory() as out:
        analysis = Pipeline().analyse_slide(slide)
        (cells,) = sample_cells(analysis, 2000, len(analysis.tiles))
        labels = zip((cells.centres_um / slide.mpp).tolist(), classify_by_shape(cells), strict=True)
        slide_reference = analysis.slide_identity, path.name
        corrections = [
            Correction(*slide_reference, x, y, DEFAULT_CLASSES[cell_type].name, "point")
            for (x, y), cell_type in labels
        ]
        load_corrections(Path(out)).add(corrections)
        start = time.perf_counter()
        command = [sys.executable, "-m", "qulymph", "retrain", path, "--results", out]
        subprocess.run(command, check=True)
        print(f"{time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
