"""Conformal statistics on plain arrays."""
