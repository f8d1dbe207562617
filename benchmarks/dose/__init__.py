"""Benchmarks of dose calculation, DVH intervals and verdicts."""
