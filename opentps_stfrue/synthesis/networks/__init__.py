"""The networks that translate slices of a CBCT and its body and bone masks to a synthetic CT with error estimates.

The attribute names of every `nn.Module` here are the keys of `weights.safetensors`, and must not be renamed.
"""
