"""Model bundles: network weights, the model card and the calibration."""
