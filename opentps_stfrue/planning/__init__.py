"""Research plans: target, beam arrangement and spot-weight optimisation."""
