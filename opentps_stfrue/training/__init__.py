"""Training, calibration and evaluation of a model on a dataset of CBCT and CT pairs.

On a prepared dataset this package must run without OpenTPS, SimpleITK and Qt, which a GPU server may not have.
"""
