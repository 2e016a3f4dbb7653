"""The device and the floating-point precision of the subtype networks. Imports torch."""

from contextlib import AbstractContextManager, nullcontext

import torch


def get_subtyping_device(device: str) -> str:
    """Return the torch device for subtype networks when the pixel networks run on `device`.

    torch has no sparse CSR kernels for MPS, and these networks are small, so they use the CPU.
    """
    return "cpu" if device == "mps" else device


def enable_mixed_precision(device: str | torch.device) -> AbstractContextManager[object]:
    """Return a bfloat16 autocast context if `device` supports it natively, else a null context.

    float16 would overflow on the sums over a patch's cells.
    """
    is_cuda = torch.device(device).type == "cuda" and torch.cuda.is_available()
    if is_cuda and torch.cuda.is_bf16_supported(False):
        return torch.autocast("cuda", torch.bfloat16)
    return nullcontext()


def disable_autocast(tensor: torch.Tensor) -> torch.autocast:
    """Return a context without mixed precision on the device of `tensor`."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)
