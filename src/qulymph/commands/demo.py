"""The `demo` command: training and annotation on synthetic slides."""

import shutil
from pathlib import Path
from typing import NamedTuple

import geojson
import numpy as np
import shapely

from qulymph.commands.annotate import annotate
from qulymph.commands.train import train
from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES, generate_node_layout
from qulymph.data.synthetic.rendering import SYNTHETIC_MPP, render_node, save_slide
from qulymph.errors import QulymphError
from qulymph.filesystem import create_temporary_directory, write_atomically
from qulymph.pipeline.result import Result
from qulymph.progress import Progress, ignore_progress
from qulymph.runtime.threads import map_in_threads

_CASES_PER_CLASS = 6
_TRAINING_SLIDE_SIZE_UM = 798
_HELD_OUT_SLIDE_SIZE_UM = 1197
_MARKER_FILE = ".qulymph-demo"
"""Marks a directory in which the demo may overwrite its outputs."""
_OUTPUT_NAMES = ("cohort.csv", "model", "slides", "held-out.tif", "results")


class _SlideSpec(NamedTuple):
    """A square synthetic slide to generate."""

    path: Path
    diagnosis: str
    size_um: int


def _generate_slide(spec: _SlideSpec, rng: np.random.Generator) -> None:
    """Write the slide and, if it has a lesion, the lesion's polygon as GeoJSON."""
    layout = generate_node_layout(spec.diagnosis, spec.size_um, rng)
    with create_temporary_directory(spec.path) as temporary_directory:
        temporary_path = temporary_directory / spec.path.name
        save_slide(temporary_path, render_node(layout, rng))
        temporary_path.replace(spec.path)
    if layout.lesion_um:
        x, y, radius = np.array(layout.lesion_um) / SYNTHETIC_MPP
        properties = {"objectType": "annotation", "name": "Planted lesion"}
        lesion = geojson.Feature(None, shapely.Point(x, y).buffer(radius), properties)
        write_atomically(spec.path.with_suffix(".lesion.geojson"), geojson.dumps(lesion).encode())


def _prepare_directory(directory: Path) -> None:
    """Mark `directory` as the demo's, unless the demo would overwrite a user's files in it."""
    if not (directory / _MARKER_FILE).exists():
        for name in _OUTPUT_NAMES:
            if (directory / name).exists():
                raise QulymphError(
                    f"{directory / name} already exists; give the demo a new directory."
                )
    write_atomically(directory / _MARKER_FILE, b"")
    shutil.rmtree(directory / "model", ignore_errors=True)


def demo(
    folder: str | Path, *, seed: int = 0, device: str = "auto", progress: Progress = ignore_progress
) -> Result:
    """Generate a synthetic cohort, train `folder`/model on it, and annotate a held-out slide."""
    directory = Path(folder)
    _prepare_directory(directory)
    specs = []
    table = "file,diagnosis,case\n"
    for ordinal, diagnosis in enumerate(SYNTHETIC_CLASSES * _CASES_PER_CLASS, 1):
        case = f"case-{ordinal:02}"
        relative_path = f"slides/{case}.tif"
        specs.append(_SlideSpec(directory / relative_path, diagnosis, _TRAINING_SLIDE_SIZE_UM))
        table += f"{relative_path},{diagnosis},{case}\n"
    held_out_path = directory / "held-out.tif"
    specs.append(_SlideSpec(held_out_path, SYNTHETIC_CLASSES[1], _HELD_OUT_SLIDE_SIZE_UM))

    def generate_slide(index: int) -> None:
        _generate_slide(specs[index], np.random.default_rng((seed, index)))

    for done_count, _ in enumerate(map_in_threads(generate_slide, range(len(specs))), 1):
        progress("Drawing synthetic slides", done_count, len(specs))
    write_atomically(directory / "cohort.csv", table.encode())
    model = train(directory / "cohort.csv", directory / "model", device=device, progress=progress)
    (result,) = annotate(
        held_out_path,
        model=model.folder,
        out=directory / "results",
        device=device,
        progress=progress,
    )
    return result
