"""The functions of the GUI's jobs, which run in the worker process. See `CheckJob` for their signature.

The user is waiting, so a function imports the network or the dose engines only if it needs them.
"""

from __future__ import annotations

import zlib
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import crop_to_mask, fill_outside_mask, get_corner_points_mm
from opentps_stfrue.opentps_adapter.images import to_image_3d, to_roi_mask
from opentps_stfrue.pipeline.alignment import create_no_overlap_error
from opentps_stfrue.pipeline.inputs.case import read_case
from opentps_stfrue.pipeline.inputs.discovery import SYNTHESIS_ROLES
from opentps_stfrue.pipeline.resampling import align_and_resample
from opentps_stfrue.results.sections import create_alignment_section
from opentps_stfrue.runtime.progress import ProgressListener, RunContext
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.settings.paths import GENERIC_MACHINE
from opentps_stfrue.workflow.gui_session.results import CheckOutput, DemoOutput, GenerateOutput, PreviewOutput
from opentps_stfrue.workflow.read_objects import read_ct, read_plan, read_structures

if TYPE_CHECKING:
    import numpy as np
    from opentps.core.data.images import Image3D

    from opentps_stfrue.workflow.synthesize import SynthesisResult

_DEMO_MASK_COLOURS = ((255, 80, 60), (90, 255, 110), (110, 130, 255))

# Fractions of the mean planning dose in the high-dose region.
_CENTRING_DOSE_FRACTION = 0.8
_DIFFERENCE_SCALE_FRACTION = 0.25


def create_demo_patient(
    request: CheckRequest, output_directory: Path, progress: ProgressListener | None, cancel: Event | None
) -> DemoOutput:
    """Write the demo patient, and read it as OpenTPS objects. `request` is not used."""
    from opentps_stfrue.workflow.demo_patient import write_demo_patient

    paths = write_demo_patient(output_directory, progress=progress, cancel=cancel)
    planning_ct = read_ct(paths.pct)
    planning_ct.name = "Planning CT"
    cbct = read_ct(paths.cbct)
    cbct.name = "Simulated CBCT"
    plan = read_plan(paths.plan)
    plan.name = "Demo plan"
    masks = read_structures(paths.structures, planning_ct).values()
    for mask, colour in zip(masks, _DEMO_MASK_COLOURS, strict=True):
        mask.color = colour
    settings = {"aligned": True, "beam_model": GENERIC_MACHINE, "scanner": GENERIC_MACHINE}
    return DemoOutput([planning_ct, cbct, plan, *masks], settings)


def preview_alignment(
    request: CheckRequest, output_directory: Path, progress: ProgressListener | None, cancel: Event | None
) -> PreviewOutput:
    """Align the CBCT, and segment body and bone in the planning CT. This writes no file."""
    run = RunContext(progress, cancel)
    case = read_case(request, SYNTHESIS_ROLES, run)
    segmentation = request.synthesis.segmentation
    aligned = align_and_resample(case.cbct, case.planning_ct, case.alignment_source, segmentation, run)
    cbct = crop_to_mask(fill_outside_mask(aligned.cbct, aligned.fov, AIR_HU), aligned.fov)
    if cbct is None:
        raise create_no_overlap_error(case.cbct, case.planning_ct)
    body, bone = (crop_to_mask(mask, mask) or mask for mask in (aligned.priors.body, aligned.priors.bone))
    alignment = aligned.alignment
    return PreviewOutput(
        cbct=to_image_3d(cbct, "Aligned CBCT (preview)", AIR_HU),
        body=to_roi_mask(body, "Body prior (preview)"),
        bone=to_roi_mask(bone, "Bone prior (preview)"),
        alignment=create_alignment_section(
            alignment.source, alignment.basis, alignment.is_confirmed, alignment.applied, alignment.residual
        ),
        centre_mm=get_corner_points_mm(cbct).mean(axis=0).tolist(),
        warnings=run.warnings,
    )


def generate_sct(
    request: CheckRequest, output_directory: Path, progress: ProgressListener | None, cancel: Event | None
) -> GenerateOutput:
    """Make the synthetic CT and its bounds."""
    from opentps_stfrue.workflow.synthesize import run_synthesis

    return _create_generate_output(run_synthesis(request, output_directory, progress, cancel), output_directory)


def check_dose(
    request: CheckRequest, output_directory: Path, progress: ProgressListener | None, cancel: Event | None
) -> CheckOutput:
    """Run a whole check."""
    from opentps_stfrue.workflow.check import run_check

    result = run_check(request, output_directory, progress, cancel)
    planning_dose = result.doses[CtRole.PLANNING]
    high_dose_gy = result.comparison.high_dose_gy
    return CheckOutput(
        synthesis=_create_generate_output(result.synthesis, output_directory),
        doses=result.doses | {"difference": result.difference},
        centre_mm=_find_centre_mm(planning_dose, planning_dose.imageArray > _CENTRING_DOSE_FRACTION * high_dose_gy),
        difference_scale_gy=_DIFFERENCE_SCALE_FRACTION * high_dose_gy,
    )


def _create_generate_output(result: SynthesisResult, result_directory: Path) -> GenerateOutput:
    images = {"sct": result.sct, "lower": result.lower, "upper": result.upper, "uncertainty": result.uncertainty}
    return GenerateOutput(
        images=images,
        checksum="-".join(f"{zlib.crc32(image.imageArray.ravel('K')):08x}" for image in images.values()),
        centre_mm=_find_centre_mm(result.sct, result.uncertainty.imageArray > 0),
        warnings=result.record["warnings"],
        result_directory=result_directory,
        study_context=result.study_context,
    )


def _find_centre_mm(image: Image3D, mask: np.ndarray) -> list[float]:
    """Return the centre of the bounding box of `mask` [x, y, z], or of the whole `image` if the mask is empty."""
    box = find_bounding_box(mask if mask.any() else ~mask)
    centre_index = [(axis_slice.start + axis_slice.stop) // 2 for axis_slice in box]
    return (image.origin + image.spacing * centre_index).tolist()
