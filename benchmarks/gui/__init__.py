"""Benchmarks and pictures of the OpenTPS panel."""
