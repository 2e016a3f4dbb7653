"""The directory of imported features that a workspace's slides are paired with."""

import json
from pathlib import Path

from qulymph.errors import QulymphError
from qulymph.filesystem import write_atomically
from qulymph.storage.schemas import DECODE_ERRORS
from qulymph.storage.settings import encode_workspace_path, get_state_directory

# Not a key of settings.json, which earlier releases would reject as damaged.
_FEATURES_FILE = "features.json"
_DEFAULT_DIRECTORY = "features"


def set_feature_directory(workspace_directory: Path, feature_directory: Path) -> None:
    """Record `feature_directory` for later runs in the workspace."""
    path = encode_workspace_path(workspace_directory.resolve(), feature_directory)
    content = json.dumps({"directory": path}).encode()
    write_atomically(get_state_directory(workspace_directory) / _FEATURES_FILE, content)


def get_feature_directory(workspace_directory: Path) -> Path | None:
    """Return the recorded directory if it exists, or else the workspace's subdirectory `features`.

    If neither exists, returns the recorded one, for error messages, or None.
    """
    path = get_state_directory(workspace_directory) / _FEATURES_FILE
    recorded_directory: Path | None = None
    try:
        if path.exists():
            recorded_directory = workspace_directory / json.loads(path.read_bytes())["directory"]
    except (*DECODE_ERRORS, KeyError) as error:
        raise QulymphError(f"{path} is damaged; delete it, and give --features again.") from error
    candidates = recorded_directory, workspace_directory / _DEFAULT_DIRECTORY
    return next((item for item in candidates if item and item.is_dir()), recorded_directory)
