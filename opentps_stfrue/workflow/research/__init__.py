"""The commands that create, calibrate and evaluate a model."""
