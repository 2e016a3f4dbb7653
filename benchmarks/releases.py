"""The time and memory of an uncached `annotate --model`, beside an earlier release's.

    python benchmarks/releases.py SLIDE MODEL EARLIER_SOURCE EARLIER_MODEL [--parts SMALL LARGE]

EARLIER_SOURCE is the `src` directory of that release, and EARLIER_MODEL a model that it trained.
With --parts, it runs only on two smaller mosaics of the same tissue, and its time for SLIDE is
extrapolated linearly.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click
from measure import measure_command, read_tissue_mm2


def time_annotation(title, slide, model, environment):
    """Print the time and peak memory of one run, and return its mm² of tissue and seconds."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "qulymph", "annotate", slide, "--model", model]
        command += ["--out", output_directory, "--redo", "--device", "cpu"]
        seconds, peak_gb = measure_command(command, env=environment, stdout=subprocess.DEVNULL)
        area_mm2 = read_tissue_mm2(output_directory)
    print(f"{title}: {area_mm2:.1f} mm² in {seconds:.0f} s and {peak_gb:.2f} GB", flush=True)
    return area_mm2, seconds


@click.command()
@click.argument("slide", type=Path)
@click.argument("model", type=Path)
@click.argument("earlier_source", type=Path)
@click.argument("earlier_model", type=Path)
@click.option("--parts", type=Path, nargs=2, help="Two smaller slides for the earlier release.")
def main(slide, model, earlier_source, earlier_model, parts):
    area_mm2, seconds = time_annotation("This release", slide, model, os.environ)
    environment = os.environ | {"PYTHONPATH": str(earlier_source)}
    earlier_runs = [
        time_annotation("The earlier one", part, earlier_model, environment)
        for part in parts or [slide]
    ]
    earlier_seconds = earlier_runs[0][1]
    if parts:
        slope, intercept = statistics.linear_regression(*zip(*earlier_runs, strict=True))
        earlier_seconds = intercept + slope * area_mm2
        print(f"The earlier one, extrapolated: {area_mm2:.1f} mm² in {earlier_seconds:.0f} s")
    print(f"This release takes {seconds / earlier_seconds:.0%} of the earlier one's time.")


if __name__ == "__main__":
    main()
