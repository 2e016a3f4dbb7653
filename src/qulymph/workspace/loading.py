"""Chooses the workspace implementation for the targets that a user names."""

from pathlib import Path

from qulymph.config import DEFAULT_RESULTS_DIRECTORY
from qulymph.data.cohort_table import CohortRow
from qulymph.data.targets import Targets, resolve_targets
from qulymph.errors import QulymphError
from qulymph.qupath.entries import read_entries
from qulymph.workspace.base import Workspace
from qulymph.workspace.directory import DirectoryWorkspace
from qulymph.workspace.project import ClosedProjectWorkspace


def open_workspace(
    targets: Targets,
    results: str | Path = DEFAULT_RESULTS_DIRECTORY,
    mpp_override: float | None = None,
) -> Workspace:
    """Return the workspace of one closed project, or of slide files with results in `results`."""
    return open_resolved_workspace(*resolve_targets(targets), results, mpp_override)


def open_resolved_workspace(
    rows: list[CohortRow],
    project_paths: list[Path],
    results: str | Path,
    mpp_override: float | None,
) -> Workspace:
    """Return the result of `open_workspace`, given the output of `resolve_targets`."""
    if not project_paths:
        directory = Path(results)
        if directory != Path(DEFAULT_RESULTS_DIRECTORY) and not directory.is_dir():
            raise QulymphError(f"{results} does not exist; give the --out of 'annotate'.")
        return DirectoryWorkspace.from_rows(directory, rows, mpp_override)
    if rows or len(project_paths) > 1:
        raise QulymphError("Corrections belong to one project; give it alone.")
    (project_path,) = project_paths
    entries = read_entries(project_path)
    return ClosedProjectWorkspace.from_entries(project_path, entries, mpp_override)
