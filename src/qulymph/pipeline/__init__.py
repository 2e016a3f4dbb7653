"""The immutable pipeline and its analysis of one slide."""
