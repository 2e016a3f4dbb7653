"""Matching the rows of a cohort table to the images of a project."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from qulymph.data.case_ids import describe_rounded_id, is_rounded_id
from qulymph.data.cohort_problems import format_names
from qulymph.data.cohort_table import parse_mpp, remove_placeholders
from qulymph.data.tables import MissingHeaderError, Records, read_table
from qulymph.errors import QulymphError

_VALUE_COLUMNS = "diagnosis", "case", "mpp", "site"


class ImportTarget(NamedTuple):
    """A project image that a row can name."""

    entry_id: str
    name: str
    path: Path | None


def _split_path(text: str) -> tuple[str, ...]:
    """Return the components of a path from any platform, without letter case or Unicode form."""
    normalized = unicodedata.normalize("NFC", text.strip('"').replace("\\", "/")).casefold()
    return PurePosixPath(normalized).parts or ("",)


def _count_common_suffix(first: Sequence[str], second: Sequence[str]) -> int:
    count = 0
    while count < min(len(first), len(second)) and first[-1 - count] == second[-1 - count]:
        count += 1
    return count


class _TargetIndex:
    """Finds images by file name or image name, with or without the extension."""

    def __init__(self, targets: Sequence[ImportTarget]) -> None:
        self._by_name: dict[str, list[ImportTarget]] = defaultdict(list)
        self._by_stem: dict[str, list[ImportTarget]] = defaultdict(list)
        self._by_name_parts: dict[tuple[str, ...], list[ImportTarget]] = defaultdict(list)
        for target in targets:
            names = {_split_path(str(target.path or ""))[-1]}
            name_parts = _split_path(target.name)
            if len(name_parts) == 1:
                names.update(name_parts)
            else:  # An accession number such as H123/26 is no path, so it must match entirely.
                self._by_name_parts[name_parts].append(target)
            for name in names:
                self._by_name[name].append(target)
            for stem in {PurePosixPath(name).stem for name in names}:
                self._by_stem[stem].append(target)

    def find_targets(self, text: str) -> list[ImportTarget]:
        """Return the images so named whose directories agree most with those in `text`."""
        parts = _split_path(text)
        if parts in self._by_name_parts:
            return self._by_name_parts[parts]
        *directories, name = parts
        candidates = self._by_name.get(name) or self._by_stem.get(name, [])
        scores = [
            _count_common_suffix(directories, _split_path(str(target.path))[:-1])
            for target in candidates
        ]
        return [
            target for target, score in zip(candidates, scores, strict=True) if score == max(scores)
        ]


def _read_records(table: Path) -> Records:
    """Return the rows below a header that has the file and at least one value column."""
    for column in _VALUE_COLUMNS:
        with suppress(MissingHeaderError):
            return remove_placeholders(read_table(table, ("file", column)))
    raise QulymphError(
        f"{table} has no header with the column file and one of diagnosis, case, site or pixel "
        "size; add a first row with those names."
    )


def _parse_values(record: dict[str, str], location: str, problems: list[str]) -> dict[str, str]:
    """Return the valid values of a row, and append the others to `problems`."""
    values = {column: record[column] for column in _VALUE_COLUMNS if column in record}
    if is_rounded_id(values.get("case", "")):
        problems.append(describe_rounded_id(values.pop("case"), location))
    if mpp_text := values.pop("mpp", ""):
        try:
            values["mpp"] = str(parse_mpp(mpp_text, location))
        except QulymphError as error:
            problems.append(str(error))
    return values


def match_cohort_table(
    table: Path, targets: Sequence[ImportTarget]
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return the non-empty values of `table` by entry ID and column, and every problem.

    A value with a problem is omitted. The files that the table names need not exist.
    """
    index = _TargetIndex(targets)
    candidates: dict[tuple[ImportTarget, str], dict[str, int]] = defaultdict(dict)
    problems: list[str] = []
    unknown_names = []
    matched_targets = set()
    for line_number, record in _read_records(table):
        location = f"Line {line_number}"
        if "file" not in record:
            problems.append(f"{location} names no image.")
            continue
        matches = index.find_targets(record["file"])
        if not matches:
            unknown_names.append(record["file"])
        elif len({target.path for target in matches}) > 1:  # The series of one file share a row.
            problems.append(
                f"{location} names {record['file']}, which matches {len(matches)} images; "
                "give its directory and extension too."
            )
        else:
            matched_targets.update(matches)
            for column, value in _parse_values(record, location, problems).items():
                for target in matches:
                    candidates[target, column].setdefault(value, line_number)
    values_by_entry: dict[str, dict[str, str]] = defaultdict(dict)
    for (target, column), lines_by_value in candidates.items():
        if len(lines_by_value) == 1:
            (values_by_entry[target.entry_id][column],) = lines_by_value
        else:
            sources = " and ".join(f"{text} (line {line})" for text, line in lines_by_value.items())
            problems.append(f"{target.name} has the {column} {sources}; keep one row.")
    if unknown_names:
        problems.append(f"Not in the project: {format_names(unknown_names)}.")
    if unlisted_names := [target.name for target in targets if target not in matched_targets]:
        problems.append(f"No row for: {format_names(unlisted_names)}.")
    return dict(values_by_entry), problems
