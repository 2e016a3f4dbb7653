"""The `doctor` command, which checks the installation and gives a fix for each problem."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES, generate_node_layout
from qulymph.data.synthetic.rendering import render_node, save_slide
from qulymph.errors import QulymphError
from qulymph.features.encoders.encoder import Encoder
from qulymph.filesystem import create_temporary_directory, get_cache_directory
from qulymph.pipeline.pipeline import Pipeline
from qulymph.qupath.installer import get_user_directory, is_extension_current
from qulymph.qupath.jvm import find_qupath, start_qupath
from qulymph.reporting.writer import write_results
from qulymph.runtime.devices import choose_device, find_device_error, find_gpu
from qulymph.runtime.threads import CORE_COUNT
from qulymph.slides.slide import open_slide

_MIN_FREE_GB = 2
_TEST_SLIDE_SIZE_UM = 266
_MAX_RELATIVE_COUNT_ERROR = 0.2


@dataclass(frozen=True)
class Check:
    """The result of checking one component."""

    name: str
    ok: bool
    message: str
    """For a failed check, it also gives the fix."""

    def __str__(self) -> str:
        status = "OK" if self.ok else "FAULT"
        return f"{status:<6}{self.name}: {self.message}"


def _check_qupath() -> str:
    return str(find_qupath())


def _check_paquo() -> str:
    return f"{version('paquo')} starts QuPath {start_qupath()}"


def _check_menu() -> str:
    user_directory = get_user_directory()
    if not user_directory or not is_extension_current(user_directory):
        raise QulymphError("It is missing or belongs to another qulymph; run 'qulymph install'.")
    return f"installed in {user_directory}"


def _check_device() -> str:
    if (gpu := find_gpu()) and (error := find_device_error(gpu)):
        raise QulymphError(
            f"The GPU cannot be used ({error}), so the CPU does the work; update the driver, or "
            "install a build from pytorch.org that supports it."
        )
    return f"{choose_device()}, with {CORE_COUNT} CPU cores"


def _check_disk() -> str:
    cache_directory = get_cache_directory()
    with create_temporary_directory(cache_directory / "check"):  # Fails if it is not writable.
        free_gb = shutil.disk_usage(cache_directory).free / 1e9
    if free_gb < _MIN_FREE_GB:
        raise QulymphError(
            f"{cache_directory} has {free_gb:.1f} GB free; "
            f"free {_MIN_FREE_GB} GB, or set QULYMPH_HOME to a directory on another disk."
        )
    return f"{free_gb:.0f} GB free for the cache in {cache_directory}"


def check_segmenter() -> str:
    """Annotate a synthetic slide and describe its nucleus count; a wrong count raises an error.

    This also compiles the kernels and networks that a first analysis would otherwise wait for.
    """
    rng = np.random.default_rng(0)
    layout = generate_node_layout(SYNTHETIC_CLASSES[0], _TEST_SLIDE_SIZE_UM, rng)
    pipeline = Pipeline.load()
    with tempfile.TemporaryDirectory() as temporary_directory:
        slide_path = Path(temporary_directory, "check.tif")
        save_slide(slide_path, render_node(layout, rng))
        with open_slide(slide_path) as slide:
            analysis = pipeline.analyse_slide(slide, redo=True)
            write_results(pipeline, analysis, slide_path.name, slide_path.with_name("results"))
    detected_count = len(analysis.patches.types)
    expected_count = len(layout.cell_types)
    counts = f"{detected_count} nuclei where {expected_count} were rendered (synthetic)"
    if abs(detected_count - expected_count) > _MAX_RELATIVE_COUNT_ERROR * expected_count:
        raise QulymphError(f"It finds {counts}; install qulymph again.")
    return f"finds {counts}"


def _check_encoder() -> str:
    return f"{Encoder.fetch().hub_id} is on this machine"


def _run_check(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, True, check())
    except QulymphError as error:
        return Check(name, False, str(error))
    except Exception as error:  # A broken installation can raise any type of error.
        return Check(name, False, f"{type(error).__name__}: {error}; install qulymph again.")


def doctor() -> list[Check]:
    """Check QuPath, paquo, the menu, the device, the disk and the weights."""
    checks = []
    # Each of these three depends on the previous one.
    for name, check in ("QuPath", _check_qupath), ("paquo", _check_paquo), ("Menu", _check_menu):
        checks.append(_run_check(name, check))
        if not checks[-1].ok:
            break
    return [
        *checks,
        _run_check("Device", _check_device),
        _run_check("Disk", _check_disk),
        _run_check("Segmenter", check_segmenter),
        _run_check("Encoder", _check_encoder),
    ]
