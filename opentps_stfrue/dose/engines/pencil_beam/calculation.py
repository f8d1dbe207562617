"""The pencil-beam dose of one plan on several CTs, which share each beam's depth-dose curves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk
from threadpoolctl import threadpool_limits

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.pencil_beam.deposition import deposit_dose
from opentps_stfrue.dose.engines.pencil_beam.depth_dose import compute_depth_dose_curves
from opentps_stfrue.dose.engines.pencil_beam.model import PencilBeamModel
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.treatment.plan import Beam, Plan


def calculate_pencil_beam_doses(
    cts: Sequence[sitk.Image], plan: Plan, model: PencilBeamModel, report_progress: ProgressCallback = ignore_progress
) -> list[DoseDistribution]:
    """Return the dose in Gy(RBE) over all fractions on each of `cts`, which must share a grid."""
    beams = list(_split_beams_by_shifter(plan))
    tissues = [model.convert_ct(get_array_view(ct)) for ct in cts]
    fraction_doses = [np.zeros(get_array_view(ct).shape, "f4") for ct in cts]
    with threadpool_limits(1, "blas"):  # Idle BLAS threads would spin, and take the cores from the compiled loops.
        for beam_index, beam in enumerate(beams):
            for curves in compute_depth_dose_curves(beam, model, cts[0], tissues):
                bev_grid = curves.bev_grid
                for tissue, fraction_dose in zip(tissues, fraction_doses, strict=True):
                    report_progress(beam_index / len(beams))
                    bev_grid.add_to_ct_grid(fraction_dose, deposit_dose(curves, bev_grid.trace_columns(tissue), model))
    return [
        DoseDistribution.from_batches(plan.fraction_count * fraction_dose[None], ct, primaries=0)
        for fraction_dose, ct in zip(fraction_doses, cts, strict=True)
    ]


def _split_beams_by_shifter(plan: Plan) -> Iterator[Beam]:
    """Yield each beam's layers without the range shifter, and those with it, as separate beams."""
    for beam in plan.beams:
        for has_shifter in (False, True):
            layers = tuple(layer for layer in beam.layers if bool(layer.shifter) == has_shifter)
            if layers:
                yield replace(beam, layers=layers)
