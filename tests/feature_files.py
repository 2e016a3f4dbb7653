"""Writers of feature files, with the datasets and attributes that TRIDENT and CLAM write."""

import h5py
import numpy as np


def write_clam_file(path, features, coords):
    """Write the file of CLAM's extract_features_fp.py, which has no attributes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = np.asarray(features, np.float32)
        file["coords"] = np.asarray(coords, np.int32)
    return path


def write_trident_file(path, features, coords, slide_size_px, patch_px=256, encoder="uni_v2"):
    """Write the file of TRIDENT's extract_patch_features, for 20x patches of a 20x slide."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = np.asarray(features, np.float32)
        file["features"].attrs.update(name=path.stem, savetodir="features", encoder=str(encoder))
        file["coords"] = np.asarray(coords, np.int64)
        file["coords"].attrs.update(
            patch_size=patch_px,
            patch_size_level0=patch_px,
            level0_magnification=20,
            target_magnification=20,
            overlap=0,
            name=path.stem,
            savetodir="patches",
            level0_width=slide_size_px[0],
            level0_height=slide_size_px[1],
        )
    return path


def build_grid_coords(patches_per_side, patch_px=256, offset_px=0):
    """Return the (P, 2) origins of a square of patches, by column as both tools list them."""
    return np.indices((patches_per_side,) * 2).reshape(2, -1).T * patch_px + offset_px
