"""Keeping results.csv and cases.csv current when only some of their slides are analysed again.

A manifest in the workspace's state directory lists the slides that the tables cover.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from qulymph.data.targets import get_results_directory
from qulymph.errors import QulymphError
from qulymph.filesystem import lock_directory, remove_file, write_atomically
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.provenance import is_summary_current
from qulymph.pipeline.result import Result
from qulymph.qupath.entries import ProjectEntry, read_entries
from qulymph.reporting.tables import (
    CASE_TABLE_FILE,
    SLIDE_TABLE_FILE,
    case_results,
    write_case_table,
    write_slide_table,
)
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.results import SUMMARY_FILE, read_summary
from qulymph.storage.settings import get_state_directory
from qulymph.subtyping.prediction import CaseResult

_MANIFEST_FILE = "tables.json"


@dataclass
class _SlideRecord:
    """What the tables need besides a slide's summary. The field names are the manifest's keys."""

    name: str
    case: str = ""
    error: str | None = None
    """The error of the slide's latest analysis."""
    in_batch: bool = False
    """Whether results.csv lists the slide."""


def _read_manifest(workspace_directory: Path) -> dict[str, _SlideRecord]:
    """Return the records by slide path or entry ID; empty if the manifest is missing or corrupt."""
    try:
        path = get_state_directory(workspace_directory) / _MANIFEST_FILE
        stored = json.loads(path.read_bytes())
        return {slide_id: _SlideRecord(**record) for slide_id, record in stored.items()}
    except OSError, ValueError, TypeError, AttributeError:
        return {}


def _write_manifest(workspace_directory: Path, records: dict[str, _SlideRecord]) -> None:
    stored = {slide_id: asdict(record) for slide_id, record in records.items()}
    path = get_state_directory(workspace_directory) / _MANIFEST_FILE
    write_atomically(path, json.dumps(stored).encode())


def _load_result(
    record: _SlideRecord,
    source: ProjectEntry | Path,
    results_directory: Path,
    pipeline: Pipeline,
    corrections: CorrectionStore | None,
) -> Result:
    """Return the stored result of a slide that this run did not analyse."""
    if record.error:
        return Result(record.name, error=record.error, case=record.case)
    with suppress(QulymphError):
        summary = read_summary(results_directory)
        if summary and is_summary_current(summary, source, pipeline, corrections):
            return Result(record.name, results_directory, summary, skipped=True, case=record.case)
    error = (
        f"{record.name} was analysed with another model, file, version or corrections; "
        "analyse it again."
    )
    return Result(record.name, error=error, case=record.case, outdated=True)


def _write_tables(
    directory: Path,
    records: dict[str, _SlideRecord],
    results: dict[str, Result],
    pipeline: Pipeline,
) -> list[CaseResult]:
    """Rewrite or remove each table, even if that fails for the other, and return the cases."""
    batch_results = [results[slide_id] for slide_id, record in records.items() if record.in_batch]
    cases = case_results(list(results.values())) if pipeline.predicts_subtypes else []
    try:
        write_case_table(directory, cases)
    finally:
        if batch_results:
            write_slide_table(directory / SLIDE_TABLE_FILE, batch_results)
        else:
            remove_file(directory / SLIDE_TABLE_FILE)
    return cases


def remove_tables(directory: Path) -> None:
    """Remove both tables before an analysis, so that an interrupted run leaves none outdated."""
    remove_file(directory / SLIDE_TABLE_FILE)
    remove_file(directory / CASE_TABLE_FILE)


def invalidate_directory_tables(output_directory: Path, files: list[Path], is_batch: bool) -> None:
    """Remove the tables that `write_directory_tables` will replace for the slide `files`."""
    if is_batch or _read_manifest(output_directory).keys() & {
        str(path.resolve()) for path in files
    }:
        remove_tables(output_directory)


def _update_moved_slides(records: dict[str, _SlideRecord], results: dict[str, Result]) -> None:
    """Re-key each successful record whose file no longer exists to the result with its name."""
    missing_ids = {
        record.name: slide_id
        for slide_id, record in records.items()
        if not record.error and not Path(slide_id).exists()
    }
    # A different slide with the same name would have been rejected, and so has an error.
    for slide_id, result in results.items():
        if slide_id not in records and result.name in missing_ids and not result.error:
            records[slide_id] = records.pop(missing_ids[result.name])


def write_directory_tables(
    output_directory: Path,
    pipeline: Pipeline,
    corrections: CorrectionStore | None,
    results: Mapping[Path, Result],
    is_batch: bool,
) -> None:
    """Update the tables in `output_directory` with `results`, which are keyed by slide path.

    A batch replaces the set of slides that the tables list. Any other run updates the rows of
    slides that are already listed.
    """
    new_results = {str(path.resolve()): result for path, result in results.items()}
    if not is_batch and not _read_manifest(output_directory):
        # Tables from before 0.5 have no manifest, and may list a slide that has now changed.
        if not all(result.skipped or result.error for result in results.values()):
            remove_tables(output_directory)
        return
    with lock_directory(get_state_directory(output_directory)):
        if is_batch:
            records = {
                slide_id: _SlideRecord(result.name, result.case, in_batch=True)
                for slide_id, result in new_results.items()
            }
        else:
            records = _read_manifest(output_directory)
            _update_moved_slides(records, new_results)
        if records.keys().isdisjoint(new_results):
            return
        all_results = {}
        for slide_id, record in records.items():
            if slide_id in new_results:
                record.error = new_results[slide_id].error
                all_results[slide_id] = replace(new_results[slide_id], case=record.case)
            else:
                slide_path = Path(slide_id)
                results_directory = get_results_directory(output_directory, slide_path)
                all_results[slide_id] = _load_result(
                    record, slide_path, results_directory, pipeline, corrections
                )
        _write_manifest(output_directory, records)
        _write_tables(output_directory, records, all_results, pipeline)


def write_project_tables(
    project_path: Path,
    pipeline: Pipeline,
    corrections: CorrectionStore | None,
    results: Mapping[str, Result],
    is_batch: bool = False,
) -> list[CaseResult]:
    """Update a project's tables with `results`, which are keyed by entry ID, and return its cases.

    results.csv lists the latest batch. cases.csv covers every image that was analysed or failed.
    A result with neither summary nor error stands for a success whose summary is on disk.
    """
    project_directory = project_path.parent
    previous_records = _read_manifest(project_directory)
    records = {}
    all_results = {}
    for entry in read_entries(project_path):
        entry_id = entry.entry_id
        results_directory = entry.get_results_directory(project_path)
        result = results.get(entry_id)
        previous = previous_records.get(entry_id, _SlideRecord(""))
        record = _SlideRecord(
            name=entry.name,
            case=entry.get_metadata_value("case"),
            error=result.error if result else previous.error,
            in_batch=result is not None if is_batch else previous.in_batch,
        )
        if result and result.summary:
            all_results[entry_id] = replace(result, case=record.case)
        elif (
            record.error
            or record.in_batch
            or (record.case and (results_directory / SUMMARY_FILE).exists())
        ):
            all_results[entry_id] = _load_result(
                record, entry, results_directory, pipeline, corrections
            )
        else:
            continue
        records[entry_id] = record
    if records or previous_records:
        _write_manifest(project_directory, records)
    return _write_tables(get_state_directory(project_directory), records, all_results, pipeline)
