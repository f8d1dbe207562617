"""The accuracy, noise and speed of the Monte Carlo engine."""
