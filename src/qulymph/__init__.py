"""Explainable lymphoma subtyping for QuPath. For research only."""

import os

import lazy_loader

# By default torch's idle threads busy-wait, which is very slow when another process needs a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# __init__.pyi declares the public API. Each name's module is imported on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
