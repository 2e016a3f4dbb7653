"""Pixels by position in microns; tissue, stains and artefacts."""
