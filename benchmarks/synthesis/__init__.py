"""Benchmarks of the synthetic CT, its bounds and its training."""
