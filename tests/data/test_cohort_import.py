"""Matching a spreadsheet's rows to a project's images."""

from pathlib import Path

import pytest
from openpyxl import Workbook

from qulymph.data.cohort_import import ImportTarget, match_cohort_table
from qulymph.data.cohort_table import read_cohort_table
from qulymph.errors import QulymphError

TARGETS = [
    ImportTarget("1", "a.svs", Path("/slides/FL/a.svs")),
    ImportTarget("2", "a.svs", Path("/slides/CLL/a.svs")),
    ImportTarget("3", "Renamed", Path("/slides/Müller 2.1.tif")),
    ImportTarget("4", "m.vsi - 20x", Path("/slides/m.vsi")),
    ImportTarget("5", "m.vsi - 40x", Path("/slides/m.vsi")),
]


def match_text(tmp_path, text, encoding="utf-8"):
    table = tmp_path / "table.csv"
    table.write_text(text, encoding)
    return match_cohort_table(table, TARGETS)


@pytest.mark.parametrize(
    ("name", "expected_ids"),
    [
        ("FL/a.svs", ["1"]),
        ("D:\\Scans\\cll\\A.SVS", ["2"]),
        ("CLL/a", ["2"]),
        ("renamed", ["3"]),
        ("Mu\u0308ller 2.1.tif", ["3"]),
        ("Müller 2.1", ["3"]),
        ("m.vsi", ["4", "5"]),
        ("m.vsi - 40x", ["5"]),
        ("a.svs", []),
        ("b.svs", []),
    ],
)
def test_row_matches_by_path_file_name_or_image_name(tmp_path, name, expected_ids):
    values, _ = match_text(tmp_path, f"file,diagnosis\n{name},FL")
    assert values == {entry_id: {"diagnosis": "FL"} for entry_id in expected_ids}


def test_image_name_with_a_slash_matches_only_entirely(tmp_path):
    targets = [
        ImportTarget("1", "H101/25", Path("/slides/a.svs")),
        ImportTarget("2", "H102/26", Path("/slides/b.svs")),
        ImportTarget("3", "H103/26", Path("/slides/c.svs")),
    ]
    table = tmp_path / "table.csv"
    table.write_text("file,diagnosis\nH999/25,MCL\nh102/26,FL\nH103/26,CLL")
    values, problems = match_cohort_table(table, targets)
    assert values == {"2": {"diagnosis": "FL"}, "3": {"diagnosis": "CLL"}}
    assert problems == ["Not in the project: H999/25.", "No row for: H101/25."]


def test_european_export_with_other_headings_is_read(tmp_path):
    text = "Cohort 2026\n\nImage;Patient ID;Pixel size (µm);Site\nMüller 2.1;007;0,25;NA\n"
    values, _ = match_text(tmp_path, text, "cp1252")
    assert values == {"3": {"case": "007", "mpp": "0.25", "site": "NA"}}


def test_blank_and_placeholder_cells_give_no_value(tmp_path):
    workbook = Workbook()
    for row in ["Slide", "File name", "Diagnosis", "Case"], [1, "FL/a.svs", "#N/A", 7], [2, "m"]:
        workbook.active.append(row)
    workbook.save(tmp_path / "table.xlsx")
    assert match_cohort_table(tmp_path / "table.xlsx", TARGETS)[0] == {"1": {"case": "7"}}


def test_every_problem_is_listed_and_the_valid_values_are_kept(tmp_path):
    rows = "FL/a.svs,FL,2.02601E+11,40x\na.svs,FL\nb.svs,FL\n,FL\nRenamed,FL,1\nRenamed,MCL,1"
    values, problems = match_text(tmp_path, f"file,diagnosis,case,mpp\n{rows}")
    assert values == {"1": {"diagnosis": "FL"}, "3": {"case": "1"}}
    expected_parts = [
        "Line 2 has the case 2.02601E+11",
        "Line 2 has the mpp '40x'",
        "Line 3 names a.svs, which matches 2 images",
        "Line 5 names no image",
        "FL (line 6) and MCL (line 7)",
        "Not in the project: b.svs",
        "No row for: a.svs, m.vsi - 20x, m.vsi - 40x",
    ]
    for problem, expected_part in zip(problems, expected_parts, strict=True):
        assert expected_part in problem


def test_table_without_a_header_names_the_columns(tmp_path):
    with pytest.raises(QulymphError, match="the column file and one of diagnosis"):
        match_text(tmp_path, "a.svs,FL")


def test_cohort_table_of_a_command_lists_every_invalid_row(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.tif").touch()
    table = tmp_path / "cohort.csv"
    table.write_text("file,diagnosis,case\nx.tif,FL\na.tif,\nb.tif,FL,H-01\nc.tif,FL,H-1")
    with pytest.raises(QulymphError, match=r"line 2, names.*\n.*line 3, has no.*\n.*H-01 and H-1"):
        read_cohort_table(table)
