"""Nucleus segmenters."""
