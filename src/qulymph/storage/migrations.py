"""Conversions of data that earlier releases stored. `tests/samples` has files from each release.

The segmenter's weight files are the exception, since they are read below this package: see
`UnetSettings.from_json` in `cells.segmenters.settings`, and the state-dict keys in `models.unet`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qulymph.features.extractors import FINEST_DETAIL_MPP
from qulymph.storage.schemas import ENSEMBLE_MODULE_NAMES, JsonObject

UNVERSIONED_RESULTS_FORMAT = 1
"""The format of a summary that declares none."""

_LAST_SINGLE_MEMBER_FORMAT = 2
_FORMAT_2_CONFIG = {
    "published": True,
    "context": False,
    "fine_tuned": False,
    "cellular": True,
    "detail_mpp": FINEST_DETAIL_MPP,
    "photographs": False,
}
"""The implicit configuration of model formats 1 and 2: WEG-MoE as published."""
_FORMAT_2_MODULE_PREFIXES = {
    "graph": "members.0.experts.",
    "image": "members.0.experts.",
    "gate": "members.0.fusion.",
}
"""Formats 1 and 2 had a single member, whose modules were at the top level."""


def migrate_model_metadata(stored: JsonObject, model_format: int) -> JsonObject:
    """Return the metadata of a model of `model_format` with the keys of the current format."""
    if model_format > _LAST_SINGLE_MEMBER_FORMAT:
        return stored
    metadata = dict(stored)
    encoder = metadata.pop("encoder")
    embedding_width = metadata.pop("embedding_width")
    if metadata["method"]:
        metadata["members"] = 1
        metadata["recipe"] = {
            "method": metadata["method"],
            "encoders": [encoder],
            **_FORMAT_2_CONFIG,
            "widths": {"types": len(metadata["cell_types"]), "image": embedding_width},
        }
    return metadata


def _rename_modules(key: str, new_names: Mapping[str, str]) -> str:
    """Rename the submodules in a state-dict key, unless it belongs to a backbone or a user."""
    if ".backbone." in key or ".custom_module." in key:
        return key
    for old_name, new_name in new_names.items():
        key = key.replace(f".{old_name}.", f".{new_name}.")
    return key


def migrate_state_dict_keys[T](stored: Mapping[str, T]) -> dict[str, T]:
    """Return the stored tensors of any model format by their keys in `SubtypeEnsemble`."""
    attribute_names = {name: attribute for attribute, name in ENSEMBLE_MODULE_NAMES.items()}
    state_dict = {}
    for key, tensor in stored.items():
        prefix = _FORMAT_2_MODULE_PREFIXES.get(key.partition(".")[0], "")
        state_dict[_rename_modules(prefix + key, attribute_names)] = tensor
    return state_dict


def encode_state_dict_keys[T](state_dict: Mapping[str, T]) -> dict[str, T]:
    """Return the tensors of a `SubtypeEnsemble` by their stored keys."""
    return {
        _rename_modules(key, ENSEMBLE_MODULE_NAMES): tensor for key, tensor in state_dict.items()
    }


def list_legacy_slide_files(path: Path) -> list[Path]:
    """Return the files in a slide's identity before 0.4, or [] if they are the same as today.

    For MRXS, those releases included a file manager's sidecar files in the digest.
    """
    if path.suffix.lower() != ".mrxs":
        return []
    return [path, *sorted(path.with_suffix("").glob("*.*"))]


def matches_legacy_summary(summary: Mapping[str, Any], file_name: str) -> bool:
    """Return whether a summary from before 0.5, which records no source, is of `file_name`."""
    return bool(summary["slide"] == file_name)
