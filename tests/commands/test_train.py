"""How `train` reads and validates its cohort."""

import json

import numpy as np
import openpyxl
import pytest
from factories import run_expecting_error

from qulymph.data.cohort_table import CohortRow, normalise_labels, read_cohort_table
from qulymph.data.synthetic.rendering import save_slide
from qulymph.qupath.entries import ProjectEntry


@pytest.fixture
def table_path(tmp_path, pixels):
    """The path for a cohort table, beside a directory with one tissue and one blank slide."""
    (tmp_path / "s").mkdir()
    save_slide(tmp_path / "s/a.tif", pixels[300:600, 300:600])
    save_slide(tmp_path / "s/ü b.tif", np.full((300, 300, 3), 244, np.uint8))
    return tmp_path / "cohort.csv"


def build_workbook(*worksheet_rows):
    """Return a workbook with one additional worksheet for each list of rows."""
    workbook = openpyxl.Workbook()
    for rows in worksheet_rows:
        worksheet = workbook.create_sheet()
        for row in rows:
            worksheet.append(row)
    return workbook


def train_expecting_error(cohort_path):
    """Run `train` with the output directory `model` beside the cohort, and return its error."""
    return run_expecting_error("train", cohort_path, "--out", cohort_path.parent / "model")


@pytest.mark.parametrize(
    "text",
    [
        "file,diagnosis,case,mpp\ns/a.tif,FL,007,0.25\ns/ü b.tif,MCL,8,\n",
        "\ufeffFile;Diagnosis;Case;MPP\r\ns\\a.tif;FL;007;0,25\r\ns\\ü b.tif;MCL;8;\r\n;;;\r\n",
        "Our cohort, 2026\n\nmpp\tcase\t file \tdiagnosis\n"
        ".25\t007\ts/a.tif\tFL \n\n\t8\ts/ü b.tif\tMCL",
        "file, diagnosis, case, mpp, note\n"
        '"s/a.tif", FL, 007, "0,25", "x,\nnot b.svs"\ns/ü b.tif, MCL, 8\n',
        "sep=;\nFile name;Diagnosis:;Patient_ID;Pixel size (µm)\n"
        "s/a.tif;FL;007;0.25\ns/u\u0308 b.tif;MCL;8;NA",
    ],
)
def test_cohort_table_gives_same_rows_in_every_csv_dialect(table_path, text):
    table_path.write_bytes(text.encode())
    assert read_cohort_table(table_path) == [
        CohortRow(table_path.parent / "s/a.tif", "FL", "007", 0.25),
        CohortRow(table_path.parent / "s/ü b.tif", "MCL", "8", None),
    ]


def test_workbook_cells_are_read_as_displayed(table_path):
    rows = [
        ["Cohort"],
        [],
        [None, "File", "Diagnosis", "Case", "MPP"],
        [None, '"s\\a.tif"', "Réactif", 7, 0.25],
        [None, "s/ü b.tif", "MCL"],
    ]
    path = table_path.with_suffix(".xlsx")
    workbook = build_workbook([["Notes"]], rows)
    worksheet = workbook.worksheets[-1]
    worksheet["D4"].number_format = "000"
    worksheet.merge_cells("D4:D5")
    workbook.save(path)
    assert read_cohort_table(path) == [
        CohortRow(path.parent / "s/a.tif", "Réactif", "007", 0.25),
        CohortRow(path.parent / "s/ü b.tif", "MCL", "007", None),
    ]
    worksheet["D4"].number_format = '"H20-"00'
    worksheet["A1048576"].number_format = "0"
    workbook.save(path)
    assert read_cohort_table(path)[1].case == "H20-07"
    worksheet["E4"] = "=1/4"
    workbook.save(path)
    assert "formula with no value" in train_expecting_error(path)
    build_workbook(rows, rows).save(path)
    assert "several sheets" in train_expecting_error(path)


@pytest.mark.parametrize(
    ("suffix", "content", "expected_message"),
    [
        (".csv", "file,diagnosis,case\ns/a.tif,FL,007\ns/ü b.tif,FL,7", "earlier line has 007"),
        (".csv", "file,diagnosis,case\ns/a.tif,FL,2.02601E+11", "has rounded"),
        (".csv", "file,diagnosis,patient,case id\ns/a.tif,FL,1,2", "'patient' and 'case id'"),
        (".xlsx", "file,diagnosis", "cannot be read as a table"),
        (".xls", "", "save it as xlsx"),
    ],
)
def test_train_rejects_ambiguous_or_unreadable_table(table_path, suffix, content, expected_message):
    path = table_path.with_suffix(suffix)
    path.write_bytes(content.encode())
    assert expected_message in train_expecting_error(path)


def test_project_diagnoses_are_read_without_opening_slides(tmp_path, monkeypatch):
    monkeypatch.setattr(ProjectEntry, "open_slide", lambda *_, **__: pytest.fail("slide opened"))
    images = [{"entryID": index, "serverBuilder": {}, "metadata": {}} for index in range(100)]
    images[40]["metadata"] = {"Diagnosis": "FL"}
    (tmp_path / "project.qpproj").write_text(json.dumps({"images": images}))
    message = run_expecting_error("train", tmp_path, "--out", tmp_path / "model")
    assert "only the diagnosis FL" in message


def test_normalise_labels_merges_case_and_punctuation_variants():
    assert normalise_labels(["fl.", "FL", " ＦＬ", "Hodgkin  L"]) == ["FL", "FL", "FL", "Hodgkin L"]


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("s/a.tif,FL\ns/ü b.tif,fl", "only the diagnosis FL"),
        ("s/a.tif,FL\n,MCL", "line 3, has no file"),
        ("s/a.tif,FL\ns/missing.tif,MCL", "missing.tif, which does not exist"),
        ("s/a.tif,FL\ns/ü b.tif,", "line 3, has no diagnosis"),
        ("s/a.tif,FL\ns/../s/a.tif,MCL", "a second time"),
        ("s/a.tif,FL,40x", "mpp '40x'"),
        ("s/a.tif,FL,0", "mpp '0'"),
        ("s/a.tif,FL\ns/ü b.tif,#N/A", "line 3, has no diagnosis"),
        ('s/a.tif,"FL\ns/ü b.tif,MCL', "unclosed quote"),
        ("C:\\Slides\\a.tif,FL", "which does not exist"),
        ("s/a.tif,FL,0,25", "more cells than the header"),
        ("s/a.tif,FL\ns/ü b.tif,MCL", "no slide of MCL with a patch of 100 cells"),
        ("", "no slide with a diagnosis"),
    ],
)
def test_invalid_cohort_gives_one_error_line_and_no_model(table_path, rows, expected_message):
    table_path.write_text(f"file,diagnosis,mpp\n{rows}", encoding="utf-8")
    message = train_expecting_error(table_path)
    assert str(table_path) in message
    assert expected_message in message
    assert not (table_path.parent / "model").exists()


def test_train_and_demo_do_not_overwrite_user_files(table_path):
    table_path.write_text("file,diagnosis\ns/a.tif,FL\ns/ü b.tif,MCL", encoding="utf-8")
    slide_directory = table_path.parent / "s"
    assert "already exists" in run_expecting_error("train", table_path, "--out", slide_directory)
    assert "already exists" in run_expecting_error("demo", table_path.parent)
