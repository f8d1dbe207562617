"""The alignment of a CBCT of the neck phantom, up to the resampled image."""

import numpy as np
import pytest
import SimpleITK as sitk

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, resample_image
from opentps_stfrue.imaging.registration.transforms import transform_to_matrix
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from opentps_stfrue.pipeline.inputs.case import load_case
from opentps_stfrue.pipeline.inputs.discovery import gather_inputs
from opentps_stfrue.pipeline.resampling import align_and_resample
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.choices import SegmentationMethod
from opentps_stfrue.settings.options import AlignmentOptions
from tests.builders.dicom_files import FRAME, OTHER_FRAME, write_reg
from tests.builders.image_space_cbct import simulate_image_space_cbct
from tests.builders.images import create_painted_image, get_voxel_coordinates

SETUP_ERROR = sitk.Euler3DTransform((0, 0, 0), *np.radians([1.5, -1, 3]), (5, -4, 3))


def simulate_scan(daily_ct, field_mm=None):
    return simulate_image_space_cbct(daily_ct, np.random.default_rng(1), field_mm=field_mm)


def align_scans(cbct, planning_ct, position="HFS", cbct_frame_uid=FRAME, structures=None, **keywords):
    """Return the alignment and the warnings. `keywords` are the alignment options."""
    tags = {"FrameOfReferenceUID": FRAME, "PatientPosition": position}
    options = AlignmentOptions(**keywords)
    specified = {
        "cbct": Scan(cbct, "cbct", tags=tags | {"FrameOfReferenceUID": cbct_frame_uid}),
        "pct": Scan(planning_ct, "pct", tags=tags),
        "structures": structures,
        "reg": options.reg,
    }
    run = RunContext()
    case = load_case(gather_inputs(None, specified, ()), options, run)
    aligned = align_and_resample(case.cbct, case.planning_ct, case.alignment_source, SegmentationMethod.STFRUE, run)
    return aligned.alignment, run.warnings


@pytest.fixture(scope="module")
def displaced_cbct(neck):
    """A CBCT in which the planning CT's point p lies at SETUP_ERROR(p)."""
    return simulate_scan(resample_image(neck, neck, None, SETUP_ERROR.GetInverse()), field_mm=210)


def test_alignment_shared_frame_is_identity_with_setup_error_as_residual(displaced_cbct, neck):
    alignment, _ = align_scans(displaced_cbct, neck)
    assert (alignment.source, alignment.applied.distance_mm) == ("as scanned", 0)
    np.testing.assert_allclose(alignment.residual.shift_mm, (5, -4, 3), atol=0.6)
    np.testing.assert_allclose(alignment.residual.rotation_deg, (1.5, -1, 3), atol=0.6)


def test_alignment_distant_cbct_in_other_frame_is_registered(displaced_cbct, neck):
    cbct = displaced_cbct[:, :, 8:-4]
    cbct.SetOrigin(np.add(cbct.GetOrigin(), (40, 200, -600)).tolist())
    alignment, _ = align_scans(cbct, neck, cbct_frame_uid=OTHER_FRAME)
    assert alignment.source == "our registration"
    np.testing.assert_allclose(alignment.transform.TransformPoint((0, 0, 0)), (45, 196, -597), atol=0.6)
    assert alignment.residual.distance_mm < 0.5


@pytest.mark.parametrize("file_type", ["planning CT fixed", "CBCT fixed", "tfm"])
def test_alignment_registration_file_is_applied_in_correct_direction(displaced_cbct, neck, tmp_path, file_type):
    path = tmp_path / ("match.tfm" if file_type == "tfm" else "match.dcm")
    if file_type == "tfm":
        sitk.WriteTransform(SETUP_ERROR, path)
    elif file_type == "CBCT fixed":
        write_reg(path, OTHER_FRAME, FRAME, transform_to_matrix(SETUP_ERROR))
    else:
        write_reg(path, FRAME, OTHER_FRAME, transform_to_matrix(SETUP_ERROR.GetInverse()))
    alignment, _ = align_scans(displaced_cbct, neck, cbct_frame_uid=OTHER_FRAME, reg=path)
    assert alignment.source == "treatment match"
    assert alignment.residual.distance_mm < 0.6
    assert alignment.residual.angle_deg < 0.7


@pytest.mark.parametrize(("position", "expected_residual_mm"), [("HFS", 0), ("FFS", 10)])
def test_alignment_couch_shift_cancels_setup_error_of_its_position(neck, position, expected_residual_mm):
    """The patient lies 4 mm too far left, 5 mm too low and 3 mm too far towards the head."""
    daily_ct = resample_image(neck, neck, None, sitk.TranslationTransform(3, (-4, -5, -3)))
    alignment, warnings = align_scans(simulate_scan(daily_ct), neck, position, couch_shift="-4,-3,5")
    assert (alignment.source, alignment.basis) == ("treatment match", "couch shift")
    assert alignment.residual.distance_mm == pytest.approx(expected_residual_mm, abs=0.7)
    assert any("signs" in warning for warning in warnings) == bool(expected_residual_mm)


def test_alignment_couch_shift_between_two_frames_raises(neck):
    daily_ct = resample_image(neck, neck, None, sitk.TranslationTransform(3, (0, 12, 0)))
    with pytest.raises(InputError, match="not in the plan's coordinates"):
        align_scans(simulate_scan(daily_ct), neck, cbct_frame_uid=OTHER_FRAME, couch_shift="1,0,0")


def test_alignment_match_on_structure_follows_its_movement(neck):
    x, y, z = get_voxel_coordinates(neck)
    uniform_region = (x - 25) ** 2 + (y + 22) ** 2 + z**2 < 28**2

    def create_marker_mask(anterior_shift_mm):
        return (x - 25) ** 2 + (y + 20 + anterior_shift_mm) ** 2 + z**2 < 9**2

    def create_ct(marker_mask):
        return create_image_like(np.where(marker_mask, 500, np.where(uniform_region, 40, get_array_view(neck))), neck)

    marker = RoiContours("Marker", create_painted_image(neck, (create_marker_mask(0), 1), background=0))
    cbct = simulate_scan(create_ct(create_marker_mask(4)))
    planning_ct = create_ct(create_marker_mask(0))
    alignment, _ = align_scans(cbct, planning_ct, structures=ContourSet("", [marker]), match_on="marker")
    assert (alignment.source, alignment.basis) == ("our registration", "Marker")
    np.testing.assert_allclose(alignment.transform.TransformPoint((25, -20, 0)), (25, -24, 0), atol=0.7)
