"""Decoders of slide files. `registry.READERS` maps each file suffix to one."""
