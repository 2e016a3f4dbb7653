"""The bag of a feature file that has no slide."""

import numpy as np

from qulymph.features.bag import IMAGE_EMBEDDING, Bag, add_context_embeddings
from qulymph.features.imported.files import FeatureFile
from qulymph.features.patches import create_empty_patches


def build_file_bag(file: FeatureFile, use_context: bool) -> Bag:
    """Return a bag of all patches of `file`, without cells, patch statistics or a pixel size.

    Its `coordinates` are columns and rows in the features' own grid. If the file has no
    coordinates, they are the row index in the file and 0.
    """
    if use_context:
        file.require_origins("by this model")
    if file.origins_px is None:
        positions = np.arange(len(file))[:, None] * np.array([1.0, 0.0])
    else:
        positions = file.origins_px / (file.patch_size_level0_px or np.inf)
    patches = create_empty_patches(np.floor(positions + 0.5).astype(np.int64))
    bag = Bag(patches, embeddings={IMAGE_EMBEDDING: file.embeddings})
    return add_context_embeddings(bag, positions) if use_context else bag
