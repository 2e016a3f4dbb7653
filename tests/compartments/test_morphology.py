import numpy as np

from qulymph.compartments.morphology import split_at_necks


def test_lattice_of_touching_discs_is_split_into_the_discs():
    disc = np.hypot(*(np.indices((15, 15)) - 7)) < 7.6
    parts = split_at_necks(np.tile(disc, (12, 12)))
    assert len(parts) == 144
    assert all(abs(len(rows) - disc.sum()) < 0.1 * disc.sum() for rows, _ in parts)


def test_ellipse_is_not_split():
    rows, columns = np.indices((21, 61))
    assert len(split_at_necks(np.hypot((rows - 10) / 10, (columns - 30) / 30) < 1)) == 1
