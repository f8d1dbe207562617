"""Simulated treatment days with a known true CT: how a patient changes, and how a CBCT scanner images them."""
