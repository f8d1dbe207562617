"""Whole doses against MCsquare's, in patients and behind inserts."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.dose.fast import compare_with_reference
from benchmarks.dose.references import ReferenceCase, load_dcpt_machine, open_case
from benchmarks.measure import Figures
from opentps_stfrue.dose.engines.base import DoseScenario, EngineOptions
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, resample_image
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.runtime.progress import ignore_progress
from opentps_stfrue.treatment.machine import Machine
from tests import public_data
from tests.builders.machines import write_scanner

_MAX_REFERENCE_NOISE = 0.01
_PRIMARIES_RATIO = 3
"""Noise in the evaluated dose raises a gamma pass rate, so that dose has more primaries than the reference."""


def _compare_case(case: ReferenceCase, small: bool, is_phantom: bool) -> Figures:
    reference = case.calculate_reference("planning", _MAX_REFERENCE_NOISE, small)
    engine = create_engine("mc", case.machine, EngineOptions(_PRIMARIES_RATIO * reference.primaries))
    (dose,) = engine.calculate_doses([DoseScenario(reference.ct, case.plan)], ignore_progress)
    target = get_mask_array(resample_image(case.get_target_mask(dose), dose.ct)) & (get_array_view(dose.ct) > -950)
    target_ratio = get_array_view(dose.mean)[target].mean() / get_array_view(reference.mean)[target].mean()
    return compare_with_reference(reference, dose, is_phantom) | {
        "target_mean_percent": round(100 * float(target_ratio - 1), 2),
        "reference_noise_percent": round(100 * reference.relative_noise, 2),
        "reference_primaries": reference.primaries,
        "noise_percent": round(100 * dose.relative_noise, 2),
    }


def measure_patient(case_name: str, work_directory: Path, small: bool) -> Figures:
    """Compare the dose on the planning CT."""
    return _compare_case(open_case(case_name, work_directory, small), small, is_phantom=case_name == "head")


def _load_titanium_machine(work_directory: Path) -> Machine:
    """Return DCPT's beam model with a scanner table that has titanium, which is MCsquare's material 73."""
    scanner = write_scanner(work_directory / "scanner", "2999 2.6\n3000 4.54\n4000 4.6\n", "3000 73\n")
    return load_machine(public_data.BEAM_MODEL, scanner)


def measure_inserts(work_directory: Path, small: bool) -> Figures:
    """Compare one beam of the water case behind a slab, and behind an edge. The phantoms are constant along z."""
    water = open_case("water", work_directory, small)
    plan = replace(water.plan, beams=water.plan.beams[:1])
    densities_g_cc = {"lung": 0.26, "bone": 1.85, "titanium": 4.54}
    thicknesses_mm = {"lung": 40, "bone": 20, "titanium": 6}
    y_mm, x_mm = np.mgrid[-49:50:2, -129:100:2].astype(float)
    figures = {}
    for material, density_g_cc in list(densities_g_cc.items())[2 if small else 0 :]:
        machine = _load_titanium_machine(work_directory) if material == "titanium" else load_dcpt_machine()
        hu = machine.get_hu_table().find_hu_by_density(np.array([density_g_cc])).item()
        slab = (x_mm < 80) & (x_mm > 80 - thicknesses_mm[material])
        for shape, mask in list({"slab": slab, "edge": slab & (y_mm > 0)}.items())[1 if small else 0 :]:
            ct = sitk.GetImageFromArray(np.stack([mask * np.float32(hu)] * 3))
            ct.SetSpacing([2, 2, 40])
            ct.SetOrigin([-129, -49, -40])
            directory = water.directory.with_name(f"{material}-{shape}")
            directory.mkdir(exist_ok=True)
            for anatomy in ("planning", "weight loss", "shift"):  # The case needs only the first, but as it is.
                sitk.WriteImage(ct, directory / f"{anatomy}.mha")
            case = ReferenceCase(directory, ct, plan, None, water.prescription_gy, machine)
            figures[f"{material} {shape}"] = _compare_case(case, small, is_phantom=False)
    return figures
