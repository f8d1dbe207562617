"""Rigid and deformable image registration."""
