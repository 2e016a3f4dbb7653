"""GeoJSON encoding of cells. It uses numba, since a slide has millions of polygons."""

import json

import numpy as np
from numba import njit
from numpy.typing import NDArray

from qulymph.cells.table import MEASUREMENTS, CellTable, CellType

# Indices into the list that `_build_fragments` returns.
_OPENING_FRAGMENT = 0
_FIRST_MEASUREMENT_FRAGMENT = 1
_FIRST_CLASS_FRAGMENT = _FIRST_MEASUREMENT_FRAGMENT + len(MEASUREMENTS)

_MAX_NUMBER_BYTES = 24


def _build_fragments(cell_types: tuple[CellType, ...]) -> list[bytes]:
    """Return the constant text: the opening, one key per measurement, and one ending per type."""
    keys = [json.dumps(name) + ":" for name in MEASUREMENTS]
    fragments = [
        ',\n{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[',
        ']]},"properties":{"objectType":"detection","measurements":{' + keys[0],
        *("," + key for key in keys[1:]),
    ]
    for cell_type in cell_types:
        # QuPath rejects a class without a colour.
        classification = json.dumps(
            {"name": cell_type.name, "color": cell_type.colour}, separators=(",", ":")
        )
        fragments.append('},"classification":' + classification + "}}")
    return [fragment.encode() for fragment in fragments]


@njit(cache=True, nogil=True)
def _write_number(buffer: NDArray[np.uint8], offset: int, value: float, decimals: int) -> int:
    """Write `value` in fixed-point notation, or 0 if it is NaN. Return the next offset."""
    is_nan = value != value
    digits = np.uint64(0) if is_nan else np.uint64(min(abs(value), 1e12) * 10**decimals + 0.5)
    if value < 0:
        buffer[offset] = ord("-")
        offset += 1
    base = np.uint64(10)
    digit_count = decimals + 1
    limit = base ** np.uint64(digit_count)
    while digits >= limit:
        digit_count += 1
        limit *= base
    # From right to left.
    for index in range(digit_count + 1):
        if index == decimals:
            buffer[offset + digit_count - index] = ord(".")
        else:
            buffer[offset + digit_count - index] = np.uint64(ord("0")) + digits % base
            digits //= base
    return offset + digit_count + 1


@njit(cache=True, nogil=True)
def _write_bytes(
    buffer: NDArray[np.uint8], offset: int, source: NDArray[np.uint8], start: int, end: int
) -> int:
    """Copy `source[start:end]` to `buffer` at `offset`. Return the next offset."""
    for index in range(start, end):
        buffer[offset + index - start] = source[index]
    return offset + end - start


@njit(cache=True, nogil=True)
def _write_features(
    buffer: NDArray[np.uint8],
    fragments: NDArray[np.uint8],
    fragment_offsets: NDArray[np.int64],
    vertices_px: NDArray[np.float64],
    vertex_offsets: NDArray[np.int64],
    measurements: NDArray[np.float32],
    types: NDArray[np.uint8],
) -> int:
    """Write one feature per cell to `buffer`. Return the number of bytes written."""
    offset = 0
    for cell in range(len(types)):
        start, end = fragment_offsets[_OPENING_FRAGMENT], fragment_offsets[_OPENING_FRAGMENT + 1]
        offset = _write_bytes(buffer, offset, fragments, start, end)
        vertex_count = vertex_offsets[cell + 1] - vertex_offsets[cell]
        # GeoJSON repeats the first vertex at the end.
        for index in range(vertex_count + 1):
            vertex = vertex_offsets[cell] + (index if index < vertex_count else 0)
            buffer[offset] = ord("[")
            offset = _write_number(buffer, offset + 1, vertices_px[vertex, 0], 2)
            buffer[offset] = ord(",")
            offset = _write_number(buffer, offset + 1, vertices_px[vertex, 1], 2)
            buffer[offset] = ord("]")
            buffer[offset + 1] = ord(",")
            offset += 2
        offset -= 1  # Overwrite the trailing comma.
        for column in range(measurements.shape[1]):
            fragment = _FIRST_MEASUREMENT_FRAGMENT + column
            start, end = fragment_offsets[fragment], fragment_offsets[fragment + 1]
            offset = _write_bytes(buffer, offset, fragments, start, end)
            offset = _write_number(buffer, offset, np.float64(measurements[cell, column]), 3)
        fragment = _FIRST_CLASS_FRAGMENT + types[cell]
        start, end = fragment_offsets[fragment], fragment_offsets[fragment + 1]
        offset = _write_bytes(buffer, offset, fragments, start, end)
    return offset


def encode_cell_features(
    cells: CellTable,
    types: NDArray[np.uint8],
    cell_types: tuple[CellType, ...],
    mpp: NDArray[np.float64],
) -> bytes:
    """Return one GeoJSON detection per cell, each preceded by a comma.

    `types` are (N,) indices into `cell_types`, and `mpp` is the x and y pixel size in microns.
    Coordinates are full-resolution pixels, rounded to 0.01 as in QuPath's exports.
    """
    fragments = _build_fragments(cell_types)
    fragment_offsets = np.cumsum([0, *map(len, fragments)])
    number_count = 2 * len(cells.vertices_um) + (2 + len(MEASUREMENTS)) * len(cells)
    capacity = number_count * _MAX_NUMBER_BYTES + fragment_offsets[-1] * len(cells)
    buffer = np.empty(capacity, np.uint8)
    byte_count = _write_features(
        buffer,
        np.frombuffer(b"".join(fragments), np.uint8),
        fragment_offsets,
        np.maximum(cells.get_slide_vertices_um() / mpp, 0),
        cells.offsets,
        cells.measurements,
        types,
    )
    return buffer[:byte_count].tobytes()
