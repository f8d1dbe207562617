"""Conversion of a CBCT to a synthetic CT (sCT) with lower and upper bounds.

The stages are `priors` (body and bone masks), `preprocessing` (shading correction) and `prediction`, which runs one of
the `networks` from a model `bundle`. Only `priors`, `preprocessing` and `shading_correction` may import SimpleITK,
because training on a prepared dataset must run without it.
"""
