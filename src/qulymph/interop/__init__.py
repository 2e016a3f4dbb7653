"""Analyses as the objects and files of other libraries, for notebooks and for `export`."""
