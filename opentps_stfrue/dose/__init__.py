"""Dose calculation: the dose grid, density overrides, error scenarios and the dose engines."""
