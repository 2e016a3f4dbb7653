"""Patch features that another tool, such as TRIDENT or CLAM, has computed."""
