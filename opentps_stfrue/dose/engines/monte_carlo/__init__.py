"""The Monte Carlo engine: condensed-history proton transport in numba. docs/monte-carlo.md describes the method."""
