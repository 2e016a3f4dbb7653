"""Run the GPU tests, then time a slide from its file to written cells, in total and by stage.

python benchmarks/gpu.py SLIDE [--skip-tests] [--threads N]...
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import stages
import torch

import qulymph
from qulymph.runtime import threads
from qulymph.runtime.devices import choose_device


def time_annotation(title, slide, device):
    with tempfile.TemporaryDirectory() as output_directory:
        start, cpu_start = time.perf_counter(), time.process_time()
        (result,) = qulymph.annotate(slide, out=output_directory, redo=True, device=device)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    area_mm2 = result.summary["tissue_mm2"]
    print(
        f"{title}: {seconds / area_mm2:.3f} s per mm² ({cpu_seconds / area_mm2:.2f} CPU s), "
        f"{result.summary['cells']:,} cells in {area_mm2:.1f} mm²"
    )


@click.command()
@click.argument("slide", type=Path)
@click.option("--skip-tests", is_flag=True)
@click.option("--threads", "thread_counts", type=int, multiple=True, help="Also time this count.")
def main(slide, skip_tests, thread_counts):
    device = choose_device()
    if device == "cpu":
        sys.exit("This machine has no GPU that torch can use.")
    device_name = torch.cuda.get_device_name() if device == "cuda" else "Apple GPU"
    print(f"{device_name} with {threads.CORE_COUNT} CPU cores")
    exit_code = 0
    if not skip_tests:
        command = [sys.executable, "-m", "pytest", "-n0", "-m", "gpu"]
        exit_code = subprocess.call(command, cwd=Path(__file__).parents[1])
    time_annotation("First run, which loads the network", slide, device)
    time_annotation("Second run", slide, device)
    default_thread_count = threads.CUDA_WORKER_COUNT
    for thread_count in thread_counts:
        threads.CUDA_WORKER_COUNT = thread_count
        time_annotation(f"With {thread_count} threads", slide, device)
    threads.CUDA_WORKER_COUNT = default_thread_count
    with tempfile.TemporaryDirectory() as directory:
        area_mm2 = stages.time_stages(slide, None, None, Path(directory, "results"), device)
    print(f"{'Seconds per mm², one tile at a time':40}{'wall':>8}{'CPU':>8}")
    for stage, seconds in stages.wall_seconds.items():
        print(f"{stage:40}{seconds / area_mm2:8.3f}{stages.seconds[stage] / area_mm2:8.3f}")
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
