"""Reading tables from delimited text, in any common encoding, or from an Excel workbook."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from qulymph.data.table_limits import (
    MAX_BYTES,
    MAX_ROWS,
    UNCALCULATED,
    NumberedRows,
    create_size_error,
)
from qulymph.errors import QulymphError
from qulymph.filesystem import require_file

_WORKBOOK_SUFFIXES = ".xlsx", ".xlsm"
_UNSUPPORTED_SUFFIXES = ".xls", ".xlsb", ".ods", ".numbers"
TABLE_SUFFIXES = ".csv", ".tsv", ".txt", *_WORKBOOK_SUFFIXES, *_UNSUPPORTED_SUFFIXES
_SEPARATORS = ",;\t|"
_COLUMN_ALIASES = {
    "file": (r"(file|image|slide) ?(name|path|file)", "image", "slide"),
    "diagnosis": (),
    "case": (r"(case|patient) ?(id|no|nr|number|#)?\.?",),
    "mpp": (r"(mpp|pixel size)( ?[(\[]?[μu]m.*)?|microns per pixel",),
    "site": (r"site ?(id|name)",),
}
"""By column, the patterns that are tried in turn if no heading equals the column's name."""
_FILE_NAME = re.compile(r"\w\.[a-z]{3}", re.IGNORECASE)

OTHER_COLUMN_PREFIX = "other:"
"""Precedes the heading of an unrecognised column in a record."""

type Records = list[tuple[int, dict[str, str]]]
"""Each row's line number, and its cells by column."""

logger = logging.getLogger(__name__)


class MissingHeaderError(QulymphError):
    """No row of a table names all the required columns."""


def _parse_with_each_separator(table: Path) -> Iterator[NumberedRows]:
    from bs4 import UnicodeDammit

    # A byte order mark takes precedence over these encodings, which covers Excel's UTF-16.
    text = UnicodeDammit(table.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    text = io.StringIO(text, newline=None).read()
    if text.count("\n") > MAX_ROWS:
        raise create_size_error(table)
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        yield [(reader.line_num, row) for row in reader]


def _read_workbook(table: Path) -> Iterator[NumberedRows]:
    from qulymph.data.workbooks import read_sheets  # openpyxl is slow to import.

    return read_sheets(table)


def _has_unclosed_quote(cell: str, column_count: int) -> bool:
    """Return whether a later line of `cell` looks like a row: a file name among other values."""
    min_separator_count = 2 if column_count > 3 else 1
    return any(
        _FILE_NAME.search(line) and max(map(line.count, _SEPARATORS)) >= min_separator_count
        for line in cell.splitlines()[1:]
    )


def _match_headings(row: list[str]) -> dict[str, list[int]]:
    """Return the indices of the cells that would head each column if `row` were the header."""
    headings = [" ".join(re.sub("[-_]", " ", cell.casefold()).split()).rstrip(":") for cell in row]
    matches = {}
    for column, alias_patterns in _COLUMN_ALIASES.items():
        for pattern in column, *alias_patterns:
            matches[column] = [
                index for index, heading in enumerate(headings) if re.fullmatch(pattern, heading)
            ]
            if matches[column]:
                break
    return matches


def _skip_to_header(rows: NumberedRows, required_columns: Collection[str]) -> NumberedRows:
    """Return `rows` from the first that names all `required_columns`; [] if none does."""
    for index, (_, row) in enumerate(rows):
        if len(row) >= len(required_columns):
            matches = _match_headings(row)
            if all(matches.get(column) for column in required_columns):
                return rows[index:]
    return []


def _find_column_indices(table: Path, header: list[str]) -> dict[str, int]:
    """Return the index of each recognised column, or raise an error if one has two headings."""
    column_indices = {}
    for column, indices in _match_headings(header).items():
        if len(indices) > 1:
            headings = " and ".join(f"'{header[index].strip()}'" for index in indices)
            raise QulymphError(
                f"{table} has {headings} for the column {column}; keep one, named so."
            )
        if indices:
            column_indices[column] = indices[0]
    case_index = column_indices.get("case")
    if case_index is not None and any(
        "patient" in cell.casefold() for index, cell in enumerate(header) if index != case_index
    ):
        logger.warning(
            "Only the column '%s' says which slides are one patient's.", header[case_index]
        )
    return column_indices


def _validate_text_row(table: Path, line_number: int, cells: list[str], column_count: int) -> None:
    if any(cells[column_count:]):
        raise QulymphError(
            f"{table}, line {line_number}, has more cells than the header; "
            "put quotes around any value that contains the separator."
        )
    if any(_has_unclosed_quote(cell, column_count) for cell in cells):
        raise QulymphError(f"{table} has an unclosed quote before line {line_number}; close it.")


def _find_other_column_indices(header: list[str], known_indices: Collection[int]) -> dict[str, int]:
    """Return the index of each other column with a heading. A repeated heading is numbered."""
    column_indices = {}
    for index, cell in enumerate(header):
        if index not in known_indices and (heading := cell.replace(UNCALCULATED, "").strip()):
            column = OTHER_COLUMN_PREFIX + heading
            column_indices[f"{column} {index + 1}" if column in column_indices else column] = index
    return column_indices


def _parse_records(
    table: Path, rows: NumberedRows, is_workbook: bool, include_other_columns: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the rows that follow the header, `rows[0]`, except blank rows and repeated headers."""
    _, header = rows[0]
    column_indices = _find_column_indices(table, header)
    other_indices = _find_other_column_indices(header, column_indices.values())
    stripped_header = [cell.strip() for cell in header]
    for line_number, row in rows[1:]:
        cells = [cell.strip() for cell in row]
        if not is_workbook:
            _validate_text_row(table, line_number, cells, len(header))
        record = {
            column: cells[index] if index < len(cells) else ""
            for column, index in column_indices.items()
        }
        if UNCALCULATED in record.values():
            raise QulymphError(
                f"{table}, line {line_number}, has a formula with no value; "
                "open the workbook in a spreadsheet program and save it."
            )
        if include_other_columns:
            for column, index in other_indices.items():
                record[column] = (
                    cells[index].replace(UNCALCULATED, "") if index < len(cells) else ""
                )
        if any(cells) and cells != stripped_header:
            yield line_number, record


def read_table(
    table: Path, required_columns: Collection[str], include_other_columns: bool = False
) -> Records:
    """Return each row's line number and its cells by column, skipping titles and blank rows."""
    require_file(table)
    if table.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise QulymphError(f"{table} has an unsupported workbook format; save it as xlsx.")
    if table.stat().st_size > MAX_BYTES:
        raise create_size_error(table)
    is_workbook = table.suffix.lower() in _WORKBOOK_SUFFIXES
    try:
        candidates = _read_workbook(table) if is_workbook else _parse_with_each_separator(table)
        matches = filter(None, (_skip_to_header(rows, required_columns) for rows in candidates))
        rows = next(matches, None)
        has_second_sheet = is_workbook and next(matches, None) is not None
    except QulymphError:
        raise
    except Exception as error:  # A damaged workbook can raise any type of error.
        raise QulymphError(
            f"{table} cannot be read as a table ({error}); close it if it is open, and save it "
            "as 'CSV UTF-8' or as xlsx with no password."
        ) from error
    if has_second_sheet:
        raise QulymphError(f"{table} lists slides on several sheets; put them all on one.")
    if not rows:
        raise MissingHeaderError(
            f"{table} has no header with the columns {' and '.join(required_columns)}; "
            "add the line 'file,diagnosis,case'."
        )
    return list(_parse_records(table, rows, is_workbook, include_other_columns))
