"""Detection of workspaces from 0.5 or earlier, in which "no model" means those releases' defaults.

Those releases did not record their defaults, and analysing a slide again replaces the evidence of
its age. The first detection therefore leaves a marker file.
"""

from contextlib import suppress
from pathlib import Path

from qulymph.cells.rule_based import CellRules
from qulymph.errors import QulymphError
from qulymph.filesystem import write_atomically
from qulymph.storage.corrections import has_legacy_corrections
from qulymph.storage.results import SUMMARY_FILE, read_summary

_MARKER_FILE = "legacy-defaults.txt"
_MARKER_TEXT = (
    "qulymph 0.5 or earlier analysed or corrected slides here. Without a model, its segmenter and\n"
    "cell types apply until you run 'qulymph retrain --upgrade'.\n"
)
_RESULTS_PATTERNS = "data/*/qulymph", "data/*/qulymph/selection", "*"
"""The results directories of a project's images, of their selections, and of slide files."""


def _has_legacy_results(workspace_directory: Path) -> bool | None:
    """Return whether the first readable summary is from the legacy defaults; None without one."""
    for pattern in _RESULTS_PATTERNS:
        for path in sorted(workspace_directory.glob(f"{pattern}/{SUMMARY_FILE}")):
            with suppress(QulymphError):  # Analysing that slide reports its newer format.
                if summary := read_summary(path.parent):
                    provenance = summary["made_by"]
                    rules = provenance["settings"].get("cell_rules")
                    return not rules or (rules == CellRules.ABSOLUTE and not provenance["model"])
    return None


def detect_legacy_workspace(state_directory: Path, corrections_directory: Path) -> bool:
    """Return whether 0.5 or earlier first used the workspace that contains `state_directory`."""
    marker_path = state_directory / _MARKER_FILE
    if marker_path.exists():
        return True
    is_legacy = _has_legacy_results(state_directory.parent)
    if is_legacy is None:
        is_legacy = has_legacy_corrections(corrections_directory)
    if is_legacy:
        with suppress(QulymphError):  # In a read-only workspace, the evidence remains.
            write_atomically(marker_path, _MARKER_TEXT.encode())
    return is_legacy
