"""Structures: their model, rasterisation and propagation."""
