"""Selecting the reader for a server builder.

A native reader, which needs no JVM, is used if it reproduces QuPath's pixels. Otherwise the pixels
come from QuPath's image server.
"""

from pathlib import Path
from typing import NamedTuple

from qulymph.errors import QulymphError
from qulymph.qupath.builders import (
    Builder,
    compute_frame,
    get_file_builder,
    get_stored_mpp,
    get_stored_size,
    list_server_variants,
    update_file_builder,
    uses_openslide,
)
from qulymph.qupath.server_reader import ServerReader
from qulymph.qupath.uris import parse_file_uri
from qulymph.slides.readers.base import SlideReader, UnreadableSlideError, convert_decoder_error
from qulymph.slides.readers.image import PlainReader
from qulymph.slides.readers.ome_zarr import OmeZarrReader
from qulymph.slides.readers.registry import READERS, is_zarr_directory, open_reader
from qulymph.slides.slide import MAX_IMAGE_MPP, EquivalentView, Frame

_NO_CROP = "--no-crop"


class OpenedImage(NamedTuple):
    """A reader, with the frame and calibration in which QuPath displays its image."""

    reader: SlideReader
    frame: Frame
    mpp: tuple[float, float] | None
    """Along the frame's axes: as stored in the builder, or else as the file declares it."""
    equivalent_views: list[EquivalentView]


class _OpenSlideHeader(NamedTuple):
    """The metadata that QuPath's OpenSlide server would report for a file."""

    frame: Frame
    mpp: tuple[float, float] | None
    full_size: tuple[int, int]


def _get_arguments(builder: Builder) -> list[str]:
    return list(get_file_builder(builder).get("args") or [])


def _read_openslide_header(builder: Builder, path: Path) -> _OpenSlideHeader | None:
    from openslide import OpenSlide, OpenSlideError

    try:
        with OpenSlide(path) as slide:
            properties = dict(slide.properties)
            full_size = slide.dimensions
    except OpenSlideError:
        return None
    bounds = [properties.get(f"openslide.bounds-{key}") for key in ("x", "y", "width", "height")]
    x = y = 0
    width, height = full_size
    if None not in bounds and _NO_CROP not in _get_arguments(builder):
        x, y, bounds_width, bounds_height = (int(value or 0) for value in bounds)
        # QuPath always moves the origin, but keeps the full size unless both dimensions differ.
        if bounds_width != width and bounds_height != height:
            width = bounds_width
            height = bounds_height
    mpp_x, mpp_y = (float(properties.get(f"openslide.mpp-{axis}") or 0) for axis in "xy")
    # OpenSlide also reports a TIFF's print resolution, such as 72 dpi, as a pixel size.
    is_plausible = all(0 < value <= MAX_IMAGE_MPP for value in (mpp_x, mpp_y))
    frame = Frame(width, height, (1, 0, x, 0, 1, y))
    return _OpenSlideHeader(frame, (mpp_x, mpp_y) if is_plausible else None, full_size)


def _build_server_metadata(frame: Frame, mpp: tuple[float, float] | None) -> dict[str, object]:
    """Return the fields of QuPath's server metadata that `builders` reads."""
    pixel_sizes = [{"value": value, "unit": "µm"} for value in mpp or ()]
    calibration = dict(zip(("pixelWidth", "pixelHeight"), pixel_sizes, strict=False))
    return {"width": frame.width, "height": frame.height, "pixelCalibration": calibration}


def _parse_series_index(arguments: list[str]) -> int | None:
    """Return Bio-Formats' series, or None if `arguments` contain any other option."""
    match arguments:
        case []:
            return 0
        case ["--series", index] if index.isdecimal():
            return int(index)
    return None


