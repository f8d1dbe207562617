"""The stages of a check, which all workflows share."""
