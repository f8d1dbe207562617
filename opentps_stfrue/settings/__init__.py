"""Validated options, the site file and path validation."""
