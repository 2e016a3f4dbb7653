"""A slide's results directory. Its summary marks it as complete and declares its format."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import msgspec

from qulymph.errors import QulymphError
from qulymph.filesystem import compute_digest, compute_file_digest, lock_directory
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.migrations import UNVERSIONED_RESULTS_FORMAT, matches_legacy_summary
from qulymph.storage.schemas import (
    DECODE_ERRORS,
    RESULTS_FORMAT,
    SummaryHeader,
    read_versioned_json,
)
from qulymph.storage.summary import SlideSummary

SUMMARY_FILE = "summary.json"
_CELL_FILE = re.compile(r"cells-\d{3,}\.geojson\.gz")


def read_summary(directory: Path) -> SlideSummary | None:
    """Return the summary in `directory`. A missing or damaged one gives None, to be rewritten."""
    try:
        summary = read_versioned_json(
            directory / SUMMARY_FILE,
            RESULTS_FORMAT,
            default_format=UNVERSIONED_RESULTS_FORMAT,
            subject=directory,
        )
        header = msgspec.convert(summary, SummaryHeader)
    except DECODE_ERRORS:
        return None
    return cast(SlideSummary, summary) if header.files else None


def _compute_summary_checksum(summary: SlideSummary) -> str:
    content = {key: value for key, value in summary.items() if key != "checksums"}
    return compute_digest(json.dumps(content, sort_keys=True))


def is_summary_intact(summary: SlideSummary) -> bool:
    """Return whether `summary` matches its own checksum."""
    checksums = summary.get("checksums")
    if not isinstance(checksums, dict):
        return False
    return checksums.get(SUMMARY_FILE) == _compute_summary_checksum(summary)


def read_current_summary(directory: Path, key: str) -> SlideSummary | None:
    """Return the summary in `directory`, if its results have `key` and every file is intact."""
    summary = read_summary(directory)
    if not summary or summary["made_by"]["key"] != key or not is_summary_intact(summary):
        return None
    try:
        checksums = {name: compute_file_digest(directory / name) for name in summary["files"]}
    except OSError:
        return None
    return summary if checksums.items() <= summary["checksums"].items() else None


def is_from_other_slide(summary: SlideSummary | None, source: Mapping[str, Any]) -> bool:
    """Return whether `summary` is of a file that differs from `source` in location and content."""
    if not summary:
        return False
    stored_source = summary["made_by"].get("source")
    if stored_source is None:
        return not matches_legacy_summary(summary, source["name"])
    return all(stored_source.get(key) != source[key] for key in ("location", "content"))


def require_same_slide(
    directory: Path, source: Mapping[str, Any], store: CorrectionStore | None
) -> None:
    """Raise an error if `directory` holds the results of another image with the same file stem.

    `store` recognises a de-identified copy of a slide that has corrections.
    """
    summary = read_summary(directory)
    if not summary or not is_from_other_slide(summary, source):
        return
    stored_source = summary["made_by"].get("source")
    identity = stored_source.get("slide") if stored_source else None
    if store and identity and store.resolve_alias(identity) == store.resolve_alias(source["slide"]):
        return
    raise QulymphError(
        f"{directory} holds the results of another slide, {summary['slide']}, whose name has the "
        f"same stem as {source['name']}; give another --out, or delete that directory, which "
        "holds no corrections."
    )


def _replace_files(staging_directory: Path, directory: Path) -> None:
    """Move the old files out and the new ones in; a failure rolls back both.

    The summary leaves first and arrives last, so it never marks incomplete results as complete.
    """
    new_files = sorted(staging_directory.iterdir(), key=lambda file: file.name == SUMMARY_FILE)
    new_names = {file.name for file in new_files}
    old_files = [
        file
        for file in sorted(directory.iterdir(), key=lambda file: file.name != SUMMARY_FILE)
        if file.name in new_names or _CELL_FILE.fullmatch(file.name)
    ]
    backup_directory = staging_directory / "previous"
    backup_directory.mkdir()
    with ExitStack() as rollback:
        for file in old_files:
            backup_file = file.rename(backup_directory / file.name)
            rollback.callback(backup_file.rename, file)
        for file in new_files:
            published_file = file.rename(directory / file.name)
            rollback.callback(published_file.unlink)
        rollback.pop_all()


def publish_results(
    staging_directory: Path,
    directory: Path,
    summary: SlideSummary,
    validate: Callable[[], None] | None = None,
) -> None:
    """Add checksums to `summary`, and move it and the staged files into `directory`.

    Unrelated files in `directory` stay. `validate` runs under the lock, before any replacement.
    """
    checksums = {name: compute_file_digest(staging_directory / name) for name in summary["files"]}
    summary["checksums"] = checksums | {SUMMARY_FILE: _compute_summary_checksum(summary)}
    text = json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False)
    (staging_directory / SUMMARY_FILE).write_text(text, encoding="utf-8")
    # Without the lock, two runs with different models could each leave some of their files.
    with lock_directory(directory.parent):
        if validate:
            validate()
        directory.mkdir(exist_ok=True)
        _replace_files(staging_directory, directory)
