"""Robustness scenarios: the set-up and proton range errors over which a DVH metric's worst case is taken.

A set-up error shifts the isocentre, and a range error scales all densities. Each of six shifts is combined with each
of two scaled CTs, which gives twelve scenarios.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.grid import get_metal_threshold_hu
from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.treatment.ct_calibration import HuTable
from opentps_stfrue.treatment.plan import Plan

AXIS_DIRECTIONS = np.vstack([np.eye(3), -np.eye(3)])
"""The six unit vectors along the three axes, in both directions."""

type ScenarioDose = tuple[sitk.Image, ...]
"""A scenario's dose in Gy(RBE): one image if it has only the nominal dose's noise, or else two independent halves."""


class RobustnessSettings(NamedTuple):
    """The sizes of the errors: the shift along each axis, and the change of all densities."""

    setup_mm: float = 3.0
    range_percent: float = 3.5

    def __str__(self) -> str:
        return f"{self.setup_mm:g} mm and {self.range_percent:g}%"


def merge_into_halves(dose: DoseDistribution) -> ScenarioDose:
    """Return the mean of each half of the batches of `dose`, which is enough to estimate the bias of a DVH."""
    return tuple(create_image_like(dose.batches[start::2].mean(axis=0), dose.ct) for start in (0, 1))


def create_shifted_plans(plan: Plan, setup_mm: float) -> Iterator[Plan]:
    """Yield `plan` shifted by `setup_mm` in each of `AXIS_DIRECTIONS`, or once unshifted if `setup_mm` is 0."""
    shifts_mm = AXIS_DIRECTIONS * setup_mm if setup_mm else np.zeros((1, 3))
    for shift_mm in shifts_mm:
        beams = tuple(replace(beam, isocentre_mm=tuple(beam.isocentre_mm + shift_mm)) for beam in plan.beams)
        yield replace(plan, beams=beams)


def create_density_scaled_cts(ct: sitk.Image, hu_table: HuTable, range_percent: float) -> list[sitk.Image]:
    """Return `ct` with all densities lower by `range_percent`, and with all densities higher by as much.

    In metal the stopping power is scaled instead, because the material changes with the HU.
    """
    hu = get_array_view(ct)
    density = np.interp(hu, hu_table.hu, hu_table.density)
    is_metal = hu >= get_metal_threshold_hu(hu_table)
    scaled_cts = []
    for factor in (1 - range_percent / 100, 1 + range_percent / 100):
        scaled_hu = hu_table.find_hu_by_density(density * factor)
        if is_metal.any():
            metal_rsp = factor * hu_table.look_up(hu_table.rsp, hu[is_metal])
            scaled_hu[is_metal] = hu_table.find_hu_by_stopping_power(metal_rsp, hu[is_metal])
        scaled_cts.append(create_image_like(scaled_hu, ct))
    return scaled_cts
