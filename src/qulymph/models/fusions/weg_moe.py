"""WEG-MoE: a mixture of experts that is gated by the weak expert, the cell graph."""

from qulymph.models.fusion_layers import Gate


def build_fusion(class_count: int) -> Gate:
    """Return a gate on the graph features alone. It is independent of `class_count`."""
    return Gate(graph_only=True)
