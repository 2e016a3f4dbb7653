"""Resolution of encoder names, and download or lookup of their weights."""

import json
from pathlib import Path
from typing import Any

from qulymph.errors import QulymphError
from qulymph.features.encoders.registry import ENCODERS, find_encoder_spec
from qulymph.filesystem import compute_file_digest, get_cache_directory, write_atomically

LOCAL_PREFIX = "local/"
"""The ID prefix of an encoder from a local directory, since a saved model contains no paths."""
_WEIGHT_FILE_NAMES = "model.safetensors", "pytorch_model.bin"
# timm's "xception41" and similar names are later variants, not Chollet's network.
_TIMM_ALIASES = {"xception": "legacy_xception"}


def resolve_encoder_name(name: str | Path) -> tuple[str, str]:
    """Return the ID and licence for a key of `ENCODERS`, timm model, hub ID or local directory."""
    hub_id = str(name).removeprefix("hf-hub:")
    if isinstance(name, Path) or "/" not in hub_id or Path(name).is_dir():
        if (Path(name) / "config.json").is_file():
            hub_id = LOCAL_PREFIX + Path(name).resolve().name
        elif isinstance(name, Path) or "/" in hub_id:
            raise QulymphError(
                f"{name} contains no config.json; give a model directory from huggingface.co."
            )
    if spec := find_encoder_spec(hub_id):
        return (hub_id if "/" in hub_id else spec.hub_id), spec.licence
    if "/" in hub_id and not hub_id.startswith("timm/"):
        return hub_id, "as its model card says"
    import timm

    timm_name = hub_id.removeprefix("timm/").casefold()
    try:
        config = timm.get_pretrained_cfg(_TIMM_ALIASES.get(timm_name, timm_name))
    except RuntimeError:
        config = None
    if not config or not config.has_weights:
        raise QulymphError(
            f"There is no pretrained network '{name}'; choose from {', '.join(ENCODERS)}, "
            "or give a timm model, an ID on huggingface.co or a directory."
        )
    return f"timm/{config.architecture}.{config.tag}", config.license or "not stated"


def _get_pointer_path(weights_digest: str) -> Path:
    """Return the cache file that stores the path of the local weights with this digest."""
    return get_cache_directory() / "encoders" / weights_digest


def register_local_encoder(directory: Path) -> str:
    """Record the path of the weights in `directory` under their digest, and return the digest."""
    candidates = (directory / name for name in _WEIGHT_FILE_NAMES)
    weights_path = next((path for path in candidates if path.is_file()), None)
    if not weights_path:
        raise QulymphError(
            f"{directory} contains neither {' nor '.join(_WEIGHT_FILE_NAMES)}; "
            "copy the complete directory."
        )
    weights_digest = compute_file_digest(weights_path)
    pointer = json.dumps(str(weights_path.resolve())).encode()
    write_atomically(_get_pointer_path(weights_digest), pointer)
    return weights_digest


def _download_weights(hub_id: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    for name in _WEIGHT_FILE_NAMES:
        if isinstance(cached_path := try_to_load_from_cache(hub_id, name), str):
            return Path(cached_path)
    if hub_id.startswith("timm/"):
        import timm
        from timm.models._hub import download_cached_file

        config: Any = timm.get_pretrained_cfg(hub_id.removeprefix("timm/"))
        if not config.hf_hub_id:
            return Path(download_cached_file(config.url, check_hash=True))
        if config.hf_hub_id != hub_id:
            file_name = config.hf_hub_filename or _WEIGHT_FILE_NAMES[0]
            return Path(hf_hub_download(config.hf_hub_id, file_name))
    else:
        for name in "preprocessor_config.json", "config.json":
            try:
                hf_hub_download(hub_id, name)
            except errors.RemoteEntryNotFoundError:
                continue
    try:
        return Path(hf_hub_download(hub_id, _WEIGHT_FILE_NAMES[0]))
    except errors.RemoteEntryNotFoundError:
        return Path(hf_hub_download(hub_id, _WEIGHT_FILE_NAMES[1]))


def fetch_weights(hub_id: str, weights_digest: str = "") -> Path:
    """Return the path of an encoder's weights, downloading them only if there is no local copy.

    A directory that was registered under `weights_digest` takes precedence over the hub.
    """
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError

    # The hub client overflows on the very large values that proxies set to disable timeouts.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    pointer_path = _get_pointer_path(weights_digest)
    if pointer_path.is_file():
        local_path = Path(json.loads(pointer_path.read_bytes()))
        if local_path.is_file():
            return local_path
    if hub_id.startswith(LOCAL_PREFIX):
        raise QulymphError(
            f"The model needs the encoder in a directory named {hub_id.removeprefix(LOCAL_PREFIX)};"
            " give that directory once with 'annotate --encoder'."
        )
    access_advice = (
        f"request access at https://huggingface.co/{hub_id}, then run 'hf auth login' with a "
        "token of that account"
    )
    try:
        return _download_weights(hub_id)
    except GatedRepoError as error:
        raise QulymphError(f"The network {hub_id} is gated; {access_advice}.") from error
    except Exception as error:  # The hub client propagates the errors of its HTTP library.
        message = (
            f"The network {hub_id} could not be downloaded ({type(error).__name__}); check its "
            "name and the internet connection, or give a directory that contains it"
        )
        if not hub_id.startswith("timm/"):
            message += f"; if it is gated, {access_advice}"
        raise QulymphError(f"{message}.") from error
