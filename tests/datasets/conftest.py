"""The dataset that the tests of `datasets` share."""

import pytest

from tests.builders.cohort import simulate_cohort


@pytest.fixture(scope="session")
def two_patients(create_once):
    """The directory of a simulated dataset with the patients p00 and p01. The files must not be changed."""
    return create_once("two-patients", lambda directory: simulate_cohort(directory, ("p00", "p01")))
