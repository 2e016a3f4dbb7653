"""Heatmaps, regions, tables, GeoJSON and the HTML report."""
