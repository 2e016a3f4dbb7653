"""Access to the archives in `samples/`, which earlier releases wrote."""

import shutil
from pathlib import Path
from typing import NamedTuple

SAMPLE_DIRECTORY = Path(__file__).with_name("samples")


class ReleaseSample(NamedTuple):
    slide_path: Path
    results_directory: Path
    model_directory: Path


def extract_archive(name, directory):
    """Extract `samples/<name>.tar.xz` into `directory`."""
    shutil.unpack_archive(SAMPLE_DIRECTORY / f"{name}.tar.xz", directory, filter="data")


def extract_release_sample(version, directory):
    """Extract the sample of release `version` into `directory`, and return its paths."""
    extract_archive(version, directory)
    model_directory = next(directory.rglob("model.json")).parent
    return ReleaseSample(directory / "slide.tif", directory / "results", model_directory)
