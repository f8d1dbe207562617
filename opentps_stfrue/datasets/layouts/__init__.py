"""The directory layouts in which a dataset is recognised."""
