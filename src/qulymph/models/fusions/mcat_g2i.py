"""MCAT co-attention from graph to image."""

from qulymph.models.fusion_layers import CoAttentionFusion


def build_fusion(class_count: int) -> CoAttentionFusion:
    """Return a fusion in which the image features query the graph features."""
    return CoAttentionFusion(class_count, graph_to_image=True)
