"""The t-SNE map of cells, its labelling page and its loopback server."""
