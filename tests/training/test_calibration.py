"""The memory of the per-pixel calibration, which is the method that needs the most."""

import tracemalloc

from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.training.calibration import calibrate_bounds
from tests.builders.phantom_dataset import write_phantom_dataset
from tests.builders.synthetic_ct import load_starter

LIBRARY_BYTES = 1e9
"""An allowance for the interpreter and torch, which `tracemalloc` does not count."""


def measure_peak_bytes(directory, image_size):
    patients = {"short": ("calibration", 2), "long": ("calibration", 8)}
    dataset = open_dataset(write_phantom_dataset(directory, patients, image_size))
    bundle = load_starter()
    tracemalloc.start()
    try:
        calibrate_bounds(bundle, dataset, ["pw-scp-adj"], alpha=0.4, crop_size=image_size)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_calibrate_bounds_peak_memory_extrapolated_to_416_pixels_is_under_4_gb(tmp_path):
    small_bytes = measure_peak_bytes(tmp_path / "small", 64)
    large_bytes = measure_peak_bytes(tmp_path / "large", 128)
    bytes_per_pixel = (large_bytes - small_bytes) / (128**2 - 64**2)
    assert bytes_per_pixel > 0
    assert LIBRARY_BYTES + large_bytes + bytes_per_pixel * (416**2 - 128**2) < 4e9
