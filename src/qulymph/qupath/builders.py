"""Interpreting QuPath's server builders: their frame, calibration and identity."""

import json
from typing import Any

from qulymph.slides.slide import Frame

type Builder = dict[str, Any]
"""QuPath's description of an image server: a file, or a wrapper of an inner `builder`."""

_SCALE_PRESERVING_TYPES = ("cropped", "flipped", "pyramidize", "rotated")


def get_file_builder(builder: Builder) -> Builder:
    """Return the innermost builder, which refers to the file."""
    return get_file_builder(builder["builder"]) if "builder" in builder else builder


def update_file_builder(builder: Builder, **changes: Any) -> Builder:
    """Return a copy of `builder` with `changes` applied to its innermost builder."""
    if "builder" in builder:
        return builder | {"builder": update_file_builder(builder["builder"], **changes)}
    return builder | changes


def uses_openslide(builder: Builder) -> bool:
    """Return whether QuPath reads the file of `builder` with OpenSlide."""
    return "openslide" in (get_file_builder(builder).get("providerClassName") or "").lower()


def get_stored_size(builder: Builder) -> tuple[int, int] | None:
    """Return the width and height in pixels.

    Returns None for a builder without metadata, as the Add images dialog stores them.
    """
    metadata = builder.get("metadata") or {}
    return (metadata["width"], metadata["height"]) if "width" in metadata else None


def get_stored_mpp(builder: Builder) -> tuple[float, float] | None:
    """Return the outermost stored pixel size, along the axes of the displayed image."""
    if metadata := builder.get("metadata"):
        calibration = metadata.get("pixelCalibration", {})
        x, y = (calibration.get(key, {}) for key in ("pixelWidth", "pixelHeight"))
        return (x["value"], y["value"]) if x.get("unit") == y.get("unit") == "µm" else None
    if builder["builderType"] not in _SCALE_PRESERVING_TYPES:
        return None
    inner_mpp = get_stored_mpp(builder["builder"])
    is_transposed = builder.get("rotation") in ("ROTATE_90", "ROTATE_270")
    return (inner_mpp[1], inner_mpp[0]) if inner_mpp and is_transposed else inner_mpp


def _apply_wrapper(builder: Builder, inner: Frame) -> Frame | None:
    """Return `inner` transformed by the wrapper `builder`, or None for an unsupported one."""
    builder_type = builder["builderType"]
    width = inner.width
    height = inner.height
    if builder_type == "pyramidize":
        return inner
    if builder_type == "cropped":
        box = builder["region"]
        return inner.create_view(box["width"], box["height"], (1, 0, box["x"], 0, 1, box["y"]))
    rotation_180 = (width, height, (-1, 0, width, 0, -1, height))
    view = {
        ("rotated", "ROTATE_90"): (height, width, (0, 1, 0, -1, 0, height)),
        ("rotated", "ROTATE_180"): rotation_180,
        ("rotated", "ROTATE_270"): (height, width, (0, -1, width, 1, 0, 0)),
        ("flipped", "HORIZONTAL"): (width, height, (-1, 0, width, 0, 1, 0)),
        ("flipped", "VERTICAL"): (width, height, (1, 0, 0, 0, -1, height)),
        ("flipped", "BOTH"): rotation_180,
    }.get((builder_type, builder.get("rotation") or builder.get("flip") or ""))
    return inner.create_view(*view) if view else None


def compute_frame(builder: Builder, file_frame: Frame) -> Frame | None:
    """Apply the builder's crops, rotations and flips to `file_frame`.

    Returns None if it has any other wrapper, or if a stored size contradicts the result.
    """
    frame: Frame | None = None
    if builder["builderType"] == "uri":
        frame = file_frame
    elif "builder" in builder and (inner := compute_frame(builder["builder"], file_frame)):
        frame = _apply_wrapper(builder, inner)
    is_consistent = frame and get_stored_size(builder) in (None, (frame.width, frame.height))
    return frame if is_consistent else None


def _strip_metadata(value: Any) -> Any:
    """Return a builder without its metadata (names and calibration) and its URI."""
    if not isinstance(value, dict):
        return value
    return {
        key: _strip_metadata(item) for key, item in value.items() if key not in ("metadata", "uri")
    }


def _remove_pyramids(builder: Builder) -> Builder:
    if "builder" not in builder:
        return builder
    inner = _remove_pyramids(builder["builder"])
    return inner if builder["builderType"] == "pyramidize" else builder | {"builder": inner}


def _serialise_builder(builder: Builder) -> str:
    return json.dumps(_strip_metadata(builder), sort_keys=True)


def compute_variant(builder: Builder) -> str:
    """Return the `SlideReader.variant` of a server, ignoring pyramids that QuPath adds."""
    return _serialise_builder(_remove_pyramids(builder))


def list_server_variants(builder: Builder) -> list[str]:
    """Return each variant that this or an earlier release may have used for `builder`."""
    flat_builder = _remove_pyramids(builder)
    forms = flat_builder, builder, {"builderType": "pyramidize", "builder": flat_builder}
    return list(dict.fromkeys(map(_serialise_builder, forms)))
