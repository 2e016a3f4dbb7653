"""Cohort tables in Excel's encodings, and small workbooks that could exhaust memory."""

import tracemalloc
import zipfile

import openpyxl
import pytest

from qulymph import QulymphError
from qulymph.data.tables import read_table

COLUMNS = "file", "diagnosis"
EXPECTED_ROWS = [(2, {"file": "a.tif", "diagnosis": "FL"})]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("diagnosis", ["FL", "µ", "Réactif", "Ü", "B–NHL"])
@pytest.mark.parametrize(("prefix", "separator"), [("", "\t"), ("sep=;\r\n", ";")])
def test_excel_encodings_are_decoded(encoding, diagnosis, prefix, separator, tmp_path):
    text = prefix + f"file,diagnosis\r\na.tif,{diagnosis}\r\n".replace(",", separator)
    table = tmp_path / "a.csv"
    table.write_bytes(text.encode(encoding))
    ((_, record),) = read_table(table, COLUMNS)
    assert record == {"file": "a.tif", "diagnosis": diagnosis}


def write_workbook(path, part, old_xml, new_xml):
    """Write a workbook of one slide, with `old_xml` replaced by `new_xml` in `part`."""
    workbook = openpyxl.Workbook()
    workbook.active.append(COLUMNS)
    workbook.active.append(["a.tif", "FL"])
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert old_xml in parts[part]
    parts[part] = parts[part].replace(old_xml, new_xml, 1)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


SPARSE_SHEETS = {
    "merged range": (
        "</sheetData>",
        '</sheetData><mergeCells><mergeCell ref="D1:XFD1048576"/></mergeCells>',
    ),
    "hyperlink range": (
        "</sheetData>",
        '</sheetData><hyperlinks><hyperlink ref="D1:XFD1048576" location="A1"/></hyperlinks>',
    ),
    "large dimension": ("A1:B2", "A1:XFD1048576"),
    "too small dimension": ("A1:B2", "A1"),
    "distant styled cell": (
        "</sheetData>",
        '<row r="1048576"><c r="XFD1048576" s="0"/></row></sheetData>',
    ),
}


@pytest.mark.parametrize("name", SPARSE_SHEETS)
def test_empty_ranges_take_no_memory(name, tmp_path):
    table = write_workbook(tmp_path / "a.xlsx", SHEET, *SPARSE_SHEETS[name])
    tracemalloc.start()
    try:
        assert read_table(table, COLUMNS) == EXPECTED_ROWS
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_long_string_counts_each_time_it_is_used(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append([*COLUMNS, "x" * 32_000])
    for _ in range(4000):
        workbook.active.append(["a.tif", "FL"])
    workbook.active.merge_cells("C1:C4001")
    table = tmp_path / "a.xlsx"
    workbook.save(table)
    with pytest.raises(QulymphError, match="limits for a table"):
        read_table(table, COLUMNS)


@pytest.mark.parametrize(
    ("part", "old_xml", "element", "count", "expected_message"),
    [
        (SHEET, "</row>", "<c/>", 100_001, "too many cells"),
        ("xl/styles.xml", "</cellXfs>", "<xf/>", 300_001, "too many cells, strings or styles"),
        (SHEET, "<worksheet", '<!DOCTYPE worksheet [<!ENTITY a "b">]>', 1, "XML entities"),
    ],
)
def test_xml_that_expands_in_memory_is_rejected(
    part, old_xml, element, count, expected_message, tmp_path
):
    table = write_workbook(tmp_path / "a.xlsx", part, old_xml, element * count + old_xml)
    with pytest.raises(QulymphError, match=expected_message):
        read_table(table, COLUMNS)