def _open_native_reader(builder: Builder, path: Path, z_index: int | None) -> SlideReader | None:
    """Return a native reader, or None if none is verified for the provider and arguments."""
    arguments = _get_arguments(builder)
    reader_type = READERS.get(path.suffix.lower())
    series_index = _parse_series_index(arguments)
    if is_zarr_directory(path) and series_index is not None:
        try:
            return OmeZarrReader(path, z_index, series_index)
        except QulymphError:
            raise
        except NotImplementedError:
            return None
        except Exception as error:  # Zarr raises arbitrary exception types on corrupt metadata.
            raise convert_decoder_error(path, error) from error
    if reader_type is PlainReader:
        # QuPath would fill a truncated JPEG with grey, so a decoding error is final.
        return open_reader(path) if series_index == 0 else None
    # The series indices and origins of Bio-Formats differ from those of the native readers.
    if reader_type is None or not uses_openslide(builder) or set(arguments) - {_NO_CROP}:
        return None
    try:
        reader = open_reader(path, 0)
    except UnreadableSlideError:
        return None
    # Whether QuPath crops a sparse TIFF depends on the version of OpenSlide that it bundles.
    if reader.has_implicit_bounds and _NO_CROP not in arguments:
        reader.close()
        return None
    return reader


def _open_with_native_reader(
    builder: Builder, path: Path, z_index: int | None
) -> OpenedImage | None:
    if (reader := _open_native_reader(builder, path, z_index)) is None:
        return None
    file_frame = Frame.from_reader(reader, crop=_NO_CROP not in _get_arguments(builder))
    complete_builder = builder
    needs_header = uses_openslide(builder) and not get_stored_size(get_file_builder(builder))
    if needs_header and (header := _read_openslide_header(builder, path)):
        # Add the metadata that QuPath stores on the first save, so that saving changes nothing.
        metadata = _build_server_metadata(header.frame, header.mpp)
        complete_builder = update_file_builder(builder, metadata=metadata)
    if (frame := compute_frame(complete_builder, file_frame)) is None:
        reader.close()
        return None
    is_transposed = frame.file_transform[0] == 0
    file_mpp = (reader.mpp[1], reader.mpp[0]) if reader.mpp and is_transposed else reader.mpp
    server_frame = Frame(frame.width, frame.height)
    views = [EquivalentView(server_frame, variant) for variant in list_server_variants(builder)]
    return OpenedImage(reader, frame, get_stored_mpp(complete_builder) or file_mpp, views)


def _list_legacy_native_views(builder: Builder, path: Path) -> list[EquivalentView]:
    """Return the views of 0.4.0's native reader, which also read ICC entries and sparse TIFFs."""
    is_candidate = uses_openslide(builder) and get_stored_size(builder)
    if not is_candidate or (header := _read_openslide_header(builder, path)) is None:
        return []
    # The stored size rules out the file frame that QuPath does not show.
    file_frames = dict.fromkeys([header.frame, Frame(*header.full_size)])
    frames = [compute_frame(builder, file_frame) for file_frame in file_frames]
    return [EquivalentView(frame) for frame in frames if frame]


def _open_with_server(builder: Builder, path: Path, z_index: int | None) -> OpenedImage:
    stored_path = parse_file_uri(get_file_builder(builder)["uri"])
    has_moved = path != stored_path and path not in stored_path.parents
    current_builder = update_file_builder(builder, uri=path.as_uri()) if has_moved else builder
    reader = ServerReader(current_builder, path, z_index)
    frame = Frame.from_reader(reader)
    header = _read_openslide_header(builder, path) if uses_openslide(builder) else None
    is_cropped = header is not None and header.frame != Frame(*header.full_size)
    reader.has_file_coordinates = not is_cropped and compute_frame(builder, frame) == frame
    views = [EquivalentView(frame, variant) for variant in list_server_variants(builder)[1:]]
    views += _list_legacy_native_views(builder, path)
    return OpenedImage(reader, frame, get_stored_mpp(builder) or reader.mpp, views)


def open_builder(builder: Builder, path: Path, z_index: int | None) -> OpenedImage:
    """Open the image that `builder` describes, whose file is now at `path`."""
    return _open_with_native_reader(builder, path, z_index) or _open_with_server(
        builder, path, z_index
    )
