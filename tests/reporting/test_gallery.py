import numpy as np
import pytest
import shapely

from qulymph.cells.reference import LymphocyteReference
from qulymph.cells.table import MEASUREMENTS, CellTable
from qulymph.reporting.cell_bins import CellBins
from qulymph.reporting.gallery import find_candidates, select_gallery

REFERENCE = LymphocyteReference(area_um2=20, haematoxylin=0.8, cell_count=100)
BLAST = {
    "Area µm^2": 80,
    "Solidity": 0.99,
    "Elongation": 1.2,
    "Haematoxylin mean": 0.35,
    "Haematoxylin SD": 0.12,
}
FOLD_UM = shapely.box(0, 0, 500, 50)


def select_positions(cells_by_position):
    """Return the gallery's centres, in a slide of 500 µm whose right fifth is fat."""
    centres_um = np.array(list(cells_by_position), float)
    rows = [[cell.get(name, 0) for name in MEASUREMENTS] for cell in cells_by_position.values()]
    count = len(rows)
    cells = CellTable(
        centres_um,
        np.tile(np.float32([[5, 0], [0, 5], [-5, 0]]), (count, 1)),
        3 * np.arange(count + 1),
        np.float32(rows),
        np.zeros((count, 0), np.float16),
    )
    tissue_um = np.r_[centres_um, np.random.default_rng(0).random((4000, 2)) * (400, 500)]
    zeros = np.zeros(len(tissue_um), np.uint8)
    bins = CellBins.from_cells(tissue_um, zeros, 1, zeros, zeros > 0)
    candidates = find_candidates(cells, zeros, REFERENCE)
    gallery = select_gallery(candidates, bins, FOLD_UM, np.array([500, 500]))
    return [tuple(cell.centre_um) for cell in gallery]


def test_gallery_is_ranked_by_size_and_chromatin_contrast():
    cells = {
        (100, 100): BLAST | {"Haematoxylin SD": 0.06},
        (200, 100): BLAST,
        (300, 100): BLAST | {"Area µm^2": 160},
    }
    assert select_positions(cells) == [(300, 100), (200, 100), (100, 100)]


@pytest.mark.parametrize(
    ("position", "changes"),
    [
        pytest.param((300, 300), {"Area µm^2": 30}, id="small"),
        pytest.param((300, 300), {"Haematoxylin mean": 0.75}, id="dark clump"),
        pytest.param((300, 300), {"Solidity": 0.85}, id="merged outline"),
        pytest.param((300, 300), {"Elongation": 3}, id="spindle"),
        pytest.param((300, 300), {"Haematoxylin mean": 0.05}, id="vacuole"),
        pytest.param((300, 300), {"Haematoxylin SD": 0.02}, id="hyaline globule"),
        pytest.param((300, 300), {"Haematoxylin SD": 0.3}, id="debris in a vacuole"),
        pytest.param((300, 60), {}, id="beside a fold"),
        pytest.param((3, 300), {}, id="cut by the edge"),
        pytest.param((480, 300), {}, id="alone in fat"),
        pytest.param((205, 200), {"Area µm^2": 70}, id="second lobe"),
    ],
)
def test_gallery_omits_what_is_no_single_large_nucleus_in_tissue(position, changes):
    assert select_positions({(200, 200): BLAST, position: BLAST | changes}) == [(200, 200)]
