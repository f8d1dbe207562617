"""Patch OpenTPS's DICOM import, so that the GUI loads the same scans, plans and density overrides as the command line.

Each patch calls OpenTPS's reader and then corrects its result. An object that this package cannot read is loaded
uncorrected, so that OpenTPS can still show it, and a check refuses it later.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path

import pydicom
from opentps.core.data import RTStruct
from opentps.core.data.images import CTImage
from opentps.core.data.plan import RTPlan
from opentps.core.io import dataLoader, dicomIO

from opentps_stfrue.dicom.index import DicomObjectType, index_directory
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.dicom.readers.rt_ion_plan import read_plan
from opentps_stfrue.dicom.readers.rt_structure_set import parse_roi_observations
from opentps_stfrue.dicom.readers.slice_geometry import read_slice_stack
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.structures.model import RoiObservation
from opentps_stfrue.opentps_adapter.images import overwrite_ct_from_scan
from opentps_stfrue.opentps_adapter.plans import (
    attach_plan_metadata,
    find_reader_defect,
    has_misread_shifters,
    to_proton_plan,
)
from opentps_stfrue.opentps_adapter.structures import attach_roi_observation


@cache
def patch_opentps_dicom_readers() -> None:
    """Replace the readers that OpenTPS's `loadData` calls, for the rest of the process."""
    dataLoader.readDicomCT = _read_ct
    dataLoader.readDicomStruct = _read_structures
    dataLoader.readDicomPlan = _read_plan


def _read_ct(file_names: list[str]) -> CTImage:
    ct = dicomIO.readDicomCT(file_names)
    # `loadData` assigns everything that it reads to one patient, so the scan must keep its own ID.
    ct.dicomTags = {"PatientID": str(ct.patient.id or "")}
    paths = list(map(Path, file_names))
    directory = paths[0].parent
    try:
        for series in index_directory(directory, paths=paths).get_objects(DicomObjectType.CT_SERIES):
            overwrite_ct_from_scan(ct, read_scan(read_slice_stack(series, str(directory))))
    except InputError as error:
        ct.dicomFault = str(error)
    return ct


def _read_plan(file_name: str) -> RTPlan | None:
    plan = dicomIO.readDicomPlan(file_name)
    if not getattr(plan, "ionBeamSequence", None):
        return plan
    with suppress(InputError):
        file_plan = read_plan(Path(file_name))
        if find_reader_defect(plan, file_plan) or has_misread_shifters(plan, file_plan):
            corrected_plan = to_proton_plan(file_plan)
            for beam in plan.beams:
                plan.removeBeam(beam)
            for beam in corrected_plan.beams:
                plan.appendBeam(beam)
            plan._numberOfFractionsPlanned = file_plan.fraction_count
        attach_plan_metadata(plan, file_plan)
    return plan


def _read_structures(file_name: str) -> RTStruct | None:
    structures = dicomIO.readDicomStruct(file_name)
    dataset = pydicom.dcmread(file_name)
    observations = parse_roi_observations(dataset.get("RTROIObservationsSequence", []))
    contoured_numbers = {item.ReferencedROINumber for item in dataset.ROIContourSequence if "ContourSequence" in item}
    # OpenTPS keeps no ROI numbers, so they are matched by name. Among equal names, those with contours come first.
    unmatched_rois = sorted(dataset.StructureSetROISequence, key=lambda roi: roi.ROINumber not in contoured_numbers)
    for contour in structures.contours if structures is not None else ():
        roi = next(roi for roi in unmatched_rois if roi.ROIName == contour.name)
        unmatched_rois.remove(roi)
        attach_roi_observation(contour, observations.get(roi.ROINumber, RoiObservation(int(roi.ROINumber))))
    return structures
