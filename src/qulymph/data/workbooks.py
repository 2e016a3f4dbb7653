"""The cell text of an xlsx workbook, read as a stream so that memory stays bounded."""

import io
import logging
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat

from openpyxl import load_workbook
from openpyxl.cell.read_only import ReadOnlyCell

# The public API gives merged ranges and hidden rows only after allocating a cell object for every
# position of every range.
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from qulymph.data.table_limits import (
    MAX_BYTES,
    MAX_COLUMNS,
    MAX_ROWS,
    UNCALCULATED,
    NumberedRows,
    create_size_error,
)

_MAX_ELEMENTS = 3_000_000
"""XML elements in the workbook; 50 MB of ordinary cells have fewer."""
_MAX_RECORD_ELEMENTS = 100_000
"""XML elements in one row or shared string, which openpyxl holds in memory together."""
_MAX_OTHER_ELEMENTS = 300_000
"""XML elements outside rows and shared strings, such as styles, which all stay in memory."""
_MAX_CELL_CHARACTERS = 32_767
"""Excel's own limit."""
_RECORD_TAGS = "row", "si"
_PADDED_FORMAT = re.compile(r'((?:"[^"]*"|\\.|-)*)(0+)')
"""A number format such as 000 or "H21-"0000."""
logger = logging.getLogger(__name__)


class _ElementCounter:
    """Rejects XML whose element tree would be too large, without building that tree."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._total_count = 0
        self._record_count = 0
        self._other_count = 0
        self._record_depth = 0

    def scan_part(self, part: IO[bytes]) -> None:
        """Count the elements of one file in the workbook's archive."""
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.StartElementHandler = self._open_tag
        parser.EndElementHandler = self._close_tag
        parser.EntityDeclHandler = self._reject_entity
        self._record_depth = 0
        with suppress(expat.ExpatError):  # Binary parts; openpyxl reports those that it needs.
            parser.ParseFile(part)

    def _open_tag(self, tag: str, _: object) -> None:
        self._total_count += 1
        if self._record_depth:
            self._record_depth += 1
            self._record_count += 1
        elif tag.rpartition(" ")[2] in _RECORD_TAGS:
            self._record_depth = 1
            self._record_count = 0
        else:
            self._other_count += 1
        if (
            self._total_count > _MAX_ELEMENTS
            or self._record_count > _MAX_RECORD_ELEMENTS
            or self._other_count > _MAX_OTHER_ELEMENTS
        ):
            raise create_size_error(self._table, "too many cells, strings or styles")

    def _close_tag(self, _: str) -> None:
        self._record_depth = max(self._record_depth - 1, 0)

    def _reject_entity(self, *_: object) -> None:
        raise ValueError("it declares XML entities")


def _check_size(table: Path, content: IO[bytes]) -> None:
    counter = _ElementCounter(table)
    with zipfile.ZipFile(content) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
            raise create_size_error(table)
        for name in archive.namelist():
            with archive.open(name) as part:
                counter.scan_part(part)


class _SheetParser(WorkSheetParser):  # type: ignore[misc]
    """Gives `UNCALCULATED` as the value of a formula that has no stored result."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell: dict[str, Any] = super().parse_cell(element)
        is_unset = cell["value"] is None and cell["data_type"] == "n"
        if is_unset and element.find(FORMULA_TAG) is not None:
            cell["value"] = UNCALCULATED
        return cell


def _format_cell(cell: ReadOnlyCell) -> str:
    """Return the displayed text: a case number keeps the prefix and zeros of its format."""
    if isinstance(cell.value, int) and (padded := _PADDED_FORMAT.fullmatch(cell.number_format)):
        return re.sub(r'["\\]', "", padded[1]) + str(cell.value).zfill(len(padded[2]))
    return str(cell.value)[:_MAX_CELL_CHARACTERS]


class _SheetText:
    """Non-empty cells by row and column number. A repeated string counts each time it is used."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self._character_count = 0
        self.rows: dict[int, list[str]] = {}

    def set_cell(self, row_number: int, column_number: int, text: str) -> None:
        """Store `text` at 1-based coordinates, or raise an error if the sheet is too large."""
        row = self.rows.setdefault(row_number, [])
        padding = max(column_number - len(row), 0)
        self._character_count += len(text) + 8 * max(padding, 1)  # A list slot takes 8 bytes.
        if len(self.rows) > MAX_ROWS or self._character_count > 2 * MAX_BYTES:
            raise create_size_error(self._table)
        row += [""] * padding
        row[column_number - 1] = text

    def fill_merged_ranges(self, ranges: list[Any]) -> None:
        """Copy each range's value downwards, as for one case beside several slides."""
        row_numbers = sorted(self.rows)
        for merged in ranges:
            top_row = self.rows.get(merged.min_row, [])
            if merged.min_col <= len(top_row) and (text := top_row[merged.min_col - 1]):
                start = bisect_left(row_numbers, merged.min_row)
                stop = bisect_right(row_numbers, merged.max_row)
                for row_number in row_numbers[start:stop]:
                    self.set_cell(row_number, merged.min_col, text)


def _read_sheet(table: Path, sheet: Any) -> NumberedRows:
    workbook = sheet.parent
    text = _SheetText(table)
    hidden_count = 0
    with sheet._get_source() as source:
        parser = _SheetParser(
            source,
            sheet._shared_strings,
            data_only=True,
            epoch=workbook.epoch,
            date_formats=workbook._date_formats,
            timedelta_formats=workbook._timedelta_formats,
        )
        for row_number, cells in parser.parse():
            for cell in cells:
                if cell["value"] not in (None, "") and cell["column"] <= MAX_COLUMNS:
                    cell_text = _format_cell(ReadOnlyCell(sheet, **cell))
                    text.set_cell(row_number, cell["column"], cell_text)
            attributes = parser.row_dimensions.pop(str(row_number), {})
            if row_number in text.rows and attributes.get("hidden") in ("1", "true"):
                hidden_count += 1
    text.fill_merged_ranges(parser.merged_cells.mergeCell if parser.merged_cells else [])
    if hidden_count:
        logger.warning("%s has %d hidden rows, which count like the others.", table, hidden_count)
    return sorted(text.rows.items())


def read_sheets(table: Path) -> Iterator[NumberedRows]:
    """Yield the non-empty rows of each visible sheet, without their trailing empty cells."""
    content = io.BytesIO(table.read_bytes())
    _check_size(table, content)
    # openpyxl warns of styles and extensions that it does not support.
    with warnings.catch_warnings(action="ignore"):
        workbook = load_workbook(content, read_only=True, data_only=True, keep_links=False)
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            with warnings.catch_warnings(action="ignore"):
                rows = _read_sheet(table, sheet)
            yield rows
