"""Devices, inference engines and executors."""
