"""Tissue compartments and follicles, derived from cell measurements without reading pixels."""
