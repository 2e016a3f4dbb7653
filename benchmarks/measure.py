"""The time and memory of a command, over all its processes.

python benchmarks/measure.py qulymph annotate SLIDE --model M --redo
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def measure_command(command, **options):
    """Run `command`; return its wall seconds and the peak memory of its process tree in GB."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, command)), **options) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(p.memory_info().rss for p in [process, *process.children(True)])
                )
            time.sleep(0.02 if time.perf_counter() - start < 5 else 0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e9


def read_tissue_mm2(output_directory):
    """Return the tissue area of the one slide that `annotate` wrote to `output_directory`."""
    (summary_file,) = Path(output_directory).glob("*/summary.json")
    return json.loads(summary_file.read_bytes())["tissue_mm2"]


if __name__ == "__main__":
    print("{:.1f} s, {:.2f} GB".format(*measure_command(sys.argv[1:])))
