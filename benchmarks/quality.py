"""False alarms and detections of the quality checks: python benchmarks/quality.py DATA [SLIDE...]

Real H&E images are checked as they are, and some again with a simulated fault. The limits were set
on other rows of the same tables. Each SLIDE is checked whole, at three pixel sizes.
"""

import csv
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray

from qulymph.errors import QulymphError
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.quality import find_warnings
from qulymph.slides.slide import open_slide
from qulymph.slides.stains import HED_TO_DENSITY

type Image = NDArray[np.uint8]
type Vector = list[float] | NDArray[np.float64]
HAEMATOXYLIN, EOSIN, RESIDUAL = HED_TO_DENSITY
CROP_PX = 532


def replace_stains(haematoxylin: Vector, eosin: Vector) -> Callable[[Image], Image]:
    matrix = np.linalg.inv(HED_TO_DENSITY) @ np.array([haematoxylin, eosin, RESIDUAL])
    return lambda rgb: (
        (256 * np.exp(np.log((rgb + 1.0) / 256) @ matrix) - 1).clip(0, 255).astype(np.uint8)
    )


STAIN_FAULTS: dict[str, Callable[[Image], Image]] = {
    "faded to 12%": lambda rgb: (255 * ((rgb + 1.0) / 256) ** 0.12).astype(np.uint8),
    "haematoxylin at 25%": replace_stains(HAEMATOXYLIN / 4, EOSIN),
    "reddish haematoxylin": replace_stains([0.44, 0.783, 0.44], EOSIN),
    "BGR": lambda rgb: rgb[..., ::-1],
    "no eosin": replace_stains(HAEMATOXYLIN, 0 * EOSIN),
    "strong PAS": replace_stains(HAEMATOXYLIN, [0.438, 2.43, 0.388]),
    "weak PAS": replace_stains(HAEMATOXYLIN, [0.175, 0.972, 0.155]),
    "trichrome": replace_stains([0.5, 0.7, 0.5], [0.8, 0.59, 0.1]),
    "Giemsa": replace_stains([0.83, 0.51, 0.2], [0.09, 0.95, 0.28]),
}
PIXEL_SIZE_FAULTS = {"halved": (0.25, 0.25), "doubled": (1.0, 1.0), "y halved": (0.5, 0.25)}


def list_images(data: Path) -> Iterator[tuple[str, Path, float]]:
    """Yield each image's set, path and pixel size."""
    for name, step in ("nia_full", 2), ("fl_reactive", 20):
        with (data / name / "cohort.csv").open() as file:
            for row in list(csv.DictReader(file))[1::step]:
                yield name, data / name / row["file"], float(row["mpp"])
    with (data / "nuclei/index.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name, step in ("consep", 3), ("monuseg", 2), ("tnbc", 4), ("nuinsseg", 20):
        for row in [row for row in rows if row["dataset"] == name][1::step]:
            yield name, data / "nuclei" / name / f"{row['name']}.jpg", float(row["um_per_px"])


def check_slide(path: Path, mpp: float | None = None) -> list[str]:
    with open_slide(path, mpp) as slide:
        try:
            return find_warnings(Pipeline.load(device="cpu").analyse_slide(slide))
        except QulymphError as error:
            return [str(error)]


def is_flagged(rgb: Image, mpp: tuple[float, float] = (0.5, 0.5)) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        path, resolution = Path(directory, "a.tif"), (1e4 / mpp[0], 1e4 / mpp[1])
        tifffile.imwrite(path, rgb, resolution=resolution, resolutionunit="CENTIMETER")
        return bool(check_slide(path))


def measure_rates(data: Path) -> None:
    flagged, total = Counter[str](), Counter[str]()
    for index, (name, path, mpp) in enumerate(list_images(data)):
        with open_slide(path, mpp) as slide:
            width, height = np.minimum(slide.size_um * 2, CROP_PX).astype(int).tolist()
            rgb = slide.read_region(0, 0, width, height, 0.5)
        flags = {f"real {name}": is_flagged(rgb)}
        if name != "nuinsseg" and index % 4 == 0:
            flags |= {fault: is_flagged(change(rgb)) for fault, change in STAIN_FAULTS.items()}
            flags |= {fault: is_flagged(rgb, size) for fault, size in PIXEL_SIZE_FAULTS.items()}
        total.update(flags.keys())
        flagged.update(key for key, is_set in flags.items() if is_set)
    for key, count in total.items():
        print(f"{key}: {flagged[key]} of {count} flagged", flush=True)


if __name__ == "__main__":
    measure_rates(Path(sys.argv[1]))
    for slide_path in map(Path, sys.argv[2:]):
        for slide_mpp in None, 0.25, 1.0:
            print(slide_path.name, slide_mpp, check_slide(slide_path, slide_mpp), flush=True)
