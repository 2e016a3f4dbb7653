"""Reading of feature files: the .h5 and .pt of TRIDENT and CLAM, and .npy. No file can run code."""

import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qulymph.errors import QulymphError, is_out_of_memory
from qulymph.features.imported.spec import FeatureSpec

MAX_FEATURE_WIDTH = 50_000
_CLAM_SUBDIRECTORIES = "h5_files", "pt_files"
_MPP_AT_1X = 10.0
"""TRIDENT's convention, by which 20x is 0.5 µm per pixel."""

type _Content = tuple[Mapping[str, Any], dict[str, Any]]
"""A file's arrays by name, and the attributes of those arrays."""


@dataclass(frozen=True)
class FeatureFile:
    """The validated features of P patches, in row-major order if they have coordinates."""

    path: Path
    embeddings: NDArray[np.float16]
    """(P, D). P is 0 for a slide in which the tool found no tissue."""
    origins_px: NDArray[np.float64] | None = None
    """(P, 2) x and y of the top left corners, in level 0 of the slide's file."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """TRIDENT's metadata. CLAM writes none beside the features."""

    def __len__(self) -> int:
        return len(self.embeddings)

    def _get_number(self, name: str) -> float | None:
        """Return the attribute `name` if it is positive. TRIDENT stores None as 'None'."""
        value = self.attributes.get(name)
        return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None

    @property
    def slide_size_px(self) -> tuple[int, int] | None:
        """The width and height of the slide's level 0, if the file states them."""
        width, height = self._get_number("level0_width"), self._get_number("level0_height")
        return (int(width), int(height)) if width and height else None

    @cached_property
    def patch_size_level0_px(self) -> float | None:
        """The stated size of a patch, or else the most common step between adjacent patches."""
        from scipy.spatial import KDTree

        if size_px := self._get_number("patch_size_level0"):
            return size_px
        if self.attributes.get("patch_level") == 0 and (size_px := self._get_number("patch_size")):
            return size_px
        if self.origins_px is None or len(origins_px := np.unique(self.origins_px, axis=0)) < 2:
            return None
        distances = KDTree(origins_px).query(origins_px, [2], p=np.inf)[0]
        steps_px, counts = np.unique(distances, return_counts=True)
        return float(steps_px[counts.argmax()])

    @property
    def spec(self) -> FeatureSpec:
        """The properties that the file states. `patch_um` is nominal, from the magnification."""
        encoder_name = self.attributes.get("encoder")
        is_named = isinstance(encoder_name, str) and encoder_name not in ("", "None")
        patch_px = self._get_number("patch_size")
        magnification = self._get_number("target_magnification")
        return FeatureSpec(
            self.embeddings.shape[1] or None,
            encoder_name if is_named else None,
            int(patch_px) if patch_px else None,
            patch_px * _MPP_AT_1X / magnification if patch_px and magnification else None,
            self.origins_px is not None,
        )

    def require_origins(self, purpose: str) -> NDArray[np.float64]:
        """Return `origins_px`, or raise QulymphError that they are needed for `purpose`."""
        if self.origins_px is None:
            raise QulymphError(
                f"{self.path} has no patch coordinates, which are needed {purpose}; give the .h5 "
                "file, with the datasets 'features' and 'coords'."
            )
        return self.origins_px


