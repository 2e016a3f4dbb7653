"""Time that a batch takes to import results into a temporary project of one slide.

python benchmarks/batch.py PROJECT
"""

import sys
import time

import qulymph

start_times = {}


def record_stage(stage, done, total):
    start_times.setdefault(stage, time.perf_counter())


for run, redo in (("first run", True), ("rerun", True), ("current", False)):
    start_times.clear()
    start = time.perf_counter()
    (result,) = qulymph.annotate(sys.argv[1], redo=redo, progress=record_stage)
    end = time.perf_counter()
    cell_count = result.summary["cells"]
    line = f"{run}: {cell_count:,} cells in {end - start:.1f} s"
    if not result.skipped:
        import_seconds = end - start_times["Writing cells"]
        line += f"; {import_seconds * 1e5 / cell_count:.1f} s per 100,000 to import them"
    print(line)
