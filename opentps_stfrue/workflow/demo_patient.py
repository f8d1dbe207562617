"""Writing the files of the demo patient: a neck phantom, its plan, and a simulated CBCT after weight loss."""

from dataclasses import dataclass
from pathlib import Path
from threading import Event

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.image_io import write_image
from opentps_stfrue.runtime.progress import ProgressListener
from opentps_stfrue.settings.paths import GENERIC_MACHINE, PathLike, validate_output_directory
from opentps_stfrue.settings.site_file import Site
from opentps_stfrue.simulation.cbct import simulate_cbct
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.simulation.scanner import CbctScanner
from opentps_stfrue.workflow.make_plan import make_plan

SKIN_LOSS_MM = 8.0


@dataclass(frozen=True)
class DemoPatient:
    """The paths of the demo patient's inputs. The plan is for the generic machine, and the CBCT is aligned."""

    cbct: Path
    pct: Path
    plan: Path
    structures: Path


def write_demo_patient(
    folder: PathLike, *, progress: ProgressListener | None = None, cancel: Event | None = None
) -> DemoPatient:
    """Write a neck phantom, its structures and plan, and a simulated CBCT after a loss of 8 mm at the skin.

    Args:
        folder: A new or empty directory.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The paths `cbct`, `pct`, `plan` and `structures`.

    Raises:
        InputError: `folder` cannot be used.
        Cancelled: `cancel` was set.
    """
    validate_output_directory(folder)
    directory = Path(folder)
    patient = DemoPatient(
        cbct=directory / "cbct.nii.gz",
        pct=directory / "pct.nii.gz",
        plan=directory / "plan" / "plan.dcm",
        structures=directory / "structures",
    )
    patient.structures.mkdir(parents=True)
    planning_ct, masks = create_neck_phantom()
    write_image(planning_ct, patient.pct)
    write_image(_simulate_daily_cbct(), patient.cbct)
    for name, mask in masks.items():
        write_image(mask, patient.structures / f"{name}.nii.gz")
    make_plan(
        patient.pct,
        patient.structures,
        target="CTV",
        gantry_deg=[65, 105],
        dose_gy=60,
        fractions=30,
        site=Site(),  # Ignore the user's site file.
        beam_model=GENERIC_MACHINE,
        scanner=GENERIC_MACHINE,
        out=patient.plan.parent,
        progress=progress,
        cancel=cancel,
    )
    return patient


def _simulate_daily_cbct() -> sitk.Image:
    rng = np.random.default_rng(0)
    daily_ct, _ = create_neck_phantom(fat_loss_mm=SKIN_LOSS_MM)
    return simulate_cbct(daily_ct, CbctScanner.sample_randomly(rng, fov_diameter_mm=210), rng)
