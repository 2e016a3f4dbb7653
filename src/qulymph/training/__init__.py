"""Training of subtype models and cell classifiers."""
