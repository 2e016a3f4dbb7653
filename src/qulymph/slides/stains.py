"""Colour deconvolution with Ruifrok and Johnston's vectors, which are QuPath's H&E default."""

import numpy as np

_HAEMATOXYLIN = np.array([0.651, 0.701, 0.290])
_EOSIN = np.array([0.216, 0.801, 0.558])
_RESIDUAL = np.cross(_HAEMATOXYLIN, _EOSIN)

HED_TO_DENSITY = np.stack([_HAEMATOXYLIN, _EOSIN, _RESIDUAL / np.linalg.norm(_RESIDUAL)])
"""(3, 3): the optical density in red, green and blue of haematoxylin, eosin and the residual."""

_DENSITY_LOOKUP_TABLE = -np.log10(np.maximum(np.arange(256), 1) / 255)
_DENSITY_TO_HE = np.linalg.inv(HED_TO_DENSITY).T[:2]
STAIN_LOOKUP_TABLE = (_DENSITY_TO_HE[:, :, None] * _DENSITY_LOOKUP_TABLE).astype(np.float32)
"""(2, 3, 256), indexed by stain, channel and byte value.

The sum over a pixel's channels is its concentration of haematoxylin (0) or eosin (1).
"""
