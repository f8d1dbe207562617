"""Metrics of a synthetic CT against its reference CT."""
