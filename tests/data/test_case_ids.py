"""Two spellings of a case ID denote one patient, or raise an error."""

import csv

import pytest

import qulymph
from qulymph.data.case_ids import require_unambiguous_ids
from qulymph.pipeline.result import Result
from qulymph.reporting.tables import write_case_table, write_slide_table
from qulymph.training.samples import read_samples


def make_result(name, case):
    summary = {"subtype": "FL", "no_call": None, "probabilities": {"FL": 0.9, "MCL": 0.1}}
    return Result(name, summary=summary | {"warnings": ["Pale.", "Small."]}, case=case)


@pytest.mark.parametrize(
    "spellings",
    [
        [
            "P-01",
            "P_01",
            "p 01",
            "P01",
            "P\u201301",
            "P\u221201",
            "Ｐ-０１",
            " P - 01.",
            "P\u200b-01",
        ],
        ["7", "7.0", "7,00"],
        ["Müller", "MU\u0308LLER"],
        ["H20/123", "h20-123", "H 20.123"],
    ],
)
def test_spellings_of_one_id_are_unified(spellings):
    assert require_unambiguous_ids(spellings) == [spellings[0]] * len(spellings)


def test_thousands_separator_is_not_parsed_as_a_decimal_point():
    assert require_unambiguous_ids(["1", "1,000"]) == ["1", "1,000"]


def test_different_ids_stay_distinct():
    case_ids = [
        "1-11",
        "11-1",
        "1.1",
        "1.10",
        "P1",
        "P10",
        "P1a",
        "1P",
        "0",
        "",
        "+",
        "患者1",
        "患者2",
    ]
    assert require_unambiguous_ids(case_ids) == case_ids
    assert require_unambiguous_ids(["NA", "-", "Unknown"]) == [""] * 3


@pytest.mark.parametrize(
    "case_ids", [("P-01", "P1"), ("H20-123", "H20123"), ("Muller", "Müller"), ("#7", "7.0")]
)
def test_ambiguous_ids_are_an_error_in_a_cohort_and_give_no_call(case_ids, tmp_path):
    for case_id in case_ids:
        (tmp_path / "FL" / case_id).mkdir(parents=True)
        (tmp_path / "FL" / case_id / "a.tif").touch()
    table = tmp_path / "table.csv"
    rows = [f"FL/{case_id}/a.tif,FL,{case_id}" for case_id in case_ids]
    table.write_text("\n".join(["file,diagnosis,case", *rows]), "utf-8")
    with pytest.raises(qulymph.QulymphError, match="may be one patient"):
        read_samples(table, None)
    table.unlink()
    with pytest.raises(qulymph.QulymphError, match="may be one patient"):
        read_samples(tmp_path, None)
    (case,) = qulymph.case_results([make_result("a.tif", case_id) for case_id in case_ids])
    assert case.subtype is None
    assert all(case_id in case.no_call for case_id in case_ids)


def test_case_with_a_failed_or_outdated_slide_makes_no_call(tmp_path):
    results = [
        make_result("a.tif", "P-1"),
        Result("b.tif", error="damaged", case="p_1"),
        Result("c.tif", error="changed", case="P2", outdated=True),
        make_result("d.tif", "P3"),
    ]
    cases = qulymph.case_results(results)
    case_rows = [
        (case.case, case.slides, case.failed_slides, case.subtype, case.no_call) for case in cases
    ]
    assert case_rows == [
        ("P-1", 2, 1, None, "The case is incomplete: b.tif failed."),
        ("P2", 1, 1, None, "The case is incomplete: c.tif is outdated."),
        ("P3", 1, 0, "FL", None),
    ]
    write_slide_table(tmp_path / "results.csv", results)
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as table:
        rows = [(row["case"], row["status"], row["warnings"]) for row in csv.DictReader(table)]
    assert rows[:3] == [
        ("P-1", "analysed", "Pale. Small."),
        ("P-1", "failed", ""),
        ("P2", "outdated", ""),
    ]
    write_case_table(tmp_path, cases)
    assert (tmp_path / "cases.csv").exists()
    write_case_table(tmp_path, [])
    assert not (tmp_path / "cases.csv").exists()
