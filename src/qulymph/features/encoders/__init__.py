"""Pretrained image encoders."""
