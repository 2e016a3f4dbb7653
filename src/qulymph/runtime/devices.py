"""Selection of the device that runs the networks. torch is imported only to test a GPU."""

import logging
import platform
import shutil
import warnings
from functools import cache
from importlib.metadata import version

from qulymph.errors import QulymphError

_CONVERSION_REVISION = 2
"""Increment with any change to the output of a network that was converted to OpenVINO."""

_selected_devices: set[str] = set()
logger = logging.getLogger(__name__)


@cache
def find_device_error(device: str) -> str | None:
    """Return why torch cannot run a network on the GPU `device`, or None if it can."""
    import torch

    is_available = torch.cuda.is_available if device == "cuda" else torch.backends.mps.is_available
    with warnings.catch_warnings(action="ignore"):
        if not is_available():
            return "torch does not find it, or was built without support for it"
        try:  # torch also lists a GPU that is too old for its kernels.
            ones = torch.ones(1, 8, 4, 4, dtype=torch.float16, device=device)
            result = torch.nn.functional.conv2d(ones, ones).item()
        except (RuntimeError, AssertionError) as error:
            return str(error).partition("\n")[0]
    return None if result == ones.numel() else "it computes wrong results"


def find_gpu() -> str | None:
    """Return 'cuda' or 'mps' if the machine has such a GPU, without the slow import of torch."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "mps"
    return "cuda" if shutil.which("nvidia-smi") else None


@cache
def choose_device(requested: str = "auto") -> str:
    """Return the GPU if torch can use it and else 'cpu', or validate the `requested` device."""
    if requested not in ("auto", "cpu", "cuda", "mps"):
        raise QulymphError(f"There is no device '{requested}'; choose auto, cpu, cuda or mps.")
    device = (find_gpu() or "cpu") if requested == "auto" else requested
    if device != "cpu" and (error := find_device_error(device)):
        if requested != "auto":
            raise QulymphError(
                f"This machine has no usable '{device}' device ({error}); use --device auto."
            )
        logger.warning("The GPU cannot be used (%s), so the networks run on the CPU.", error)
        return "cpu"
    _selected_devices.add(device)
    return device


def is_cuda_selected() -> bool:
    """Return whether `choose_device` has returned 'cuda' in this process."""
    return "cuda" in _selected_devices


@cache
def describe_runtime(device: str) -> tuple[object, ...]:
    """Return the precision and library version of networks on `device`, for cache keys."""
    device = choose_device(device)
    if device == "cpu":
        return "int8 and float32", version("openvino"), _CONVERSION_REVISION
    return "float16", device, version("torch")
