"""The `corrections` command, which lists, imports, withdraws, exports and merges corrections."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qulymph.errors import QulymphError
from qulymph.storage.corrections import AreaLabel, Correction, CorrectionStore
from qulymph.storage.settings import load_corrections
from qulymph.workspace.area_files import import_area_file
from qulymph.workspace.conflicts import find_conflicts
from qulymph.workspace.loading import open_workspace


@dataclass(frozen=True)
class CorrectionList:
    """The state of a correction store after the command."""

    active: list[Correction]
    """Those of cells."""
    merged_count: int
    conflicts: list[tuple[Correction, Correction]]
    """A local and a merged correction that disagree about a cell or area. The later one applies."""
    areas: list[AreaLabel]
    """The active area corrections."""
    imported_count: int
    """The number of area corrections that the GeoJSON file added."""


def _open_store(target: Path) -> CorrectionStore:
    """Return the store of a project, a results directory or an exported file."""
    if not target.exists():
        raise QulymphError(f"{target} does not exist; check its name.")
    if target.is_dir():
        target = next(target.glob("*.qpproj"), target)
    if target.suffix.lower() == ".qpproj":
        workspace = open_workspace(target)
        # A project's saved images may have edits that are not in its store yet.
        with workspace.lock_and_collect_edits():
            target = workspace.directory
    return load_corrections(target) if target.is_dir() else CorrectionStore(target)


def _resolve_id_prefix(store: CorrectionStore, prefix: str) -> str:
    ids = [correction.id for correction in store.list_all() if correction.id.startswith(prefix)]
    if len(ids) != 1:
        raise QulymphError(f"{len(ids)} corrections have the id '{prefix}'; list them.")
    return ids[0]


def _import_areas(store: CorrectionStore, target: Path, slide_path: Path, path: Path) -> int:
    if not target.is_dir() or any(target.glob("*.qpproj")):
        raise QulymphError(
            f"--areas needs the --out of 'annotate', not {target}; in a project, draw the "
            "areas in QuPath."
        )
    workspace = open_workspace(slide_path, target)
    if workspace.project_path or len(workspace.slides) != 1:
        raise QulymphError(f"--slide takes the one slide that {path} belongs to, not {slide_path}.")
    return import_area_file(store, workspace.slides[0], path)


def corrections(
    target: str | Path,
    *,
    merge: str | Path | None = None,
    areas: str | Path | None = None,
    slide: str | Path | None = None,
    withdraw: Sequence[str] = (),
    export: str | Path | None = None,
) -> CorrectionList:
    """Return the corrections of `target`, after merging, importing, withdrawing and exporting.

    `target` is a closed project or a results directory. `merge` is another of either, or an
    exported file. `areas` is a GeoJSON file whose classified annotations correct the compartments
    of `slide`. `withdraw` takes IDs or unique prefixes of IDs. `export` is a new JSON file.
    """
    if bool(areas) != bool(slide):
        raise QulymphError("--areas and --slide belong together; give both.")
    if export and Path(export).exists():
        raise QulymphError(f"{export} already exists; give a new file for the corrections.")
    store = _open_store(Path(target))
    if store.path.is_file() and (merge or withdraw):
        raise QulymphError(f"{target} is an exported file; give a project or a results directory.")
    conflicts = []
    merged_count = 0
    if merge:
        other_store = _open_store(Path(merge))
        if not other_store.list_all():
            raise QulymphError(f"{merge} has no corrections to merge; check its name.")
        conflicts = find_conflicts(store, other_store)
        merged_count = len(store.merge(other_store))
    imported_count = 0
    if areas and slide:
        imported_count = _import_areas(store, Path(target), Path(slide), Path(areas))
    id_prefixes = [withdraw] if isinstance(withdraw, str) else withdraw
    store.withdraw([_resolve_id_prefix(store, prefix) for prefix in id_prefixes])
    if export:
        store.export(Path(export))
    return CorrectionList(
        store.list_active(), merged_count, conflicts, store.list_active_areas(), imported_count
    )
