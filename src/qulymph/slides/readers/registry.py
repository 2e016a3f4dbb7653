"""The registry of slide formats: opening a reader, and finding slides and their files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from qulymph.errors import QulymphError
from qulymph.filesystem import require_file
from qulymph.slides.readers.base import USE_QUPATH_HINT, SlideReader, convert_decoder_error
from qulymph.slides.readers.image import PlainReader
from qulymph.slides.readers.ome_zarr import OmeZarrReader, find_zarr_root
from qulymph.slides.readers.scanner import OpenSlideReader
from qulymph.slides.readers.tiff_dispatch import open_tiff

type ReaderFactory = Callable[[Path, int | None], SlideReader]
"""Opens a reader for (path, z_index)."""


def _open_with_openslide(path: Path, z_index: int | None) -> SlideReader:
    """Ignore `z_index`, since OpenSlide has no focal planes."""
    return OpenSlideReader(path)


READERS: dict[str, ReaderFactory] = {
    **dict.fromkeys([".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".ndpi", ".scn"], open_tiff),
    **dict.fromkeys([".mrxs", ".dcm"], _open_with_openslide),
    **dict.fromkeys([".jpg", ".jpeg", ".png", ".bmp"], PlainReader),
    ".zarr": OmeZarrReader,
}
"""The reader of each lowercase file suffix. To support a format, add it here."""

_QUPATH_ONLY_SUFFIXES = (".bif", ".czi", ".isyntax", ".qptiff", ".svslide", ".vms", ".vsi")
"""Slides without a reader. `find_slides` lists them, so that each fails with its own error."""


def is_zarr_directory(path: Path) -> bool:
    """Return whether `path` is an existing directory with the suffix `.zarr`."""
    return path.suffix.lower() == ".zarr" and path.is_dir()


def open_reader(path: Path, z_index: int | None = None) -> SlideReader:
    """Open `path` with the reader of its suffix. Raise QulymphError on any failure.

    `z_index` selects the plane of a Z-stack; None selects the sharpest.
    """
    path = find_zarr_root(path) or path
    if not is_zarr_directory(path):
        require_file(path)
    create_reader = READERS.get(path.suffix.lower())
    if create_reader is None:
        raise QulymphError(
            f"{path} is in no format that qulymph reads ({', '.join(READERS)}); {USE_QUPATH_HINT}"
        )
    try:
        return create_reader(path, z_index)
    except QulymphError:
        raise
    except Exception as error:  # Decoders raise arbitrary exception types on corrupt data.
        raise convert_decoder_error(path, error) from error


def _is_slide_data(file: Path) -> bool:
    if file.name.startswith("."):
        return file.name in (".zarray", ".zattrs", ".zgroup")
    return file.name.lower() not in ("thumbs.db", "desktop.ini")


def list_slide_files(path: Path) -> list[Path]:
    """Return the files that make up the slide at `path`, in the order that its identity uses.

    Metadata files of file managers are excluded, since they appear and change at any time.
    """
    if root := find_zarr_root(path):
        files = (file for file in root.rglob("*") if file.is_file())
        return sorted(filter(_is_slide_data, files), key=Path.as_posix) or [path]
    if path.suffix.lower() == ".mrxs":
        return [path, *sorted(filter(_is_slide_data, path.with_suffix("").glob("[!.]*.*")))]
    return [path]


def _read_dicom_series_id(path: Path) -> object:
    from pydicom import dcmread

    try:
        return dcmread(path, stop_before_pixels=True).SeriesInstanceUID
    except Exception:  # As a series of its own, the file is listed and fails when it is opened.
        return path


def _find_reduced_dicom_levels(paths: Sequence[Path]) -> set[Path]:
    """Return the DICOM files among `paths`, except the largest of each series."""
    dicom_paths = [path for path in paths if path.suffix.lower() == ".dcm" and path.is_file()]
    dicom_paths.sort(key=lambda path: path.stat().st_size)
    largest_by_series = {_read_dicom_series_id(path): path for path in dicom_paths}
    return set(dicom_paths) - set(largest_by_series.values())


def find_slides(directory: Path) -> list[Path]:
    """Return the slides in `directory` and its subdirectories, sorted by path.

    A DICOM slide has one file for each level, and is represented by the largest. Hidden files,
    symbolic links to directories and the `data` directory of a QuPath project are skipped.
    """
    if is_zarr_directory(directory):
        return [directory]
    paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    reduced_levels = _find_reduced_dicom_levels(paths)
    slide_suffixes = {*READERS, *_QUPATH_ONLY_SUFFIXES}
    slide_paths = []
    for path in paths:
        if path.is_dir():
            # QuPath stores its thumbnails there.
            is_project_data = path.name == "data" and any(directory.glob("*.qpproj"))
            if not is_project_data and not path.is_symlink():
                slide_paths += find_slides(path)
        elif path.suffix.lower() in slide_suffixes and path not in reduced_levels:
            slide_paths.append(path)
    return slide_paths
