"""The fast engine: pencil beams whose kernels are fitted to a Monte Carlo engine. docs/fast.md has the method.

`engine` is the entry point. `commissioning` fits the `kernels` of a `model` once for each machine. For each beam,
`depth_dose` sums the spots into one depth-dose curve for each ray of a `bev_grid`, and `deposition` maps the curves
onto a CT, with `beam_splitting` and `scatter_correction` for tissue that is not uniform.
"""
