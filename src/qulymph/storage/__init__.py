"""Stored formats: the cache, models, corrections, results and settings."""
