"""Atomic writes, content digests, file locks and checksummed cache entries."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import platformdirs
import xxhash

from qulymph.errors import QulymphError

_TEMPORARY_DIRECTORY_PREFIX = ".qulymph-scratch-"
_STALE_AGE_SECONDS = 24 * 3600
_CHECKSUM_BYTES = 16
_CHECKSUM_FILE_SUFFIX = ".seal"


def get_cache_directory() -> Path:
    """Return the per-user cache directory, whose contents can all be recomputed."""
    if base_directory := os.environ.get("QULYMPH_HOME"):
        return Path(base_directory, "cache").absolute()
    return platformdirs.user_cache_path("qulymph", appauthor=False)


def require_file(path: Path) -> None:
    """Raise QulymphError unless `path` is an existing file."""
    if not path.is_file():
        raise QulymphError(f"{path} does not exist; check its name and that its disk is connected.")


def compute_digest(*values: object) -> str:
    """Return the hexadecimal XXH3-128 digest of `repr(values)`, independent of the platform.

    Stored identities depend on it, so it must not change.
    """
    return xxhash.xxh3_128_hexdigest(repr(values).encode())


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal XXH3-128 digest of the content of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@cache
def get_code_version() -> str:
    """Return a digest of the installed package, for results that any upgrade may change."""
    package_directory = Path(__file__).parent
    source_paths = sorted(
        path for path in package_directory.rglob("*") if path.suffix in (".py", ".html")
    )
    # Read as text, so that a checkout with Windows line endings has the same version.
    return compute_digest(version("qulymph"), [path.read_text("utf-8") for path in source_paths])


def _describe_write_error(target: Path, error: OSError) -> str:
    if isinstance(error, PermissionError):
        # Windows cannot replace a file that another program has open.
        remedy = (
            "close it in other programs, such as Excel, and check that the directory is writable"
        )
    else:
        remedy = "check that the directory is writable and that its disk has room"
    return f"{target} cannot be written ({error.strerror or error}); {remedy}."


@contextmanager
def create_temporary_directory(target: Path) -> Iterator[Path]:
    """Yield an empty sibling directory of `target`, and delete it on exit.

    It is on the file system of `target`, so its files can be renamed to `target` atomically.
    An OSError in the `with` block becomes a QulymphError that names `target`.
    """
    directory = target.parent / f"{_TEMPORARY_DIRECTORY_PREFIX}{uuid.uuid4().hex[:12]}"
    try:
        directory.mkdir(parents=True)
        yield directory
    except OSError as error:
        raise QulymphError(_describe_write_error(target, error)) from error
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def create_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield a staging directory, which is renamed to `target` on a successful exit.

    Files created in `target` concurrently are preserved. If one has the name of a staged file,
    the staging directory is renamed to a fallback path, which the raised error names.
    """
    with create_temporary_directory(target) as temporary_directory:
        staging_directory = temporary_directory / "new"
        staging_directory.mkdir()
        yield staging_directory
        with suppress(OSError):
            target.rmdir()
        if not target.exists():
            staging_directory.rename(target)
            return
        # JSON files are moved last, since they mark a directory as complete.
        files = sorted(staging_directory.iterdir(), key=lambda file: file.suffix == ".json")
        if not target.is_dir() or any((target / file.name).exists() for file in files):
            fallback_path = target.with_name(f"{target.name}-{uuid.uuid4().hex[:6]}")
            staging_directory.rename(fallback_path)
            raise QulymphError(
                f"{target} was written by another program during this run, whose output is "
                f"therefore in {fallback_path}."
            )
        for file in files:
            file.rename(target / file.name)


def remove_file(target: Path) -> None:
    """Delete `target` if it exists. Raise QulymphError with the reason if that fails."""
    try:
        target.unlink(missing_ok=True)
    except OSError as error:
        raise QulymphError(_describe_write_error(target, error)) from error


def remove_stale_temporary_directories(parent_directory: Path) -> None:
    """Delete the temporary directories that killed processes left in `parent_directory`.

    A directory that has not been modified for a day belongs to no running process.
    """
    for directory in parent_directory.glob(f"{_TEMPORARY_DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            if time.time() - directory.stat().st_mtime > _STALE_AGE_SECONDS:
                shutil.rmtree(directory)


def write_atomically(target: Path, content: bytes, durable: bool = False) -> None:
    """Replace `target` with `content`, so that no reader observes a partial file.

    If `durable`, also sync the file to disk, verify it by reading it back, and preserve the
    permissions and group of the previous file.
    """
    with create_temporary_directory(target) as temporary_directory:
        temporary_path = temporary_directory / "new"
        with temporary_path.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if durable:
            if temporary_path.read_bytes() != content:
                raise OSError("the data read back differs from the data written")
            # `target` may not exist, the group may be forbidden, and Windows has no `chown`.
            with suppress(OSError, AttributeError):
                shutil.copymode(target, temporary_path)
                os.chown(temporary_path, -1, target.stat().st_gid)
        temporary_path.replace(target)


def mark_recently_used(path: Path) -> None:
    """Update the modification time of `path`. The cache evicts the least recently used first."""
    with suppress(OSError):
        os.utime(path)


def read_cache_entry(path: Path) -> bytes | None:
    """Return the content of a cache entry, or None if it is missing or fails its checksum.

    Another process may evict the entry at any time.
    """
    try:
        data = path.read_bytes()
    except OSError:
        return None
    mark_recently_used(path.parent)
    if data[:_CHECKSUM_BYTES] != xxhash.xxh3_128_digest(memoryview(data)[_CHECKSUM_BYTES:]):
        return None
    return data[_CHECKSUM_BYTES:]


def write_cache_entry(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, prefixed with its checksum."""
    with create_temporary_directory(path) as temporary_directory:
        temporary_path = temporary_directory / "new"
        temporary_path.write_bytes(xxhash.xxh3_128_digest(content) + content)
        # Windows cannot replace a file that another process is reading. The entry then exists.
        with suppress(PermissionError):
            temporary_path.replace(path)


def ensure_cached_files(paths: Sequence[Path], create_files: Callable[[Path], object]) -> None:
    """Create the cached files at `paths`, unless all exist and match their stored checksum.

    This serves files that a library opens by name. `create_files(directory)` must write a file
    with the name of each path into `directory`.
    """
    checksum_path = paths[0].with_suffix(_CHECKSUM_FILE_SUFFIX)

    def compute_checksum() -> bytes:
        digests = [path.is_file() and compute_file_digest(path) for path in paths]
        return compute_digest(digests).encode()

    if read_cache_entry(checksum_path) == compute_checksum():
        return
    with (
        create_temporary_directory(checksum_path) as temporary_directory,
        lock_directory(checksum_path.parent),
    ):
        # Another process may have created the files while this one waited for the lock.
        if read_cache_entry(checksum_path) != compute_checksum():
            create_files(temporary_directory)
            for path in paths:
                (temporary_directory / path.name).replace(path)
            write_cache_entry(checksum_path, compute_checksum())


def lock_directory(directory: Path) -> AbstractContextManager[object]:
    """Return an inter-process lock on `directory`, which is released if its holder is killed."""
    from filelock import FileLock

    return FileLock(directory / ".qulymph-files.lock", mode=0o666)
