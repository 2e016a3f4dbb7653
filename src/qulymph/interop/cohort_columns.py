"""What the cohort table or the project states about each slide of a workspace."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from qulymph.data.cohort_table import CohortRow, normalise_labels
from qulymph.errors import QulymphError
from qulymph.workspace.base import Workspace

_STANDARD_COLUMNS = "case", "diagnosis", "site"
_ALL_COLUMNS = "all"
logger = logging.getLogger(__name__)


def _select_column_names(
    available_names: Collection[str], requested_names: Sequence[str]
) -> list[str]:
    """Return the standard and the requested columns. Others may hold patient identifiers."""
    available_keys = {_ALL_COLUMNS, *(name.casefold() for name in available_names)}
    for name in requested_names:
        if name.casefold() not in available_keys:
            raise QulymphError(
                f"The cohort has no column '{name}'; choose from {', '.join(available_names)}."
            )
    selected_keys = {*_STANDARD_COLUMNS, *(name.casefold() for name in requested_names)}
    if _ALL_COLUMNS in selected_keys:
        return list(available_names)
    if omitted_names := [name for name in available_names if name.casefold() not in selected_keys]:
        logger.warning(
            "The export omits the cohort's columns %s; give --column NAME to include one.",
            ", ".join(f"'{name}'" for name in omitted_names),
        )
    return [name for name in available_names if name not in omitted_names]


def collect_cohort_columns(
    workspace: Workspace, rows: list[CohortRow], requested_names: Sequence[str] = ()
) -> list[dict[str, str | None]]:
    """Return the same columns for each of `workspace.slides`; None for a missing value.

    The columns are case, diagnosis, site and `requested_names`, in which "all" selects every
    column. `rows` describes the slide files. The other columns of a project are its images'
    metadata, except the results that qulymph stores there.
    """
    rows_by_file = {row.file: row for row in rows}
    records = []
    for slide in workspace.slides:
        if isinstance(slide.source, Path):
            row = rows_by_file[slide.source]
            record = {name: getattr(row, name) for name in _STANDARD_COLUMNS}
            other_columns = row.other_columns
        else:
            record = {name: slide.source.get_metadata_value(name) for name in _STANDARD_COLUMNS}
            other_columns = {
                key: value
                for key, value in slide.source.metadata.items()
                if key.strip().casefold() not in record and not key.startswith("qulymph ")
            }
        records.append(record | dict(other_columns))
    available_names = dict.fromkeys(name for record in records for name in record)
    names = _select_column_names(available_names, requested_names)
    columns = {name: [record.get(name, "") for record in records] for name in names}
    # Two spellings of one case would be split between a user's training and test sets.
    columns |= {name: normalise_labels(columns[name]) for name in _STANDARD_COLUMNS}
    return [
        {name: values[index] or None for name, values in columns.items()}
        for index in range(len(records))
    ]
