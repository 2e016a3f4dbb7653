"""Cached analyses, with one file per tile so that an interrupted slide can be resumed."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import safetensors.numpy

from qulymph.features.extractors import Arrays
from qulymph.filesystem import (
    compute_digest,
    compute_file_digest,
    get_cache_directory,
    mark_recently_used,
    read_cache_entry,
    write_cache_entry,
)
from qulymph.runtime.devices import describe_runtime
from qulymph.slides.readers.base import UnreadableSlideError
from qulymph.slides.readers.registry import list_slide_files
from qulymph.slides.slide import Frame, Slide
from qulymph.storage.eviction import evict_items

_MAX_DIGEST_ENTRIES = 32


def _get_or_compute(entry: Path, compute: Callable[[], bytes]) -> bytes:
    """Return the content of `entry`; if it is missing or damaged, compute and write it first."""
    content = read_cache_entry(entry)
    if content is None:
        content = compute()
        write_cache_entry(entry, content)
    return content


def _get_file_state(path: Path) -> tuple[int, int, int]:
    state = path.stat()
    return state.st_size, state.st_mtime_ns, state.st_ctime_ns


def _get_file_digest(path: Path) -> str:
    """Return a file's digest, cached until it changes because reading gigabytes takes seconds."""
    name = compute_digest(str(path.resolve()), *_get_file_state(path))
    entry = get_cache_directory() / "digests" / name
    return _get_or_compute(entry, lambda: compute_file_digest(path).encode()).decode()


def _get_batched_digests(files: Sequence[Path]) -> list[str]:
    """Return digests cached in a single entry, since a Zarr directory has one file per chunk."""
    name = compute_digest([(str(file.absolute()), *_get_file_state(file)) for file in files])
    entry = get_cache_directory() / "digests" / name
    content = _get_or_compute(entry, lambda: " ".join(map(compute_file_digest, files)).encode())
    return content.decode().split()


def get_cached_arrays(
    subdirectory: str, name: str, compute: Callable[[], Arrays], redo: bool = False
) -> Arrays:
    """Return the arrays of a cache entry, calling `compute` if it is invalid or `redo` is set."""
    entry = get_cache_directory() / subdirectory / name
    if redo:
        entry.unlink(missing_ok=True)
    return safetensors.numpy.load(_get_or_compute(entry, lambda: safetensors.numpy.save(compute())))


def digest_contents(files: Sequence[Path]) -> list[str]:
    """Return the content digest of each of a slide's files."""
    try:
        if len(files) > _MAX_DIGEST_ENTRIES:
            return _get_batched_digests(files)
        return [_get_file_digest(file) for file in files]
    except OSError as error:
        raise UnreadableSlideError(files[0], error) from error


def compute_identity(slide: Slide, frame: Frame, variant: str, files: Sequence[Path] = ()) -> str:
    """Return the identity of one view of the slide's files. Stored corrections depend on it."""
    if slide.reader.content_digest:
        contents = [slide.reader.content_digest]
    else:
        contents = digest_contents(files or list_slide_files(slide.path))
    return compute_digest(contents, (frame.width, frame.height, frame.matrix.tolist()), variant)


def compute_slide_identity(slide: Slide) -> str:
    """Return a digest of the content and frame of `slide`, independent of its path."""
    return compute_identity(slide, slide.frame, slide.reader.variant)


class SlideCache:
    """The cache entries of one slide. With `redo`, each is recomputed on its first request."""

    def __init__(self, slide: Slide, device: str, redo: bool = False) -> None:
        self.slide_identity = compute_slide_identity(slide)
        decoder = type(slide.reader).__name__, slide.reader.version, cv2.__version__
        self.key = compute_digest(
            self.slide_identity, slide.mpp.tolist(), decoder, describe_runtime(device)
        )
        self._redo = redo
        self._requested_names: set[str] = set()
        mark_recently_used(get_cache_directory() / "analyses" / self.key)
        evict_items()

    def get(self, key: tuple[object, ...], compute: Callable[[], Arrays]) -> Arrays:
        """Return the arrays cached under `key`, a tuple of plain values, or call `compute`."""
        name = compute_digest(*key)
        is_stale = self._redo and name not in self._requested_names
        self._requested_names.add(name)
        return get_cached_arrays(f"analyses/{self.key}", name, compute, is_stale)
