"""The CPU seconds of subtype training on one core, back to back with an earlier release's.

    python benchmarks/training_speed.py epoch EARLIER DIR [--bags N]
    python benchmarks/training_speed.py evaluate EARLIER DIR DATA/nia_full

EARLIER is a checkout of that release. DIR receives each release's bags, cache and reports.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click

DISTINCT_BAG_COUNT = 9
EPOCH_SCRIPT = """
import runpy, sys, time
time.perf_counter = time.process_time
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
EVALUATE_SCRIPT = """
import sys, time, qulymph
cohort, output_directory, timeout = sys.argv[1:]
def report_progress(stage, done, total):
    if stage == "Folds":
        print(f"{done} of {total} folds after {time.process_time():.0f} CPU seconds")
    is_training = stage == "Folds" or stage.startswith("Training")
    if is_training and time.process_time() > float(timeout):
        sys.exit(print(f"Stopped unfinished after\\n{time.process_time()}"))
methods = ["graph", "image", "weg-moe"]
print(qulymph.evaluate(cohort, output_directory, methods=methods, workers=1, device="cpu",
                       progress=report_progress))
print(time.process_time())
"""


def run_release(root, home, script, *arguments):
    """Run `script` on one core with the release at `root`; print and return its output."""
    environment = os.environ | {"PYTHONPATH": str(root / "src"), "QULYMPH_HOME": str(home)}
    environment |= dict.fromkeys(["QULYMPH_CORES", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    command = [sys.executable, "-c", script, *map(str, arguments)]
    output = subprocess.check_output(command, env=environment, text=True)
    print(output, end="", flush=True)
    return output


def compare_releases(earlier_root, directory, measure_seconds):
    """Print the ratio of `measure_seconds(root, home)` for the earlier release and this one."""
    current = measure_seconds(Path(__file__).absolute().parents[1], directory / "current")
    earlier = measure_seconds(earlier_root, directory / "earlier")
    print(f"{current:.1f} CPU seconds against {earlier:.1f}: {earlier / current:.1f} times faster.")


@click.group()
def main():
    pass


@main.command("epoch")
@click.argument("earlier_root", type=Path)
@click.argument("directory", type=Path)
@click.option("--bags", "bag_count", default=1233)
def compare_epochs(earlier_root, directory, bag_count):
    """Time one epoch of every stage in each release's benchmarks/large_cohort.py."""

    def measure_seconds(root, home):
        bags_directory = home / "bags"
        bags_directory.mkdir(parents=True)
        # The script writes only the files that are missing, so links save 12 MB per bag.
        for index in range(DISTINCT_BAG_COUNT, bag_count):
            (bags_directory / str(index)).symlink_to(str(index % DISTINCT_BAG_COUNT))
        script = root / "benchmarks" / "large_cohort.py"
        output = run_release(root, home, EPOCH_SCRIPT, script, bags_directory, "--bags", bag_count)
        shutil.rmtree(bags_directory)
        return sum(map(float, re.findall(r"([\d.]+) s an epoch", output)))

    compare_releases(earlier_root, directory, measure_seconds)


@main.command("evaluate")
@click.argument("earlier_root", type=Path)
@click.argument("directory", type=Path)
@click.argument("cohort", type=Path)
@click.option("--timeout", default=float("inf"), help="In CPU seconds; gives a lower bound.")
def compare_evaluations(earlier_root, directory, cohort, timeout):
    """Time `evaluate` of graph, image and weg-moe, with imports, on cached cells and embeddings."""

    def measure_seconds(root, home):
        for stale_directory in home / "report", home / "cache" / "training":
            shutil.rmtree(stale_directory, ignore_errors=True)
        # A timeout of 0 fills the cache, and stops before the first fold.
        run_release(root, home, EVALUATE_SCRIPT, cohort, home / "report", 0)
        output = run_release(root, home, EVALUATE_SCRIPT, cohort, home / "report", timeout)
        return float(output.splitlines()[-1])

    compare_releases(earlier_root, directory, measure_seconds)


if __name__ == "__main__":
    main()
