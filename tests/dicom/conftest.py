"""Slices of a real CT, for the tests of the DICOM readers."""

import copy

import numpy as np
import pydicom
import pytest


@pytest.fixture(scope="session")
def real_slices(shared_data):
    """Sixteen slices of the pancreas CT from inferior to superior, with their own headers and a 20th of the pixels."""
    paths = (shared_data("pancreas") / "planning-ct").iterdir()
    datasets = sorted(map(pydicom.dcmread, paths), key=lambda dataset: dataset.ImagePositionPatient[2])[30:46]
    for dataset in datasets:
        stored_values = np.ascontiguousarray(dataset.pixel_array[::5, ::4])
        dataset.PixelData = stored_values.tobytes()
        dataset.Rows, dataset.Columns = stored_values.shape
        dataset.PixelSpacing = [5.37109375, 4.296875]
    return datasets


@pytest.fixture
def slices(real_slices):
    """A copy of `real_slices` that a test may modify."""
    return copy.deepcopy(real_slices)
