"""Reading a planned dose from one file, or from one file for each beam or fraction group."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from opentps_stfrue.dicom.readers.rt_dose import DoseFiles, read_planned_dose
from opentps_stfrue.dicom.readers.rt_ion_plan import read_plan
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view, resample_image
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.pipeline.inputs.discovery import resolve_planned_dose
from opentps_stfrue.treatment.plan import PlanMetadata, ScheduledBeam
from tests.builders.dicom_files import create_dataset, write_rtdose
from tests.builders.images import create_centred_image

DOSE = create_centred_image(np.random.default_rng(0).uniform(0, 60, (5, 6, 8)), (1, 2, 3))
CT = Scan(DOSE, "ct")


@pytest.fixture
def raystation_export(shared_data, tmp_path):
    """A RayStation plan, the path of its plan dose, and a directory with only its two beam doses."""
    directory = shared_data("proton-water") / "plan03_ramp_full"
    plan_dose_path, *beam_dose_paths = sorted(directory.glob("RD*"))
    for path in beam_dose_paths:
        shutil.copy(path, tmp_path)
    return read_plan(directory / "ramped_2Gy_ver2_full.dcm"), plan_dose_path, tmp_path


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("dose_type", "factor"), [("EFFECTIVE", 1), ("PHYSICAL", 1.1)])
def test_read_planned_dose_gives_gy_rbe(tmp_path, descending, dose_type, factor):
    path = write_rtdose(tmp_path / "rd.dcm", DOSE, descending=descending, DoseType=dose_type)
    actual = read_planned_dose(DoseFiles.from_path(path), CT, physical_includes_rbe=False)
    assert actual.IsSameImageGeometryAs(DOSE)
    np.testing.assert_allclose(get_array_view(actual), factor * get_array_view(DOSE), atol=0.002)


def test_read_planned_dose_single_beam_raises(tmp_path):
    with pytest.raises(InputError, match="whole plan"):
        read_planned_dose(DoseFiles.from_path(write_rtdose(tmp_path / "rd.dcm", DOSE, DoseSummationType="BEAM")), CT)


def test_read_planned_dose_raystation_beam_doses_sum_to_plan_dose(raystation_export):
    plan, plan_dose_path, beam_dose_directory = raystation_export
    expected = sitk.ReadImage(plan_dose_path, sitk.sitkFloat32) * float(pydicom.dcmread(plan_dose_path).DoseGridScaling)
    assert resolve_planned_dose(plan_dose_path.parent, plan).paths == (plan_dose_path,)
    for source in (plan_dose_path, beam_dose_directory):
        actual = read_planned_dose(resolve_planned_dose(source, plan), CT, plan.metadata)
        assert actual.IsSameImageGeometryAs(expected, 1e-4)
        np.testing.assert_allclose(get_array_view(actual), get_array_view(expected), atol=1e-3)


def test_read_planned_dose_missing_beam_raises(raystation_export):
    plan, _, beam_dose_directory = raystation_export
    min(beam_dose_directory.iterdir()).unlink()
    for source in (beam_dose_directory, min(beam_dose_directory.iterdir())):
        with pytest.raises(InputError, match="whole plan"):
            read_planned_dose(resolve_planned_dose(source, plan), CT, plan.metadata)


@pytest.mark.parametrize(
    ("summation_type", "expected_factor"), [("FRACTION", 2), ("FRACTION_SESSION", 23), ("BEAM_SESSION", 23)]
)
def test_read_planned_dose_fraction_groups_and_sessions_are_summed(tmp_path, summation_type, expected_factor):
    def write_group_dose(group):
        group_item = create_dataset(
            ReferencedFractionGroupNumber=group, ReferencedBeamSequence=[create_dataset(ReferencedBeamNumber=1)]
        )
        plans = [create_dataset(ReferencedFractionGroupSequence=[group_item])]
        return write_rtdose(
            tmp_path / str(group), DOSE, DoseSummationType=summation_type, ReferencedRTPlanSequence=plans
        )

    actual = read_planned_dose(
        DoseFiles("parts", (write_group_dose(1), write_group_dose(2))),
        CT,
        PlanMetadata(schedule=(ScheduledBeam(1, 1, 20), ScheduledBeam(2, 1, 3))),
    )
    np.testing.assert_allclose(
        get_array_view(actual), expected_factor * get_array_view(DOSE), atol=0.002 * expected_factor
    )


def test_read_planned_dose_feet_first_or_absolute_offsets_gives_same_geometry(tmp_path):
    reoriented_dose = sitk.DICOMOrient(DOSE, "RPI")
    feet_first_path = write_rtdose(tmp_path / "ffs", reoriented_dose, ImageOrientationPatient=[-1, 0, 0, 0, 1, 0])
    absolute_offsets_path = write_rtdose(
        tmp_path / "abs", DOSE, descending=True, GridFrameOffsetVector=[6, 3, 0, -3, -6]
    )
    for path in (feet_first_path, absolute_offsets_path):
        np.testing.assert_allclose(
            get_array_view(resample_image(read_planned_dose(DoseFiles.from_path(path), CT), DOSE)),
            get_array_view(DOSE),
            atol=0.002,
        )


def test_read_planned_dose_relative_units_raises(tmp_path):
    with pytest.raises(InputError, match="RELATIVE"):
        read_planned_dose(DoseFiles.from_path(write_rtdose(tmp_path / "rd.dcm", DOSE, DoseUnits="RELATIVE")), CT)
