import numpy as np
import pytest

from opentps_stfrue.analysis.comparison import compare_doses
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.statistical_uncertainty import DEFAULT_BATCH_COUNT
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from tests.builders.dicom_files import create_rectangle
from tests.builders.dose_comparison import DOSE_GY, X, Y, Z, create_comparison
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates


def test_compare_doses_structure_beyond_grid_body_and_image_reports_each_volume():
    """A bar of 1 cm² from x = −10 to 60 mm. The dose grid ends at 10 mm, the body at 30 mm and the image at 40 mm."""
    ct = create_centred_image(np.zeros((10, 10, 40)))
    body = create_painted_image(ct, (get_voxel_coordinates(ct)[0] < 30, 1)) > 0
    dose = DoseDistribution(np.full((DEFAULT_BATCH_COUNT, 10, 10, 25), 2, "f4"), ct[:25], 1)
    doses = dict.fromkeys(CtRole, DoseOnCt(dose, dose.resample_to_grid(ct), body))
    contours = RoiContours("bar", [create_rectangle((-10, 60), (-5, 5), z) for z in range(-3, 7, 2)])
    structure_set = ContourSet("", [contours]).rasterise_structures(Scan(ct, "ct"))

    (bar,) = compare_doses(doses, structure_set.structures, ct == 0).structures

    volumes_cc = (bar.volume_cc, bar.outside_dose_grid_cc, bar.outside_body_cc, bar.outside_image_cc)
    assert volumes_cc == pytest.approx((4, 2, 1, 2), rel=0.01)
    assert bar.metrics["Dmean"].sct == pytest.approx(1, rel=0.01)


def test_compare_doses_hot_spot_outside_all_structures_has_its_position():
    daily_dose_gy = np.where((X == 17) & (Y == 3) & (Z == -31), np.float32(95), DOSE_GY)
    hot_spot = create_comparison(daily_dose_gy=daily_dose_gy).hot_spot
    assert (hot_spot.dose_gy, hot_spot.position_mm, hot_spot.structures) == (95, (17, 3, -31), ())
    assert hot_spot.planning_dose_gy == 60
