"""Checks of the CBCT and of the synthetic CT."""
