"""Parsing and validation of a cohort table."""

import math
import os
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from qulymph.data.case_ids import (
    MISSING_VALUE,
    describe_rounded_id,
    is_rounded_id,
    require_unambiguous_ids,
)
from qulymph.data.tables import OTHER_COLUMN_PREFIX, Records, read_table
from qulymph.errors import QulymphError, raise_all
from qulymph.slides.readers.registry import is_zarr_directory


@dataclass(frozen=True)
class CohortRow:
    """One slide of a cohort. A value that the table does not give is empty or None."""

    file: Path
    diagnosis: str = ""
    case: str = ""
    mpp: float | None = None
    site: str = ""
    other_columns: dict[str, str] = field(default_factory=dict, compare=False)
    """The cells of the table's other columns, by heading."""


def parse_mpp(text: str, location: str) -> float:
    """Return the pixel size in `text`, or raise an error that begins with `location`."""
    with suppress(ValueError):
        mpp = float(unicodedata.normalize("NFKC", text).replace(",", "."))
        if 0 < mpp < math.inf:
            return mpp
    raise QulymphError(f"{location} has the mpp '{text}'; give a plain number such as 0.25.")


def _resolve_slide_path(table: Path, text: str, location: str) -> Path:
    # Windows puts quotes around a copied path.
    name = text.strip('"').replace("\\", "/")
    # macOS stores accented letters decomposed, and other systems distinguish the two forms.
    for spelling in name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name):
        path = table.parent / spelling
        # os.path.isfile also handles a name that is too long or contains a NUL.
        if os.path.isfile(path) or is_zarr_directory(path):  # noqa: PTH113
            return path
    raise QulymphError(
        f"{location} names {table.parent / name}, which does not exist; "
        "correct the name, which is relative to the table, or remove the row."
    )


def _parse_row(
    table: Path, record: dict[str, str], required_columns: tuple[str, ...], location: str
) -> CohortRow:
    """Validate the non-empty cells of one row. `location` begins every error message."""
    for column in required_columns:
        if column not in record:
            raise QulymphError(f"{location} has no {column}; fill it in or remove the row.")
    file = _resolve_slide_path(table, record["file"], location)
    case = record.get("case", "")
    if is_rounded_id(case):
        raise QulymphError(describe_rounded_id(case, location))
    mpp = parse_mpp(record["mpp"], location) if "mpp" in record else None
    other_columns = {
        column.removeprefix(OTHER_COLUMN_PREFIX): text
        for column, text in record.items()
        if column.startswith(OTHER_COLUMN_PREFIX)
    }
    return CohortRow(
        file, record.get("diagnosis", ""), case, mpp, record.get("site", ""), other_columns
    )


def remove_placeholders(records: Records) -> Records:
    """Return `records` without the cells that are empty or hold a placeholder such as "N/A"."""
    # These columns have no placeholders: "NA" may be a site, and "-" a diagnosis beside "+".
    literal_columns = {"site"}
    if any(cells.get("diagnosis") == "+" for _, cells in records):
        literal_columns.add("diagnosis")

    def has_value(column: str, text: str) -> bool:
        is_literal = column in literal_columns or column.startswith(OTHER_COLUMN_PREFIX)
        return bool(text) and (is_literal or not MISSING_VALUE.fullmatch(text))

    return [
        (line_number, {column: text for column, text in cells.items() if has_value(column, text)})
        for line_number, cells in records
    ]


def read_cohort_table(
    table: Path, required_columns: tuple[str, ...] = ("file", "diagnosis")
) -> list[CohortRow]:
    """Return the rows of `table`, or raise one error that lists every invalid row."""
    rows_by_file: dict[Path, CohortRow] = {}
    numeric_case_spellings: dict[str, str] = {}
    errors = []
    records = read_table(table, required_columns, include_other_columns=True)
    for line_number, record in remove_placeholders(records):
        location = f"{table}, line {line_number},"
        try:
            row = _parse_row(table, record, required_columns, location)
        except QulymphError as error:
            errors.append(str(error))
            continue
        if row.case.isdecimal():
            first_spelling = numeric_case_spellings.setdefault(row.case.lstrip("0"), row.case)
            if first_spelling != row.case:
                errors.append(
                    f"{location} has the case {row.case}, and an earlier line has "
                    f"{first_spelling}; spell them identically if they are one patient, or else "
                    "rename one."
                )
                continue
        if rows_by_file.setdefault(row.file.resolve(), row) is not row:
            errors.append(f"{location} lists {row.file} a second time; remove one of the rows.")
    rows = list(rows_by_file.values())
    try:
        require_unambiguous_ids([row.case for row in rows])
    except QulymphError as error:
        errors.append(str(error))
    raise_all(errors)
    return rows


def normalise_labels(labels: list[str]) -> list[str]:
    """Return each label in its most frequent spelling.

    Letter case, spacing, character width and a trailing full stop do not distinguish labels.
    """
    cleaned = [" ".join(unicodedata.normalize("NFKC", label).split()) for label in labels]
    keys = {label: label.casefold().rstrip(".\0") for label in cleaned}
    spellings: dict[str, str] = {}
    for label, _ in Counter(cleaned).most_common():
        spellings.setdefault(keys[label], label)
    return [spellings[keys[label]] for label in cleaned]
