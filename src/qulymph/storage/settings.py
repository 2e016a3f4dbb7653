"""The state that a workspace keeps in its `qulymph` subdirectory.

A workspace directory is that of a QuPath project, or a results directory.
"""

import json
from contextlib import suppress
from pathlib import Path

import msgspec

from qulymph.errors import QulymphError
from qulymph.filesystem import write_atomically
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.legacy_workspace import detect_legacy_workspace
from qulymph.storage.models import open_model
from qulymph.storage.schemas import DECODE_ERRORS, ProjectSettings, encode_struct

_SETTINGS_FILE = "settings.json"
_PROJECT_DIRECTORIES_FILE = "earlier-folders.txt"
_CORRECTIONS_DIRECTORY = "corrections"
_CURRENT_DEFAULTS = ""
"""Stands for no model and this release's defaults, where None stands for the legacy defaults."""


def get_state_directory(workspace_directory: Path) -> Path:
    """Return the directory of a workspace's corrections, models and settings."""
    return workspace_directory / "qulymph"


def load_corrections(workspace_directory: Path) -> CorrectionStore:
    """Read the correction store of a workspace; it is empty if none exists."""
    return CorrectionStore(get_state_directory(workspace_directory) / _CORRECTIONS_DIRECTORY)


def get_next_model_directory(workspace_directory: Path) -> Path:
    """Return the path `models/model-N` that follows the highest existing N."""
    models_directory = get_state_directory(workspace_directory) / "models"
    suffixes = (path.name.removeprefix("model-") for path in models_directory.glob("model-*"))
    last_version = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    return models_directory / f"model-{last_version + 1}"


def _read_settings(workspace_directory: Path) -> ProjectSettings:
    path = get_state_directory(workspace_directory) / _SETTINGS_FILE
    try:
        if not path.exists():
            return ProjectSettings()
        return msgspec.convert(json.loads(path.read_bytes()), ProjectSettings)
    except DECODE_ERRORS as error:
        raise QulymphError(f"{path} is damaged; choose the project's model again.") from error


def _write_settings(workspace_directory: Path, settings: ProjectSettings) -> None:
    path = get_state_directory(workspace_directory) / _SETTINGS_FILE
    write_atomically(path, json.dumps(encode_struct(settings)).encode())


def _is_legacy_workspace(workspace_directory: Path) -> bool:
    state_directory = get_state_directory(workspace_directory)
    return detect_legacy_workspace(state_directory, state_directory / _CORRECTIONS_DIRECTORY)


def uses_legacy_defaults(workspace_directory: Path) -> bool:
    """Return whether the workspace has no model, and keeps the segmenter and cell types of 0.5."""
    return (
        _is_legacy_workspace(workspace_directory)
        and _read_settings(workspace_directory).current_model is None
    )


def mark_legacy_workspace(workspace_directory: Path) -> None:
    """Record whether the workspace is from 0.5 or earlier. Call this before replacing results."""
    _is_legacy_workspace(workspace_directory)


def encode_workspace_path(workspace_directory: Path, directory: Path | None) -> str | None:
    """Return a relative path for a directory inside the workspace, so that they move together."""
    if directory is None:
        return None
    path = directory.resolve()
    if path.is_relative_to(workspace_directory):
        path = path.relative_to(workspace_directory)
    return path.as_posix()


def set_current_model(workspace_directory: Path, *model_directories: Path | None) -> None:
    """Make each of `model_directories` current in turn, in one write. None stands for no model.

    Replacing a model by None selects this release's defaults, also in a legacy workspace.
    """
    workspace_directory = workspace_directory.resolve()
    settings = None
    with suppress(QulymphError):  # Choosing a model is the way to repair damaged settings.
        settings = _read_settings(workspace_directory)
    for model_directory in model_directories:
        model = encode_workspace_path(workspace_directory, model_directory)
        replaces_model = settings is not None and settings.current_model is not None
        if model is None and replaces_model and _is_legacy_workspace(workspace_directory):
            model = _CURRENT_DEFAULTS
        if settings is None:
            settings = ProjectSettings(model)
        elif settings.current_model != model:
            settings = ProjectSettings(model, [*settings.previous_models, settings.current_model])
    assert settings
    _write_settings(workspace_directory, settings)


def get_current_model(workspace_directory: Path) -> Path | None:
    """Return the directory of the workspace's current model, if it has one."""
    model = _read_settings(workspace_directory).current_model
    return workspace_directory / model if model else None


def restore_previous_model(workspace_directory: Path) -> Path | None:
    """Make the previous model current, and return its directory, or None for no model.

    Raises an error, and changes nothing, if that model cannot be opened.
    """
    previous_models = _read_settings(workspace_directory).previous_models
    if not previous_models:
        raise QulymphError(
            f"{workspace_directory} has had no earlier model, so there is none to go back to."
        )
    model = previous_models.pop()
    if model:
        open_model(workspace_directory / model)
    _write_settings(workspace_directory, ProjectSettings(model, previous_models))
    return get_current_model(workspace_directory)


def record_project_directories(project_file: Path, saved_directory: Path) -> list[Path]:
    """Record `saved_directory`, and return a project's former directories and then its current one.

    QuPath keeps `saved_directory` only until it next saves, even if slide paths still refer to it.
    """
    path = get_state_directory(project_file.parent) / _PROJECT_DIRECTORIES_FILE
    current_directory = project_file.parent.absolute()
    former_directories = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    if saved_directory != current_directory and str(saved_directory) not in former_directories:
        former_directories.append(str(saved_directory))
        with suppress(QulymphError):  # A read-only project can still be a cohort.
            write_atomically(path, "\n".join(former_directories).encode())
    return [*map(Path, former_directories), current_directory]
