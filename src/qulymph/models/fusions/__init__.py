"""Fusions of the graph and image experts (arXiv 2503.00925, Table 1), one module per method.

`qulymph.subtyping.methods` registers each module under its name, with hyphens for underscores.
A module defines `build_fusion(class_count)`, which returns an `nn.Module` that maps the graph and
image `ExpertOutput`s to a `FusionOutput`.
"""
