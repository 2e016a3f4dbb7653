"""The `install` command, which adds the extension to QuPath or removes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qulymph.commands.doctor import check_segmenter
from qulymph.errors import QulymphError
from qulymph.progress import Progress, ignore_progress
from qulymph.qupath.installer import (
    add_extension,
    ensure_user_directory,
    get_user_directory,
    remove_extension,
)


@contextmanager
def _translate_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QulymphError(
            f"{error.filename} cannot be changed ({error.strerror}); close QuPath and try again."
        ) from error


def install(*, progress: Progress = ignore_progress) -> Path:
    """Add or upgrade Extensions > qulymph, bound to this interpreter, and return the jar's path."""
    progress("Adding the menu to QuPath", 0, 1)
    with _translate_file_errors():
        jar_path = add_extension(ensure_user_directory())
    progress("Adding the menu to QuPath", 1, 1)
    progress("Preparing the segmenter", 0, 1)
    check_segmenter()
    progress("Preparing the segmenter", 1, 1)
    return jar_path


def uninstall() -> bool:
    """Remove the menu, and return whether it was installed. Projects, models and the cache stay."""
    user_directory = get_user_directory()
    if user_directory is None:
        return False
    with _translate_file_errors():
        return remove_extension(user_directory)
