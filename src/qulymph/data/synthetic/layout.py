"""The layout of a synthetic lymph node: its zones, and the position and type of each nucleus.

All classes have the same cell types and colours. Only the proportions and arrangement differ.
The order of the random draws determines the slide of a seed, so it must not change.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numba import njit
from numpy.typing import NDArray

SYNTHETIC_CLASSES = ("Synthetic reactive", "Synthetic follicular", "Synthetic diffuse")
_REACTIVE_CLASS, _FOLLICULAR_CLASS, _DIFFUSE_CLASS = SYNTHETIC_CLASSES

# Zone labels.
GLASS = 0
CAPSULE = 1
PARACORTEX = 2
MANTLE = 3
GERMINAL_CENTRE = 4
NEOPLASTIC_FOLLICLE = 5
DIFFUSE_INFILTRATE = 6
_DARK_ZONE = 7
_LIGHT_ZONE = 8

# Cell types.
SMALL, CLEAVED, LARGE, SPINDLE = range(4)

SEMI_AXES_UM = np.array([[2.9, 2.7], [4.2, 2.3], [5.2, 4.5], [5.5, 1.4]])
"""The major and minor semi-axis of the nucleus of each cell type."""
_TYPE_FRACTIONS_BY_ZONE = np.array(
    [
        [0.00, 0.00, 0.00, 1.00],
        [0.05, 0.00, 0.00, 0.95],
        [0.86, 0.05, 0.03, 0.06],
        [0.97, 0.03, 0.00, 0.00],
        [0.35, 0.35, 0.27, 0.03],
        [0.08, 0.87, 0.04, 0.01],
        [0.10, 0.04, 0.85, 0.01],
        [0.12, 0.26, 0.61, 0.01],
        [0.22, 0.60, 0.14, 0.04],
    ]
)
_NUCLEUS_MARGIN_UM_BY_ZONE = np.array([0, 5.0, 0.7, -0.1, 1.0, 0.3, 0.2, 0.4, 0.9])
_CAPSULE_THICKNESS_UM = 18
_TYPE_BLOCK_UM = 14


@dataclass
class NodeLayout:
    """The ground truth of a synthetic lymph node, from which its image is rendered."""

    zones: NDArray[np.uint8]
    """(size, size) zone labels at 1 µm per pixel."""
    centres_um: NDArray[np.float64]
    """(N, 2): the x and y of each nucleus."""
    cell_types: NDArray[np.int64]
    """(N,): SMALL, CLEAVED, LARGE or SPINDLE."""
    lesion_um: tuple[float, float, float] | None
    """The x, y and radius of the lesion; None if there is no single lesion."""


@njit(cache=True, nogil=True)
def select_non_overlapping(
    centres: NDArray[np.float64], radii: NDArray[np.float64], size: int
) -> NDArray[np.bool_]:
    """Return an (N,) mask of the discs that overlap no earlier selected disc.

    `centres` are (N, 2) x, y positions in a square of `size`, in the unit of `radii`.
    """
    clearance = np.full((size, size), 99.0, np.float32)
    is_selected = np.zeros(len(centres), np.bool_)
    for index in range(len(centres)):
        x = int(centres[index, 0])
        y = int(centres[index, 1])
        if clearance[y, x] >= radii[index]:
            is_selected[index] = True
            update_radius = int(radii[index]) + 9
            for row in range(max(y - update_radius, 0), min(y + update_radius + 1, size)):
                for column in range(max(x - update_radius, 0), min(x + update_radius + 1, size)):
                    distance = np.sqrt((row - y) ** 2 + (column - x) ** 2) - radii[index]
                    clearance[row, column] = min(clearance[row, column], distance)
    return is_selected


def _generate_irregular_disc(
    centre: NDArray[np.float64], radius: float, rng: np.random.Generator
) -> NDArray[np.int32]:
    """Return the (V, 2) vertices of a disc whose radius varies by a few percent."""
    angles = np.linspace(0, 2 * np.pi, 90)
    noise = sum(0.02 * np.sin(order * angles + rng.uniform(0, 7)) for order in (2, 3, 5))
    polygon = centre + (radius * (1 + noise) * np.array([np.cos(angles), np.sin(angles)])).T
    return np.asarray(polygon, np.int32)


def _generate_zones(
    diagnosis: str, size_um: int, rng: np.random.Generator
) -> tuple[NDArray[np.uint8], tuple[float, float, float] | None]:
    """Return `NodeLayout.zones` and `NodeLayout.lesion_um`."""
    zones = np.zeros((size_um, size_um), np.uint8)
    node_centre = np.full(2, size_um / 2)
    node_radius = 0.47 * size_um

    def fill_irregular_disc(centre: NDArray[np.float64], radius: float, zone: int) -> None:
        cv2.fillPoly(zones, [_generate_irregular_disc(centre, radius, rng)], zone)

    def from_polar(angle: float, distance: float) -> NDArray[np.float64]:
        return np.asarray(node_centre + distance * np.array([np.cos(angle), np.sin(angle)]))

    fill_irregular_disc(node_centre, node_radius, PARACORTEX)
    distance_to_glass = cv2.distanceTransform(zones, cv2.DIST_L2, 5)
    start_angle = rng.uniform(0, 7)
    lesion_centre = from_polar(start_angle, 0.33 * node_radius)
    lesion_radius = 0.62 * node_radius
    has_lesion = diagnosis != _REACTIVE_CLASS
    for angle in start_angle + np.arange(6) * np.pi / 3 + rng.uniform(-0.1, 0.1, 6):
        centre = from_polar(angle, 0.66 * node_radius)
        radius = rng.uniform(0.2, 0.26) * node_radius
        if not has_lesion or np.linalg.norm(centre - lesion_centre) > lesion_radius + 0.5 * radius:
            fill_irregular_disc(centre, radius, MANTLE)
            shifted_centre = centre + (node_centre - centre) * 0.04
            fill_irregular_disc(shifted_centre, 0.6 * radius, GERMINAL_CENTRE)
    if diagnosis == _FOLLICULAR_CLASS:  # Back-to-back follicles with thin mantles.
        for zone, relative_radius in ((MANTLE, 0.47), (NEOPLASTIC_FOLLICLE, 0.38)):
            for angle in start_angle + np.arange(4) * np.pi / 2:
                centre = lesion_centre + from_polar(angle, 0.57 * lesion_radius) - node_centre
                fill_irregular_disc(centre, relative_radius * lesion_radius, zone)
    if diagnosis == _DIFFUSE_CLASS:
        fill_irregular_disc(lesion_centre, 0.95 * lesion_radius, DIFFUSE_INFILTRATE)
    zones[distance_to_glass < _CAPSULE_THICKNESS_UM] = CAPSULE
    zones[distance_to_glass == 0] = GLASS
    return zones, (lesion_centre[0], lesion_centre[1], lesion_radius) if has_lesion else None


def generate_node_layout(diagnosis: str, size_um: int, rng: np.random.Generator) -> NodeLayout:
    """Generate a node of one of SYNTHETIC_CLASSES in a square of `size_um`.

    The follicular and diffuse classes are a reactive node that contains one lesion.
    """
    zones, lesion_um = _generate_zones(diagnosis, size_um, rng)
    return NodeLayout(zones, *_generate_nuclei(zones, rng), lesion_um)


def generate_follicle_layout(
    size_um: int, rng: np.random.Generator, *, has_mantles: bool = True
) -> NodeLayout:
    """Generate a node whose follicles have a realistic size, in a square of `size_um`.

    With `has_mantles`, they are polarised germinal centres. Otherwise they are crowded neoplastic
    follicles without mantles.
    """
    zones = np.zeros((size_um, size_um), np.uint8)
    node_centre = np.full(2, size_um / 2)
    cv2.fillPoly(zones, [_generate_irregular_disc(node_centre, 0.47 * size_um, rng)], PARACORTEX)
    distance_to_glass = cv2.distanceTransform(zones, cv2.DIST_L2, 5)
    centres = rng.integers(0, size_um, (size_um**2 // 100, 2))
    max_radius, min_radius, gap = (175, 125, 70) if has_mantles else (125, 65, 24)
    # The radius of the largest follicle that fits at each of the centres.
    clearance = distance_to_glass[centres[:, 1], centres[:, 0]] - 2.0 * _CAPSULE_THICKNESS_UM
    while clearance.max() >= min_radius:
        radius = min(max_radius * rng.uniform(0.8, 1), clearance.max())
        # The tightest fit packs the follicles densely.
        centre = centres[np.where(clearance >= radius, clearance, np.inf).argmin()].astype(float)
        clearance = np.minimum(clearance, np.hypot(*(centres - centre).T) - radius - gap)
        outer_zone = MANTLE if has_mantles else NEOPLASTIC_FOLLICLE
        cv2.fillPoly(zones, [_generate_irregular_disc(centre, radius, rng)], outer_zone)
        if has_mantles:
            # The dark zone and the thinner side of the mantle face the centre of the node.
            inward = (node_centre - centre + 0.5) / np.hypot(*(node_centre - centre + 0.5))
            centre += 0.1 * radius * inward
            cv2.fillPoly(
                zones, [_generate_irregular_disc(centre, 0.64 * radius, rng)], GERMINAL_CENTRE
            )
            rows, columns = np.nonzero(zones == GERMINAL_CENTRE)
            is_inward = (np.c_[columns, rows] - centre) @ inward > 0
            zones[rows, columns] = np.where(is_inward, _DARK_ZONE, _LIGHT_ZONE)
    zones[distance_to_glass < _CAPSULE_THICKNESS_UM] = CAPSULE
    zones[distance_to_glass == 0] = GLASS
    centres_um, cell_types = _generate_nuclei(zones, rng)
    zones[zones >= _DARK_ZONE] = GERMINAL_CENTRE
    return NodeLayout(zones, centres_um, cell_types, None)


def _generate_nuclei(
    zones: NDArray[np.uint8], rng: np.random.Generator
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return `NodeLayout.centres_um` and `NodeLayout.cell_types` for `zones`."""
    size_um = len(zones)
    candidates = rng.integers(0, size_um, (size_um**2 // 3, 2))
    candidates = candidates[zones[candidates[:, 1], candidates[:, 0]] != GLASS]
    x, y = candidates.T
    # All but the first thirtieth of the candidates take the cell type of their block.
    # Otherwise small nuclei would fill every gap that is too narrow for large ones.
    block_count = size_um // _TYPE_BLOCK_UM + 1
    block_quantiles = rng.random((block_count, block_count))
    quantiles = np.where(
        np.arange(len(candidates)) < len(candidates) // 30,
        rng.random(len(candidates)),
        block_quantiles[y // _TYPE_BLOCK_UM, x // _TYPE_BLOCK_UM],
    )
    candidate_zones = zones[y, x]
    thresholds = _TYPE_FRACTIONS_BY_ZONE.cumsum(1)[candidate_zones, :-1]
    cell_types = (quantiles[:, None] > thresholds).sum(1)
    radii_um = SEMI_AXES_UM.mean(1)[cell_types] + _NUCLEUS_MARGIN_UM_BY_ZONE[candidate_zones]
    is_selected = select_non_overlapping(candidates.astype(float), radii_um, size_um)
    centres_um = candidates[is_selected] + rng.uniform(-0.4, 0.4, (is_selected.sum(), 2))
    return centres_um, cell_types[is_selected]
