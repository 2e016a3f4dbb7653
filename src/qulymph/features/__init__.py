"""Patches, cell graphs, image embeddings and bags."""
