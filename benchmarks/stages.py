"""Each stage's CPU seconds per mm² of tissue, beside InstanSeg's network, in one run.

    python benchmarks/stages.py SLIDE [--model M] [--mpp X] [--hovernet CHECKPOINT] [--avx2]
    python benchmarks/stages.py SLIDE --totals-only [--model M]

The peers have random weights, which take as long as trained ones. They are timed only on the
tissue's own pixels at 0.5 µm/px, while our stages also process glass and overlap in their tiles.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np
from measure import read_tissue_mm2

PEER_PX = 512
PEER_TILES = 16
seconds = Counter()
wall_seconds = Counter()


@contextmanager
def time_stage(stage):
    start, wall_start = time.process_time(), time.perf_counter()
    yield
    seconds[stage] += time.process_time() - start
    wall_seconds[stage] += time.perf_counter() - wall_start


def time_process(slide, options, out):
    """Wall seconds, CPU seconds and peak GB of an uncached `qulymph annotate`."""
    command = [sys.executable, "-m", "qulymph", "annotate", slide, "--out", out, "--redo"]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--device", "cpu", *options], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("annotate failed")
    peak_gb = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_gb


def time_stages(path, model, mpp, out, device="cpu"):
    """Add each stage's time to `seconds` and `wall_seconds`; return the tissue area in mm²."""
    from qulymph.cells.measurements import measure_cells
    from qulymph.pipeline.pipeline import Pipeline
    from qulymph.reporting.writer import write_results
    from qulymph.slides.artefacts import find_artefacts
    from qulymph.slides.padded_tile import read_padded_tile
    from qulymph.slides.slide import open_slide
    from qulymph.slides.tissue import find_tissue

    pipeline = Pipeline.load(model, device=device)
    segmenter = pipeline.cell_models.segmenter
    with open_slide(path, mpp) as slide:
        analysis = pipeline.analyse_slide(slide)
        write_results(pipeline, analysis, path.name, out)  # Loads and imports all.
        segmenter.segment_tile(read_padded_tile(slide, analysis.tiles[0]))
        with time_stage("tissue"):
            find_tissue(slide, analysis.region_um)
        for tile in analysis.tiles:
            with time_stage("reading"):
                padded_tile = read_padded_tile(slide, tile)
            with time_stage("ink, folds and blur"):
                find_artefacts(padded_tile)
            with time_stage("nucleus network"):
                maps, features = segmenter.predict_maps(padded_tile)
            with time_stage("instances and contours"):
                instances = segmenter.extract_instances(padded_tile, maps)
            with time_stage("measurements and features"):
                measure_cells(padded_tile, instances, features)
        if model:
            from qulymph.features.extractors import read_patches
            from qulymph.subtyping.model_config import plan_extraction

            config = pipeline.model_config
            classifier = pipeline.model.load_subtype_classifier(device)
            extractors = plan_extraction([config]).extractors
            bag = analysis.extract_bag()

            def encode(coordinates):
                patches = read_patches(slide, coordinates, config.detail_mpp)
                return [extractor.extract(patches, device) for extractor in extractors]

            encode(bag.patches.coordinates[:1])
            with time_stage("image encoder"):
                for start in range(0, len(bag), 8):
                    encode(bag.patches.coordinates[start : start + 8])
            with time_stage("graphs and WEG-MoE"):
                classifier.predict(bag)
        with time_stage("cell classification, files and report"):
            write_results(pipeline, pipeline.analyse_slide(slide), path.name, out)
        return analysis.tissue.area_mm2


def time_peers(hovernet, openvino_only):
    """Wall and CPU seconds per mm² of each network alone, on all cores."""
    import torch
    from instanseg.utils.models.InstanSeg_UNet import InstanSeg_UNet

    from qulymph.cells.segmenters.hovernet import INPUT_PX, OUTPUT_PX
    from qulymph.models.hovernet import HoverNetwork, read_checkpoint
    from qulymph.runtime.inference import compile_openvino_network, wrap_torch_network
    from qulymph.runtime.threads import map_in_threads

    class Peer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = InstanSeg_UNet(3, [[2, 2, 1]], [256, 128, 64, 32])

        def forward(self, rgb):
            return (self.network(rgb.permute(0, 3, 1, 2).float().contiguous() / 255),)

    instanseg = PEER_PX, PEER_PX * 0.5e-3, PEER_TILES
    peers = {
        "InstanSeg on OpenVINO": (compile_openvino_network(Peer, "instanseg", PEER_PX), *instanseg),
    }
    if not openvino_only:
        peers["InstanSeg on torch"] = wrap_torch_network(Peer(), "cpu"), *instanseg
    if hovernet:
        network = wrap_torch_network(HoverNetwork(read_checkpoint(hovernet)), "cpu")
        peers["HoVer-Net on torch"] = network, INPUT_PX, OUTPUT_PX * 0.25e-3, 4
    for name, (network, size_px, size_mm, count) in peers.items():
        tiles = np.random.default_rng(0).integers(0, 255, (count, 1, size_px, size_px, 3), "u1")
        list(map_in_threads(network, tiles[: count // 4]))
        area = count * size_mm**2
        wall, cpu = time.perf_counter(), time.process_time()
        list(map_in_threads(network, tiles))
        yield name, (time.perf_counter() - wall) / area, (time.process_time() - cpu) / area


@click.command()
@click.argument("slide", type=Path)
@click.option("--model", type=Path)
@click.option("--mpp", type=float)
@click.option("--hovernet", type=Path)
@click.option("--avx2", is_flag=True, help="Keep every runtime from newer instructions.")
@click.option("--totals-only", is_flag=True, help="Omit the stages and InstanSeg on torch.")
def main(slide, model, mpp, hovernet, avx2, totals_only):
    if avx2:
        os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")
        os.environ.update(ATEN_CPU_CAPABILITY="avx2")
    scale = ["--mpp", str(mpp)] if mpp else []
    with tempfile.TemporaryDirectory() as out:
        # First, since a child's peak memory would start from this process's.
        runs = {"annotate, cells only": time_process(slide, scale, out)}
        if model:
            runs["annotate --model"] = time_process(slide, [*scale, "--model", model], out)
        area = read_tissue_mm2(out)
        if not totals_only:
            time_stages(slide, model, mpp, Path(out, "stages"))
    print(f"{slide.name}: {area:.2f} mm² of tissue\n\n{'':44}CPU s/mm²")
    for stage, stage_seconds in seconds.items():
        print(f"{stage:44}{stage_seconds / area:9.2f}")
    peers = list(time_peers(hovernet, totals_only))
    for name, _, cpu in peers:
        print(f"{name + ', network alone':44}{cpu:9.2f}")
    for run, (wall, cpu, peak_gb) in runs.items():
        ratios = ", ".join(f"{area * peer / wall:.1f}x {name}" for name, peer, _ in peers)
        print(f"{'whole process: ' + run:44}{cpu / area:9.2f}", end="  ")
        print(f"{wall:.1f} s, {peak_gb:.2f} GB, {ratios}")


if __name__ == "__main__":
    main()
