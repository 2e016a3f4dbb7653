"""A mixture of experts."""

from qulymph.models.fusion_layers import Gate


def build_fusion(class_count: int) -> Gate:
    """Return a gate on both experts' features. It is independent of `class_count`."""
    return Gate(graph_only=False)
