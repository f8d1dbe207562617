"""Deciding from its plan whether a dose with the DoseType PHYSICAL includes the RBE."""

import numpy as np
import pydicom
import pytest

from opentps_stfrue.dicom.readers.rt_dose import DoseFiles, read_planned_dose
from opentps_stfrue.dicom.readers.rt_ion_plan import parse_plan
from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.treatment.plan import RangeShifterSetting
from tests.builders.dicom_files import FRAME, create_dataset, write_rtdose
from tests.builders.images import create_centred_image
from tests.builders.plans import create_spot_plan

IMAGE = create_centred_image(np.ones((4, 5, 6)))
CT = Scan(IMAGE, "ct")
POINT = [0, 0, 0]


@pytest.fixture
def dataset(tmp_path):
    """A plan of 10 fractions, with one beam, two spots of 1 MU at 150 MeV and a range shifter."""
    plan = create_spot_plan(
        150, spots=[(0, 0), (5, 0)], shifter=RangeShifterSetting(250, 40), fractions=10, frame_of_reference_uid=FRAME
    )
    write_plan(plan, tmp_path / "plan.dcm", {}, "1.2.3.4", (2000, 2500), 400)
    return pydicom.dcmread(tmp_path / "plan.dcm")


def parse_plan_with_doses(
    dataset, beam_gy=None, point=None, prescription_gy=None, prescription_point=None, dose_type=None, vendor="Vendor"
):
    """State a beam's dose for the course at `point`, and a prescription at a point or for a volume."""
    dataset.Manufacturer = vendor
    dataset.FractionGroupSequence[0].ReferencedBeamSequence[0].update(
        {"BeamDose": beam_gy and round(beam_gy / 10, 8), "BeamDoseSpecificationPoint": point, "BeamDoseType": dose_type}
    )
    dataset.DoseReferenceSequence = [
        create_dataset(
            DoseReferenceType="TARGET",
            TargetPrescriptionDose=prescription_gy,
            DoseReferencePointCoordinates=prescription_point,
        )
    ]
    return parse_plan(dataset, "plan")


def read_physical_dose(tmp_path, plan, stored_gy, setting=None):
    path = write_rtdose(tmp_path / "dose.dcm", IMAGE * stored_gy, DoseType="PHYSICAL")
    return get_array_view(read_planned_dose(DoseFiles.from_path(path), CT, plan.metadata, setting)).mean()


@pytest.mark.parametrize(
    ("doses", "stored_gy", "expected_gy"),
    [
        ({"beam_gy": 60, "point": POINT, "prescription_gy": 60, "prescription_point": POINT}, 60, 60),
        ({"beam_gy": 60, "prescription_gy": 60}, 61, 61),
        ({"beam_gy": 60, "prescription_gy": 60}, 55, 60.5),
        ({"beam_gy": 55, "point": POINT, "prescription_gy": 60}, 55, 60.5),
        ({"beam_gy": 55, "point": POINT, "vendor": "RaySearch Laboratories"}, 55, 60.5),
        ({"beam_gy": 57.9, "point": POINT, "prescription_gy": 60, "vendor": "RaySearch"}, 57.9, 63.69),
        ({"beam_gy": 55, "point": POINT, "dose_type": "PHYSICAL"}, 55, 60.5),
        ({"beam_gy": 55, "point": POINT, "dose_type": "EFFECTIVE"}, 55, 55),
        ({"prescription_gy": 60, "prescription_point": POINT}, 54.6, 60.06),
    ],
)
def test_physical_dose_is_weighted_according_to_plan_doses(dataset, tmp_path, doses, stored_gy, expected_gy):
    assert read_physical_dose(tmp_path, parse_plan_with_doses(dataset, **doses), stored_gy) == pytest.approx(
        expected_gy
    )


@pytest.mark.parametrize(
    ("doses", "stored_gy"),
    [
        ({}, 60),
        ({"beam_gy": 60, "point": POINT, "vendor": "Varian Medical Systems"}, 60),
        ({"beam_gy": 60, "point": POINT, "prescription_gy": 50, "prescription_point": POINT}, 60),
        ({"beam_gy": 61, "point": POINT, "prescription_gy": 60, "vendor": "RaySearch"}, 61),
        ({"prescription_gy": 60}, 70),
    ],
)
def test_physical_dose_undecided_by_plan_requires_setting(dataset, tmp_path, doses, stored_gy):
    plan = parse_plan_with_doses(dataset, **doses)
    with pytest.raises(InputError, match=r"dose\.dcm: .*`physical_dose_includes_rbe=True`"):
        read_physical_dose(tmp_path, plan, stored_gy)
    assert read_physical_dose(tmp_path, plan, stored_gy, True) == pytest.approx(stored_gy)
    assert read_physical_dose(tmp_path, plan, stored_gy, False) == pytest.approx(1.1 * stored_gy)


def test_physical_dose_plan_point_dose_overrides_setting(dataset, tmp_path):
    plan = parse_plan_with_doses(dataset, prescription_gy=60, prescription_point=POINT)
    assert read_physical_dose(tmp_path, plan, 60, False) == pytest.approx(60)


def test_read_planned_dose_of_other_plan_raises(dataset, tmp_path):
    other_plan_references = [create_dataset(ReferencedSOPInstanceUID="1.2.3.99")]
    path = write_rtdose(tmp_path / "dose.dcm", IMAGE, ReferencedRTPlanSequence=other_plan_references)
    with pytest.raises(InputError, match=r"dose of the plan 1\.2\.3\.99"):
        read_planned_dose(DoseFiles.from_path(path), CT, parse_plan(dataset, "plan").metadata)
