"""Training of the nucleus network."""
