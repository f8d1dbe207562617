"""Proton physics that the dose engines share."""
