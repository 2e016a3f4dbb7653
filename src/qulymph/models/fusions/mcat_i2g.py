"""MCAT co-attention from image to graph."""

from qulymph.models.fusion_layers import CoAttentionFusion


def build_fusion(class_count: int) -> CoAttentionFusion:
    """Return a fusion in which the graph features query the image features."""
    return CoAttentionFusion(class_count, graph_to_image=False)
