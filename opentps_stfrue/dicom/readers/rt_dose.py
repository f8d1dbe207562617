"""Read a planning system's RT Dose (DICOM PS3.3, C.8.8.3).

The dose of a plan is one file, or one file for each beam or fraction group, as its DoseSummationType says. A schedule
lists each beam of each fraction group, and a set of files is complete if it covers each entry exactly once.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset
from pydicom.uid import RTDoseStorage

from opentps_stfrue.dicom.dataset import (
    PIXEL_DATA_TAG,
    get_text,
    open_dataset,
    read_partial_dataset,
    translate_dicom_errors,
)
from opentps_stfrue.dicom.index import DicomObject, lacks_dose_grid
from opentps_stfrue.dicom.readers.dose_weighting import includes_rbe
from opentps_stfrue.dicom.readers.pixel_data import iterate_pixel_frames
from opentps_stfrue.dicom.readers.slice_spacing import resample_to_even_spacing
from opentps_stfrue.dicom.references import read_referenced_uids
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import resample_image
from opentps_stfrue.imaging.scan import Scan, require_finite, require_volume_size
from opentps_stfrue.treatment.plan import RBE, PlanMetadata, ScheduledBeam

_DESCRIPTION = "the plan's dose (RT Dose)"

type _CoveredBeams = list[ScheduledBeam] | None
"""The entries of the schedule whose dose a file holds, or None for the whole plan."""


@dataclass(frozen=True)
class DoseFiles:
    """The RT Dose files whose sum is the dose of a plan."""

    source: str
    """The name of the files in messages."""
    paths: tuple[Path, ...]
    referenced_plan_uids: frozenset[str] = frozenset()

    @classmethod
    def from_path(cls, path: Path) -> "DoseFiles":
        """Validate the header of a single file, and return it as a set of one."""
        return validate_dose_headers(cls(str(path), (path,)))


class _DoseComponent(NamedTuple):
    """The content of one file."""

    image: sitk.Image
    covered_beams: _CoveredBeams
    dose_type: str


def read_planned_dose(
    dose_files: DoseFiles,
    ct: Scan,
    plan_metadata: PlanMetadata | None = None,
    physical_includes_rbe: bool | None = None,
    warnings: list[str] | None = None,
) -> sitk.Image:
    """Read the dose in Gy(RBE) over all fractions, on the largest grid of its files.

    Args:
        dose_files: The files to sum.
        ct: The planning CT, whose frame of reference the dose must have.
        plan_metadata: Provides the plan's schedule, and the doses that decide what the DoseType PHYSICAL means.
        physical_includes_rbe: The meaning of PHYSICAL where the plan's doses at points do not decide it.
        warnings: Receives a warning if the dose is not read as its DoseType or `physical_includes_rbe` says.
    """
    plan_metadata = plan_metadata or PlanMetadata()
    other_plan_uids = dose_files.referenced_plan_uids - {plan_metadata.uid}
    if plan_metadata.uid and other_plan_uids:
        raise InputError(
            f"{dose_files.source}: the file is the dose of the plan {min(other_plan_uids)}, but the plan to check has "
            f"the UID {plan_metadata.uid}. Export the plan with its own dose, or specify `planned_dose=none`."
        )
    components = [_read_component(path, ct, plan_metadata.schedule) for path in dose_files.paths]
    dose_types = {component.dose_type for component in components}
    is_complete = _is_complete([component.covered_beams for component in components], plan_metadata.schedule)
    if not is_complete or len(dose_types) > 1:
        raise InputError(
            f"{dose_files.source}: not the dose of the whole plan. Specify an RT Dose with the DoseSummationType "
            "PLAN, or a directory with the dose of each beam, all of one DoseType."
        )
    images = [component.image for component in components]
    largest_image = max(images, key=lambda image: np.prod(image.GetSize()) * np.prod(image.GetSpacing()))
    total_dose = sum(
        (resample_image(image, largest_image) for image in images if image is not largest_image), largest_image
    )
    if dose_types == {"EFFECTIVE"}:
        return total_dose
    is_weighted = includes_rbe(total_dose, plan_metadata, physical_includes_rbe, dose_files.source)
    if warnings is not None and is_weighted != bool(physical_includes_rbe):
        finding = "includes the RBE, so it was not" if is_weighted else "excludes the RBE, so it was"
        warnings.append(
            f"The planned dose has the DoseType PHYSICAL. The plan's own doses show that it {finding} multiplied by "
            f"{RBE}."
        )
    return total_dose if is_weighted else total_dose * RBE


def validate_dose_headers(dose_files: DoseFiles) -> DoseFiles:
    """Refuse a dose with no 3D grid or too large a grid, and return `dose_files` with the UIDs of its plans."""
    plan_uids: set[str] = set()
    for path in dose_files.paths:
        with translate_dicom_errors(path, _DESCRIPTION):
            header, has_pixel_data = read_partial_dataset(path, PIXEL_DATA_TAG)
            if header.get("SOPClassUID") == RTDoseStorage:
                if lacks_dose_grid(header, has_pixel_data):
                    raise InputError(
                        f"{path}: the RT Dose holds DVHs, points or one plane, and no 3D dose grid. Export the dose "
                        "grid, or specify `planned_dose=none`."
                    )
                require_volume_size((header.Columns, header.Rows, int(header.get("NumberOfFrames") or 1)), path)
                plan_uids |= read_referenced_uids(header, "ReferencedRTPlanSequence")
    return replace(dose_files, referenced_plan_uids=frozenset(plan_uids))


def find_complete_dose_sets(
    doses: Iterable[DicomObject], schedule: Sequence[ScheduledBeam]
) -> list[tuple[DicomObject, ...]]:
    """Return each set of `doses` in Gy whose sum is the dose of the whole plan.

    The doses of a set have the same DoseSummationType and DoseType. They are all such doses, or those of one series.
    """
    covered_beams: dict[DicomObject, _CoveredBeams] = {}
    groups = defaultdict(list)
    for dose in doses:
        with translate_dicom_errors(dose.paths[0], _DESCRIPTION):
            if _is_absolute(dose.header):
                covered_beams[dose] = _find_covered_beams(dose.header, schedule)
                plan_dose_uid = dose.uid if covered_beams[dose] is None else ""  # A plan dose is a group of its own.
                groups[dose["DoseSummationType"], dose["DoseType"], plan_dose_uid].append(dose)
    dose_sets: list[tuple[DicomObject, ...]] = []
    for group in groups.values():
        series_uids = sorted({dose["SeriesInstanceUID"] for dose in group})
        series_groups = [[dose for dose in group if dose["SeriesInstanceUID"] == uid] for uid in series_uids]
        dose_sets += dict.fromkeys(
            tuple(subset)
            for subset in (group, *series_groups)
            if _is_complete([covered_beams[dose] for dose in subset], schedule)
        )
    return dose_sets


def _read_component(path: Path, ct: Scan, schedule: Sequence[ScheduledBeam]) -> _DoseComponent:
    with open_dataset(path, RTDoseStorage, _DESCRIPTION) as dataset:
        ct.require_frame(get_text(dataset, "FrameOfReferenceUID"), str(path))
        dose_type = get_text(dataset, "DoseType")
        if not _is_absolute(dataset):
            raise InputError(
                f'{path}: DoseUnits is "{get_text(dataset, "DoseUnits")}" and DoseType is "{dose_type}". '
                "Export the dose in GY, as PHYSICAL or EFFECTIVE."
            )
        covered_beams = _find_covered_beams(dataset, schedule)
        # The summation types that end in _SESSION hold the dose of a single fraction.
        session_count = (
            covered_beams[0].fraction_count if covered_beams and dataset.DoseSummationType.endswith("_SESSION") else 1
        )
        return _DoseComponent(_read_dose_grid(dataset, session_count, path), covered_beams, dose_type)


def _is_absolute(dataset: Dataset) -> bool:
    return get_text(dataset, "DoseUnits") == "GY" and get_text(dataset, "DoseType") in ("PHYSICAL", "EFFECTIVE")


def _find_covered_beams(dataset: Dataset, schedule: Sequence[ScheduledBeam]) -> _CoveredBeams:
    summation_type = get_text(dataset, "DoseSummationType").removesuffix("_SESSION")
    plans = dataset.get("ReferencedRTPlanSequence", [])
    if summation_type == "PLAN":
        return None
    covered_beams = []
    for group in (group for plan in plans for group in plan.get("ReferencedFractionGroupSequence", [])):
        beam_numbers = [beam.ReferencedBeamNumber for beam in group.get("ReferencedBeamSequence", [])]
        covered_beams += [
            beam
            for beam in schedule
            if beam.group_number == group.ReferencedFractionGroupNumber
            and (summation_type == "FRACTION" or (summation_type == "BEAM" and beam.beam_number in beam_numbers))
        ]
    return covered_beams


def _is_complete(beams_by_file: Sequence[_CoveredBeams], schedule: Sequence[ScheduledBeam]) -> bool:
    """Return whether the files cover each entry of `schedule` exactly once, and each file covers at least one."""
    if None in beams_by_file:
        return len(beams_by_file) == 1
    return all(beams_by_file) and sorted(beam for beams in beams_by_file for beam in beams or ()) == sorted(schedule)


def _read_dose_grid(dataset: Dataset, scale_factor: float, path: Path) -> sitk.Image:
    """Return the dose in Gy times `scale_factor`, with its frames sorted and evenly spaced."""
    row_direction, column_direction = np.array(dataset.ImageOrientationPatient, float).reshape(2, 3)
    normal = np.cross(row_direction, column_direction)
    offsets_mm = np.array(dataset.GridFrameOffsetVector, float)  # Relative or absolute (C.8.8.3.2).
    frame_order = np.argsort(offsets_mm)
    stored_values = np.stack(list(iterate_pixel_frames(dataset, path)))
    if len(offsets_mm) != len(stored_values) or not (np.diff(offsets_mm[frame_order]) > 0.01).all():
        raise InputError(
            f"{path}: GridFrameOffsetVector is damaged: expected a distinct offset for each of the "
            f"{len(stored_values)} frames. Export the dose again."
        )
    if not dataset.DoseGridScaling > 0:
        raise InputError(
            f"{path}: DoseGridScaling is {dataset.DoseGridScaling}. Expected a positive number. Export the dose again."
        )
    dose_gy, slice_spacing_mm = resample_to_even_spacing(
        stored_values[frame_order] * np.float32(scale_factor * dataset.DoseGridScaling), offsets_mm[frame_order], path
    )
    require_finite(dose_gy, path)
    origin_mm = np.array(dataset.ImagePositionPatient, float) + (offsets_mm.min() - offsets_mm[0]) * normal
    image = sitk.GetImageFromArray(dose_gy.astype("f4"))
    image.SetOrigin(origin_mm.tolist())
    image.SetSpacing((*map(float, dataset.PixelSpacing[::-1]), slice_spacing_mm))
    image.SetDirection(np.column_stack([row_direction, column_direction, normal]).ravel().tolist())
    return image
