"""The plugin's and the stock segmentation as replacements for each other."""

import numpy as np
import SimpleITK as sitk
from opentps.core.data import Patient
from opentps.core.processing.segmentation.segmentationCT import SegmentationCT

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.images import to_ct_image


def test_prior_segmentation_replaces_stock_without_changing_patient(neck):
    ct = to_ct_image(neck, "ct")
    ct.patient = Patient()
    segmentation = stfrue.PriorSegmentationCT(ct)
    body = segmentation.segmentBody()
    bone = segmentation.segmentBones(body)
    assert isinstance(segmentation, SegmentationCT)
    assert body.hasSameGrid(ct)
    assert bone.imageArray[ct.imageArray > 400].all()
    assert ct.patient.patientData == [ct]


def test_segment_stock_method_equals_opentps(neck, tmp_path):
    ct = to_ct_image(neck, "ct")
    stfrue.segment(ct, segmentation="stock", out=tmp_path / "out")
    bone_mask = get_array_view(sitk.ReadImage(tmp_path / "out" / "bone.nii.gz"))
    np.testing.assert_array_equal(bone_mask.T, SegmentationCT(ct).segmentBones().imageArray)
