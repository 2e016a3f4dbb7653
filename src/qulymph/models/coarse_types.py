"""The classes of the student and teacher networks. This module does not import torch."""

COARSE_TYPES = ("lymphoid", "epithelial", "spindle", "other")
