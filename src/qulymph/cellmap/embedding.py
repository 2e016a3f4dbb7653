"""The two-dimensional t-SNE embedding of cells."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from qulymph.cells.table import MEASUREMENTS
from qulymph.runtime.threads import CORE_COUNT

_PCA_COMPONENT_COUNT = 16
_PERPLEXITY = 12
_MIN_TSNE_CELL_COUNT = 10 * _PERPLEXITY + 1


def _run_tsne(points: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the (N, 2) t-SNE embedding of (N, D) `points`.

    Approximate neighbours and a coarse FFT grid preserve as many true neighbours as the default
    settings, in a quarter of the time.
    """
    from openTSNE import TSNE
    from openTSNE.affinity import PerplexityBasedNN
    from openTSNE.nearest_neighbors import PrecomputedNeighbors

    tree = KDTree(points, leafsize=32)
    distances, indices = tree.query(points, k=3 * _PERPLEXITY + 1, eps=3, workers=CORE_COUNT)
    neighbours = PrecomputedNeighbors(indices[:, 1:], distances[:, 1:])
    affinities = PerplexityBasedNN(perplexity=_PERPLEXITY, knn_index=neighbours, n_jobs=CORE_COUNT)
    tsne = TSNE(
        n_jobs=CORE_COUNT,
        random_state=0,
        early_exaggeration_iter=50,
        n_iter=125,
        negative_gradient_method="fft",
        ints_in_interval=2,
        min_num_intervals=20,
    )
    return np.asarray(tsne.fit(points, affinities=affinities))


def compute_embedding(inputs: NDArray[np.float32]) -> NDArray[np.float32]:
    """Embed the (N, D) inputs of the cell classifier as (N, 2) positions in the unit square.

    With too few cells for t-SNE, the positions are the first two principal components.
    """
    standardised = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-6)
    # Size, shape and stain would be outweighed by the learned features, which also encode context.
    standardised[:, : len(MEASUREMENTS)] *= (inputs.shape[1] / len(MEASUREMENTS)) ** 0.5
    principal_axes = np.linalg.eigh(standardised.T @ standardised).eigenvectors[:, ::-1]
    positions = standardised @ principal_axes[:, :_PCA_COMPONENT_COUNT]
    if len(inputs) >= _MIN_TSNE_CELL_COUNT:
        positions = _run_tsne(positions)
    positions = positions[:, :2]
    extent = np.ptp(positions, axis=0) + 1e-6
    return np.asarray((positions - positions.min(0)) / extent, np.float32)