def _convert_attribute(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _read_hdf5(path: Path) -> _Content:
    import h5py

    # Locking fails on many network drives, and nothing here writes.
    with h5py.File(path, "r", locking=False) as file:
        arrays = dict.fromkeys(file)
        attributes: dict[str, Any] = {}
        for name in "features", "coords":
            if name in file:
                arrays[name] = file[name][()]
                attributes |= dict(file[name].attrs)
    return arrays, {name: _convert_attribute(value) for name, value in attributes.items()}


def _read_torch(path: Path) -> _Content:
    import torch

    # CLAM saves a tensor, but TRIDENT saves a NumPy array, whose module NumPy 2 has renamed.
    reconstruct_array: Any = np.empty(0).__reduce__()[0]
    array_globals: list[Any] = [
        *(
            (reconstruct_array, f"numpy.{name}.multiarray._reconstruct")
            for name in ("core", "_core")
        ),
        np.ndarray,
        np.dtype,
        *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")),
    ]
    try:
        with torch.serialization.safe_globals(array_globals):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise QulymphError(
            f"{path} is damaged, or holds Python objects that could run code when loaded; save "
            "only the tensor, with torch.save(features, path)."
        ) from error
    arrays = dict(content) if isinstance(content, dict) else {"features": content}
    for name, value in arrays.items():
        if isinstance(value, torch.Tensor):  # NumPy has no bfloat16.
            arrays[name] = (value.float() if value.is_floating_point() else value).detach().numpy()
    return arrays, {}


def _read_numpy(path: Path) -> _Content:
    with path.open("rb") as file:
        return {"features": np.lib.format.read_array(file, allow_pickle=False)}, {}


_READERS = {".h5": _read_hdf5, ".hdf5": _read_hdf5, ".pt": _read_torch, ".npy": _read_numpy}


def is_feature_file(path: Path | None) -> bool:
    """Return whether `path` has the suffix of a feature file."""
    return path is not None and path.suffix.lower() in _READERS


def _convert_matrix(path: Path, name: str, value: object) -> NDArray[Any]:
    """Return the array `name` as a finite matrix, without a leading batch axis of length 1."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu":
        raise QulymphError(f"The {name} in {path} are not an array of numbers; compute them again.")
    matrix = value[0] if value.ndim == 3 and len(value) == 1 else value
    if matrix.shape == (0,):  # TRIDENT writes this for a slide without tissue.
        return matrix.reshape(0, 0)
    if matrix.ndim != 2 or (len(matrix) and not 0 < matrix.shape[1] <= MAX_FEATURE_WIDTH):
        raise QulymphError(
            f"The {name} in {path} have the shape {value.shape}; give a matrix with one row per "
            f"patch and 1 to {MAX_FEATURE_WIDTH:,} columns."
        )
    invalid_rows = np.flatnonzero(~np.isfinite(matrix).all(1))
    if len(invalid_rows):
        raise QulymphError(
            f"{path} has non-finite values (NaN or infinity) in {len(invalid_rows):,} row(s) of "
            f"its {name}, first in row {invalid_rows[0]}; compute them again, in float32."
        )
    return matrix


def read_feature_file(path: Path) -> FeatureFile:
    """Read and validate a feature file. Raises QulymphError for invalid content."""
    if not is_feature_file(path):
        raise QulymphError(f"{path} is no feature file; give a .h5, .pt or .npy file.")
    try:
        arrays, attributes = _READERS[path.suffix.lower()](path)
    except Exception as error:  # The libraries raise arbitrary exception types on corrupt data.
        if isinstance(error, QulymphError) or is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise QulymphError(
            f"{path} cannot be read as features ({reason}); copy or compute it again."
        ) from error
    if "features" not in arrays:
        names = ", ".join(f"'{name}'" for name in list(arrays)[:5]) or "nothing"
        raise QulymphError(
            f"{path} holds {names}, but no 'features'; give the output of the feature extraction, "
            "such as TRIDENT's features_ENCODER or CLAM's h5_files."
        )
    features = _convert_matrix(path, "features", arrays["features"])
    with np.errstate(over="ignore"):
        embeddings = features.astype(np.float16)
    if np.isinf(embeddings).any():
        raise QulymphError(
            f"{path} has features beyond ±65,504, the range of float16; scale them down."
        )
    if "coords" not in arrays:
        return FeatureFile(path, embeddings, None, attributes)
    origins_px = _convert_matrix(path, "coords", arrays["coords"]).astype(float)
    if len(origins_px) != len(features) or origins_px.size != 2 * len(features):
        raise QulymphError(
            f"{path} has {len(features):,} rows of features, but coords of the shape "
            f"{origins_px.shape}; give one x and y for each row."
        )
    origins_px = origins_px.reshape(-1, 2)
    order = np.lexsort(origins_px.T)
    return FeatureFile(path, embeddings[order], origins_px[order], attributes)


def resolve_feature_directory(directory: str | Path) -> Path:
    """Return the absolute path of the option --features, which must be a directory."""
    if not Path(directory).is_dir():
        raise QulymphError(
            f"--features takes a directory with a .h5 file for each slide; {directory} is none."
        )
    return Path(directory).absolute()


def find_feature_path(directory: Path, slide_path: Path) -> Path | None:
    """Return the file in `directory`, or CLAM's subdirectories of it, with the slide's stem.

    An .h5 file takes precedence, since it has coordinates.
    """
    directories = [directory, *(directory / name for name in _CLAM_SUBDIRECTORIES)]
    candidates = (
        parent / f"{stem}{suffix}"
        for suffix in _READERS
        for parent in directories
        for stem in (slide_path.stem, slide_path.stem.removesuffix(".ome"))
    )
    return next((path for path in candidates if path.is_file()), None)
