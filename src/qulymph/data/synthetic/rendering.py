"""Rendering a node layout in haematoxylin and eosin, and saving it as a slide."""

from pathlib import Path

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray

from qulymph.data.synthetic.layout import CLEAVED, LARGE, SEMI_AXES_UM, SPINDLE, NodeLayout
from qulymph.slides.readers.scanner import SYNTHETIC_DESCRIPTION
from qulymph.slides.stains import HED_TO_DENSITY

SYNTHETIC_MPP = 0.5
_EOSIN_BY_ZONE = np.array([0, 0.75, 0.5, 0.4, 0.38, 0.38, 0.4], np.float32)
_SUBPIXEL_BITS = 4
"""The fractional bits of the fixed-point coordinates that OpenCV's drawing functions take."""
_NUCLEOLUS_RADIUS = 24
"""In fixed point: 1.5 pixels."""
_HAEMATOXYLIN_SCALE = 90
"""The 8-bit value that encodes a haematoxylin concentration of 1."""


def _generate_noise(
    shape: tuple[int, ...], sigma_px: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return smoothed Gaussian noise with unit variance."""
    noise = cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (0, 0), sigma_px)
    return np.asarray(noise / noise.std(), np.float32)


def _generate_polygons(node: NodeLayout, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return the (nuclei, vertices, 2) contours of the nuclei, in µm."""
    count = len(node.cell_types)
    angles = np.linspace(0, 2 * np.pi, 20, endpoint=False)
    semi_axes = SEMI_AXES_UM[node.cell_types] * rng.lognormal(0, 0.06, (count, 2))
    irregularity = 0.04 * np.sin(3 * angles + rng.uniform(0, 7, (count, 1)))
    cleft_profile = 0.5 * np.exp(-(((angles - np.pi / 2) / 0.35) ** 2))
    cleft = np.where((node.cell_types == CLEAVED)[:, None], cleft_profile, 0)
    # Vertices are complex numbers x + iy.
    ellipses = semi_axes[:, :1] * np.cos(angles) + 1j * semi_axes[:, 1:] * np.sin(angles)
    vertices = ellipses * (1 + irregularity - cleft)
    # Spindle cells are tangential to the capsule.
    radial_angles = np.angle((node.centres_um - len(node.zones) / 2) @ [1, 1j])
    rotations = np.where(
        node.cell_types == SPINDLE, radial_angles + np.pi / 2, rng.uniform(0, 7, count)
    )
    vertices = vertices * np.exp(1j * rotations)[:, None]
    return np.asarray(np.stack([vertices.real, vertices.imag], 2) + node.centres_um[:, None])


def _rasterise_nuclei(
    node: NodeLayout,
    shape: tuple[int, ...],
    haematoxylin_by_type: tuple[float, ...],
    rng: np.random.Generator,
) -> NDArray[np.float32]:
    """Return an image of `shape` with the haematoxylin concentration of the nuclei."""
    image = np.zeros(shape, np.uint8)
    polygons_px = _generate_polygons(node, rng) / SYNTHETIC_MPP - 0.5
    polygons = (polygons_px * 2**_SUBPIXEL_BITS).astype(np.int32)
    variation = rng.lognormal(0, 0.08, len(polygons))
    values = np.take(haematoxylin_by_type, node.cell_types) * variation * _HAEMATOXYLIN_SCALE
    for polygon, cell_type, value in zip(polygons, node.cell_types, values.tolist(), strict=True):
        cv2.fillPoly(image, [polygon], value, cv2.LINE_8, _SUBPIXEL_BITS)
        if cell_type == LARGE:  # Vesicular: a dark membrane and a nucleolus.
            cv2.polylines(image, [polygon], True, 1.5 * value, 1, cv2.LINE_8, _SUBPIXEL_BITS)
            centre = (0.7 * polygon.mean(0) + 0.3 * polygon[0]).astype(int).tolist()
            cv2.circle(
                image, centre, _NUCLEOLUS_RADIUS, 1.9 * value, -1, cv2.LINE_8, _SUBPIXEL_BITS
            )
    return np.asarray(image / np.float32(_HAEMATOXYLIN_SCALE))


def render_node(
    node: NodeLayout,
    rng: np.random.Generator,
    haematoxylin_by_type: tuple[float, ...] = (2.0, 1.45, 1.1, 1.4),
    stroma_sigma_px: float = 2.5,
) -> NDArray[np.uint8]:
    """Return a (height, width, 3) RGB image of `node` at SYNTHETIC_MPP.

    `stroma_sigma_px` is the scale of the stroma's texture. The intensity of the stains varies
    between slides, independently of the class.
    """
    scale = 1 / SYNTHETIC_MPP
    zones = cv2.resize(node.zones, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
    fine_noise = _generate_noise(zones.shape, 0.8, rng)
    coarse_noise = _generate_noise(zones.shape, stroma_sigma_px, rng)
    stroma_texture = np.clip(1 + 0.35 * coarse_noise + 0.1 * fine_noise, 0.1, 1.5)
    eosin = _EOSIN_BY_ZONE[zones.astype(np.uint8)] * stroma_texture
    nuclei = _rasterise_nuclei(node, zones.shape, haematoxylin_by_type, rng)
    haematoxylin = nuclei * (1 + 0.13 * fine_noise) + 0.3 * eosin
    stain_vectors = HED_TO_DENSITY[:2] * rng.lognormal(0, 0.08, (2, 1))
    concentrations = cv2.GaussianBlur(np.dstack([haematoxylin, eosin]), (0, 0), 0.7)
    density = cv2.transform(concentrations, stain_vectors.T)
    return np.asarray(244 * np.exp(-density.clip(0)), np.uint8)


def save_slide(path: Path, rgb: NDArray[np.uint8], mpp: float = SYNTHETIC_MPP) -> None:
    """Write `rgb` as a tiled JPEG pyramid that QuPath can open, marked as synthetic."""
    with tifffile.TiffWriter(path) as tiff:
        for downsample in (1, 4):
            size = [max(length // downsample, 1) for length in rgb.shape[1::-1]]
            pixels_per_cm = 1e4 / mpp / downsample
            tiff.write(
                cv2.resize(rgb, size, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 90},
                resolution=(pixels_per_cm, pixels_per_cm),
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                description=SYNTHETIC_DESCRIPTION,
                metadata=None,
            )
