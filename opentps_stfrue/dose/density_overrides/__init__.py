"""Density overrides: structures to which the planning system assigns a material in place of the scanned HU."""
