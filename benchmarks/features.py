"""The main features through the command line, Python and QuPath, on one slide and one cohort.

    python benchmarks/features.py SLIDE COHORT MODEL [--skip FEATURE]

Run it on a small and on a large input. The command line's times include start-up; Python and
QuPath's backend have started already. QuPath's column needs PAQUO_QUPATH_DIR
and `qulymph install`.
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import click
import numpy as np
from measure import measure_command

import qulymph

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from factories import add_corrections, compute_centroids, read_features
from qupath_helpers import create_project, run_script, write_script

QUPATH_SCRIPT = """
def time = { name, work -> long start = System.nanoTime(); work(); println "TIME $name: ${(System.nanoTime() - start) / 1e9}" }
qulymph.core.Backend.connect()
time('annotate') { Qulymph.analyse(redo: true) }
time('annotate, cached') { Qulymph.analyse() }
time('subtype') { Qulymph.analyse(model: args[0], redo: true) }
time('subtype, cached') { Qulymph.analyse(model: args[0]) }
def cells = getDetectionObjects().findAll { !it.tile }.sort { it.ROI.area }
cells.take(20).each { it.classification = 'RM' }
cells.takeRight(20).each { it.classification = 'LBC' }
time('retrain') { Qulymph.retrain() }
time('map') { new qulymph.core.ProjectSession(project: getProject()).openCellMap() }
"""  # noqa: E501


def build_jobs(slide, cohort, model, directory):
    """Return, by feature: the command, its first argument and a factory of its options."""
    counter = count()

    def create_path():
        return directory / str(next(counter))

    def prepare_corrections():
        (result,) = qulymph.annotate(slide, out=(results := create_path()))
        positions_px = np.random.default_rng(0).permutation(
            compute_centroids(read_features(result.folder, "cells-001*"))
        )
        for label, labelled_px in ("RM", positions_px[:20]), ("LBC", positions_px[20:40]):
            add_corrections(results, slide, labelled_px, label)
        return {"results": results}

    def create_training_options():
        return {
            "out": create_path(),
            "seed": int.from_bytes(os.urandom(3)),
        }  # So that nothing is resumed.

    return {
        "annotate": ("annotate", slide, lambda: {"out": directory / "kept", "redo": True}),
        "annotate, cached": ("annotate", slide, lambda: {"out": create_path()}),
        "annotate, current": ("annotate", slide, lambda: {"out": directory / "kept"}),
        "subtype": (
            "annotate",
            slide,
            lambda: {"out": create_path(), "model": model, "redo": True},
        ),
        "subtype, cached": ("annotate", slide, lambda: {"out": create_path(), "model": model}),
        "retrain": ("retrain", slide, prepare_corrections),
        "export": ("export", slide, lambda: {"out": create_path(), "model": model}),
        "train": ("train", cohort, create_training_options),
        "evaluate": ("evaluate", cohort, create_training_options),
    }


@click.command()
@click.argument("slide", type=Path)
@click.argument("cohort", type=Path)
@click.argument("model", type=Path)
@click.option("--skip", multiple=True, help="A feature to leave out.")
def main(slide, cohort, model, skip):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    qupath_seconds = {}
    program = [sys.executable, "-m", "qulymph"]
    print(f"--help: {measure_command([*program, '--help'], **quiet)[0]:.2f} s")
    with tempfile.TemporaryDirectory() as name:
        if os.environ.get("PAQUO_QUPATH_DIR"):
            project = create_project(Path(name, "project"), [slide.absolute()])
            output = run_script(project, write_script(Path(name), QUPATH_SCRIPT), model.absolute())
            lines = (line.partition("TIME ")[2] for line in output.splitlines() if "TIME " in line)
            qupath_seconds = {
                key: f"{float(s):.1f}" for key, s in (line.split(": ") for line in lines)
            }
        print("Seconds: feature | command line | Python | QuPath")
        for feature, (command, target, create_options) in build_jobs(
            slide, cohort, model, Path(name)
        ).items():
            if feature not in skip:
                flags = [
                    f"--{k}" if v is True else f"--{k}={v}" for k, v in create_options().items()
                ]
                cli_seconds = measure_command([*program, command, target, *flags], **quiet)[0]
                keywords = create_options()
                function = getattr(qulymph, command)
                start = time.perf_counter()
                function(target, **keywords)
                python_seconds = time.perf_counter() - start
                print(f"{feature} | {cli_seconds:.1f} | {python_seconds:.1f}", end=" | ")
                print(qupath_seconds.get(feature, ""))
        print(f"map | | | {qupath_seconds.get('map', '')}")


if __name__ == "__main__":
    main()
