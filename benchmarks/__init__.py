"""Resumable commands behind the figures in the docs, and the training of the starter model."""
