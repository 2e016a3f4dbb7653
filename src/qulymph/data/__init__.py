"""Cohort tables, GeoJSON input, splits and duplicate detection."""
