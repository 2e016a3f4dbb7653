"""Converting QuPath's file URIs to paths, regardless of the operating system that wrote them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from urllib.parse import unquote, urlsplit

from qulymph.errors import QulymphError

_DRIVE_PATH_PATTERN = re.compile(r"/?([A-Za-z]:(?:/.*)?)")


def parse_file_uri(uri: str) -> Path:
    """Return the path of a `file:` URI. Raise QulymphError for any other scheme.

    Java writes a Windows UNC path as `file:////host/share` or as `file://host/share`.
    """
    parts = urlsplit(uri)
    if parts.scheme.lower() != "file":
        raise QulymphError(f"{uri} is not a file; copy the slide to a disk and add that to QuPath.")
    path = unquote(parts.path)
    if parts.netloc.lower() not in ("", "localhost"):
        path = f"//{unquote(parts.netloc)}{path}"
    drive_match = _DRIVE_PATH_PATTERN.fullmatch(path) if os.name == "nt" else None
    return Path(drive_match[1] if drive_match else path)


def _to_original_flavour(path: Path) -> PurePath:
    """Return `path` with the anchor and case rules of the operating system that wrote it."""
    text = str(path).replace("\\", "/")
    if drive_match := _DRIVE_PATH_PATTERN.fullmatch(text):
        return PureWindowsPath(drive_match[1])
    return PureWindowsPath(text) if text.startswith("//") else PurePosixPath(path.as_posix())


def locate_file(stored_path: Path, project_directories: Sequence[Path]) -> Path:
    """Return `stored_path`, or its new location if it moved with its project.

    `project_directories` lists the project's earlier directories, then its current one.
    """
    if stored_path.exists():
        return stored_path
    original_path = _to_original_flavour(stored_path)
    for earlier_directory in project_directories[-2::-1]:
        with suppress(ValueError):  # The two paths have different drives or shares.
            relative_path = original_path.relative_to(
                _to_original_flavour(earlier_directory), walk_up=True
            )
            candidate = project_directories[-1].joinpath(*relative_path.parts).resolve()
            if candidate.exists():
                return candidate
    return stored_path
