"""Resolution of the paths that a user gives to slides and projects."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from qulymph.data.cohort_table import CohortRow, read_cohort_table
from qulymph.data.tables import TABLE_SUFFIXES
from qulymph.errors import QulymphError
from qulymph.slides.readers.registry import find_slides

type Targets = str | Path | Iterable[str | Path]
"""Slides, images, directories, cohort tables or QuPath projects."""

_RESERVED_NAMES = ("qulymph", "results.csv", "cases.csv")
"""The corrections and the tables, which are in the same directory as the slides' results."""


def get_results_directory(output_directory: Path, slide: Path) -> Path:
    """Return the slide's results directory, which is named after its stem.

    Trailing spaces and dots are removed, as Windows would remove them.
    """
    name = slide.stem.rstrip(" .")
    if not name or name.casefold() in _RESERVED_NAMES:
        name = slide.name.replace(".", "_")
    return output_directory / name


def _expand_target(target: Path, required_columns: tuple[str, ...]) -> list[CohortRow]:
    """Return the rows of a table, the images below a directory, or else `target` itself.

    A directory never expands to a project, so a project is modified only if the user names it.
    """
    try:
        if target.is_dir():
            rows = [CohortRow(path) for path in find_slides(target)]
        elif target.suffix.lower() in TABLE_SUFFIXES:
            rows = read_cohort_table(target, required_columns)
        else:
            rows = [CohortRow(target)]
    except OSError as error:
        raise QulymphError(
            f"{error.filename} cannot be read ({error.strerror}); check its name and permissions."
        ) from error
    if not rows:
        raise QulymphError(
            f"{target} holds no slide or image; give a directory that does, or a .qpproj file."
        )
    return rows


def _require_distinct_results_directories(slides: Iterable[Path]) -> None:
    """Raise QulymphError if two results directories collide on a case-insensitive file system."""
    slides_by_name: dict[str, Path] = {}
    for slide in slides:
        name = unicodedata.normalize("NFC", get_results_directory(Path(), slide).name).casefold()
        first_slide = slides_by_name.setdefault(name, slide)
        if first_slide != slide:
            raise QulymphError(
                f"{first_slide} and {slide} would share a results directory; "
                "rename one, or annotate them with different --out directories."
            )


def resolve_targets(
    targets: Targets, required_columns: tuple[str, ...] = ("file", "case")
) -> tuple[list[CohortRow], list[Path]]:
    """Return the slides and the project files, without duplicates.

    A slide that a table lists has the table's case and pixel size. Every row of a table must have
    a value in `required_columns`.
    """
    if isinstance(targets, str | Path):
        targets = [targets]
    rows_by_path: dict[Path, CohortRow] = {}
    for target in targets:
        for row in _expand_target(Path(target), required_columns):
            path = row.file.resolve()
            if row.case or path not in rows_by_path:
                rows_by_path[path] = row
    projects = [row.file for row in rows_by_path.values() if row.file.suffix.lower() == ".qpproj"]
    slides = [row for row in rows_by_path.values() if row.file not in projects]
    _require_distinct_results_directories(row.file for row in slides)
    return slides, projects
