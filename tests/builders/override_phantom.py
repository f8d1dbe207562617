"""A water cylinder of 40 mm radius on a scanned couch, with density overrides that are slabs across its middle."""

import numpy as np

from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.imaging.scan import Scan
from tests.builders.dicom_files import create_rectangle, write_rtstruct
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((6, 160, 120)), (1, 1, 2))
X, Y, _ = get_voxel_coordinates(GRID)


def create_body(shift_mm=0):
    """Return the mask image of the cylinder, shifted towards the couch."""
    return create_painted_image(GRID, (np.hypot(X, Y - shift_mm) < 40, 1)) > 0


def create_ct(shift_mm=0):
    """Return the CT of the cylinder, shifted towards the couch, which lies between y = 70 and 73 mm."""
    return create_painted_image(GRID, ((Y > 70) & (Y < 73), 300), (np.hypot(X, Y - shift_mm) < 40, 0))


def create_slab_structures(directory, slabs):
    """Write and read a structure set. `slabs` maps each name to its y range in mm and its observation attributes."""
    contours = {
        name: [create_rectangle((-5, 5), y_range_mm, z_mm) for z_mm in range(-5, 6, 2)]
        for name, (y_range_mm, _) in slabs.items()
    }
    observations = {name: attributes for name, (_, attributes) in slabs.items()}
    path = write_rtstruct(directory / "rs", contours, observed=observations)
    return read_structure_set(path).rasterise_structures(Scan(create_ct(), "ct"))
