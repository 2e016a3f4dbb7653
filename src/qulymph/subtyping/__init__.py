"""Subtyping methods, prediction and out-of-distribution detection."""
