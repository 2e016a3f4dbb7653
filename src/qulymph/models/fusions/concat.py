"""Concatenation of the experts' features."""

from qulymph.models.fusion_layers import VectorFusion


def build_fusion(class_count: int) -> VectorFusion:
    """Return an additive head on the concatenated graph and image features."""
    return VectorFusion(class_count)
