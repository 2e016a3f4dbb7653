"""The CSV tables, with one row per slide, per case and per follicle."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from qulymph.data.case_ids import describe_ambiguity, find_ambiguous_ids, unify_case_ids
from qulymph.filesystem import remove_file, write_atomically
from qulymph.pipeline.result import Result
from qulymph.storage.summary import SlideSummary
from qulymph.subtyping.no_call import NoCall
from qulymph.subtyping.prediction import CaseResult, SlideOutcome, aggregate_case

SLIDE_TABLE_FILE = "results.csv"
CASE_TABLE_FILE = "cases.csv"
_SUMMARY_COLUMNS = "cells", "tissue_mm2", "subtype", "no_call"
_ARCHITECTURE_COLUMNS = (
    "follicles",
    "cut_follicles",
    "follicles_per_mm2",
    "follicular_share",
    "diffuse_share",
    "large_cells_per_field",
)
_FOLLICLE_COLUMNS = "number", "class", "x", "y", "cut", "counted"
_FOLLICLE_MEASUREMENTS_BY_COLUMN = {
    "area_um2": "Area µm^2",
    "diameter_um": "Diameter µm",
    "mantle_thickness_um": "Mantle thickness µm",
    "mantle_completeness_percent": "Mantle completeness %",
    "polarity": "Polarity",
    "large_cells_per_field": "Large cells per field",
}
_FIELD_KEYS_BY_COLUMN = {"field_area_mm2": "area_mm2", "field_cells": "cells"}


def _get_status(result: Result) -> str:
    if result.error:
        return "outdated" if result.outdated else "failed"
    return "current" if result.skipped else "analysed"


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def write_csv(path: Path, rows: list[dict[str, Any]], first_columns: Sequence[str] = ()) -> None:
    """Write `rows` atomically, with columns in order of first appearance and `error` last.

    `first_columns` are written even if there is no row.
    """
    columns = list(dict.fromkeys([*first_columns, *(column for row in rows for column in row)]))
    columns.sort(key=lambda column: column == "error")
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _escape_formula(value) for column, value in row.items()})
    write_atomically(path, text.getvalue().encode("utf-8-sig", "replace"))


def build_probability_columns(probabilities: dict[str, float]) -> dict[str, float]:
    """Return `probabilities` keyed by column name, `p_` followed by the class name."""
    return {f"p_{name}": probability for name, probability in probabilities.items()}


def write_follicle_table(path: Path, summary: SlideSummary) -> None:
    """Write one CSV row for each follicle of `summary`. An undefined measurement is empty."""
    count_columns = {f"count_{name}": name for name in summary["cell_types"]}
    columns_by_key = {
        "measurements": _FOLLICLE_MEASUREMENTS_BY_COLUMN,
        "field": _FIELD_KEYS_BY_COLUMN,
        "cell_types": count_columns,
    }
    follicles: Sequence[Mapping[str, Any]] = summary["follicles"]
    rows = []
    for follicle in follicles:
        row = {column: follicle[column] for column in _FOLLICLE_COLUMNS}
        for key, columns in columns_by_key.items():
            row |= {column: follicle[key].get(name) for column, name in columns.items()}
        rows.append(row)
    write_csv(path, rows, [*_FOLLICLE_COLUMNS, *chain(*columns_by_key.values())])


def _build_architecture_columns(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the follicle columns, which are empty for a failed slide or an older result."""
    architecture = summary.get("architecture", {})
    columns = {column: architecture.get(column) for column in _ARCHITECTURE_COLUMNS}
    reference = summary.get("lymphocyte_reference", {})
    area_um2 = reference["area_um2"] if reference.get("measured") else None
    return columns | {"lymphocyte_area_um2": area_um2}


def write_slide_table(path: Path, results: list[Result]) -> None:
    """Write one CSV row for each of `results`."""
    case_ids = unify_case_ids([result.case for result in results])
    rows = []
    for result, case_id in zip(results, case_ids, strict=True):
        summary: Mapping[str, Any] = result.summary or {}
        rows.append(
            {
                "slide": result.name,
                "status": _get_status(result),
                **{column: summary.get(column, "") for column in _SUMMARY_COLUMNS},
                **build_probability_columns(summary.get("probabilities", {})),
                "case": case_id,
                "warnings": " ".join(summary.get("warnings", [])),
                "model_notes": " ".join(summary.get("model_notes", [])),
                **_build_architecture_columns(summary),
                "error": result.error or "",
            }
        )
    write_csv(path, rows)


def _summarise_case(case_id: str, results: list[Result], ambiguous_ids: list[str]) -> CaseResult:
    """Aggregate the slides of one case.

    An incomplete case gets no call, since the missing slide may determine the diagnosis.
    """
    predictions = [
        SlideOutcome(summary["probabilities"], NoCall.from_message(summary["no_call"]))
        for result in results
        if (summary := result.summary) and not result.error
    ]
    failures = [result for result in results if result.error]
    notes = [
        f"{result.name}: {note}"
        for result in results
        if result.summary and not result.error
        for note in result.summary.get("model_notes", [])
    ]
    case = replace(
        aggregate_case(case_id, predictions),
        slides=len(results),
        failed_slides=len(failures),
        model_notes=" ".join(notes),
    )
    reasons = []
    if ambiguous_ids:
        reasons.append(describe_ambiguity(ambiguous_ids))
    if failures:
        states = [
            f"{result.name} is outdated" if result.outdated else f"{result.name} failed"
            for result in failures
        ]
        reasons.append(f"The case is incomplete: {', '.join(states)}.")
    if reasons:
        return replace(case, subtype=None, no_call=" ".join(reasons))
    return case


def _has_subtype_result(result: Result) -> bool:
    return result.summary is not None and "subtype" in result.summary


def case_results(results: list[Result]) -> list[CaseResult]:
    """Aggregate slide `results` into one result per case ID.

    Slides without a case ID are skipped. Returns an empty list if no subtype model was used.
    """
    if any(result.summary for result in results) and not any(map(_has_subtype_result, results)):
        return []
    case_ids = unify_case_ids([result.case for result in results])
    ambiguous_groups = find_ambiguous_ids(case_ids)
    results_by_case: dict[str, list[Result]] = {}
    for result, case_id in zip(results, case_ids, strict=True):
        if case_id and (result.error or _has_subtype_result(result)):
            group_id = ambiguous_groups.get(case_id, [case_id])[0]
            results_by_case.setdefault(group_id, []).append(result)
    return [
        _summarise_case(case_id, slide_results, ambiguous_groups.get(case_id, []))
        for case_id, slide_results in results_by_case.items()
    ]


def build_case_row(case: CaseResult) -> dict[str, Any]:
    """Return the row of cases.csv for `case`; the field names of `CaseResult` are its columns."""
    row = {column: value for column, value in vars(case).items() if column != "probabilities"}
    return row | build_probability_columns(case.probabilities)


def write_case_table(output_directory: Path, cases: list[CaseResult]) -> None:
    """Write cases.csv; if `cases` is empty, remove it, so that no other model's results remain."""
    path = output_directory / CASE_TABLE_FILE
    if cases:
        write_csv(path, [build_case_row(case) for case in cases])
    else:
        remove_file(path)
