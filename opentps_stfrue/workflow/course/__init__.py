"""The `course` command: a check of every CBCT of a treatment, and the trend of the results.

`discovery` finds the scans, `scheduling` derives the jobs, and `run` executes them and aggregates their results.
"""
