"""Datasets of CBCT and CT pairs: finding, describing, splitting and caching them."""
