"""The fast engine's model of a treatment machine, and the kernel of each energy layer.

A kernel is a sum of Gaussians across the beam, whose weights and variances depend on the water-equivalent depth. The
beam model adds the energy spread and the spot's own size, which it describes by up to two source Gaussians.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from opentps_stfrue.dose.engines.pencil_beam.kernels import Kernels, Slab, compute_kernel_variances
from opentps_stfrue.dose.physics.scattering import FermiEygesMoments
from opentps_stfrue.dose.physics.stopping_power import AIR_RSP
from opentps_stfrue.treatment.beam_model import BeamModel
from opentps_stfrue.treatment.ct_calibration import HuTable
from opentps_stfrue.treatment.materials import Medium
from opentps_stfrue.treatment.plan import RBE, Beam, Layer

DEPTH_STEP_MM = 1.5
"""Dose is calculated in planes this far apart, as the mean over each step."""


class TissueProperties(NamedTuple):
    """The [z, y, x] properties of a CT's voxels, relative to water."""

    rsp: np.ndarray
    scattering_power: np.ndarray


class ShifterKey(NamedTuple):
    """A range shifter, and the rounded water-equivalent thickness at which its kernels are commissioned."""

    name: str
    wet_mm: int


def get_shifter_key(name: str, wet_mm: float) -> ShifterKey:
    """Round `wet_mm` to 3 mm, so that similar thicknesses share kernels. The range still uses the exact thickness."""
    return ShifterKey(name, max(3 * round(wet_mm / 3), 3))


@dataclass(frozen=True)
class LayerKernel:
    """The kernel of those protons of a layer that leave the nozzle as one source Gaussian."""

    layer: Layer
    proton_fraction: float
    """The source Gaussian's part of the layer's protons."""
    range_mm: float
    """The proton range in water, behind the range shifter `slab` if there is one."""
    depths_mm: np.ndarray
    """The water-equivalent depths at which the weights are tabulated."""
    weights_gy_mm2_per_mu: np.ndarray
    """[kernel Gaussian, depth], with the RBE."""
    nozzle_moments: FermiEygesMoments
    """The variances and covariance of angle and position at the nozzle, as [x or y]."""
    nozzle_distance_mm: float
    water: Medium
    slab: Slab | None

    @property
    def isocentre_variances_mm2(self) -> np.ndarray:
        """The spot's variances in x and y at the isocentre, in vacuum."""
        return self.nozzle_moments.compute_position_variance(self.nozzle_distance_mm)

    def interpolate_weights(self, depth_mm: np.ndarray) -> np.ndarray:
        """Return the [kernel Gaussian, …] weights at each water-equivalent depth."""
        return np.array([np.interp(depth_mm, self.depths_mm, row, right=0) for row in self.weights_gy_mm2_per_mu])

    def compute_variances(self, depth_mm: np.ndarray, z_mm: np.ndarray) -> np.ndarray:
        """Return the [kernel Gaussian, …] variances in mm², as the mean of x and y.

        Args:
            depth_mm: The water-equivalent depth of each point.
            z_mm: The distance of each point downstream from the isocentre.
        """
        slab_distance_mm = np.maximum(z_mm + self.layer.shifter.distance_mm, 0) if self.layer.shifter else 0
        source_mm2 = self.nozzle_moments.compute_position_variance(self.nozzle_distance_mm + z_mm[..., None])
        source_mm2 = source_mm2.mean(axis=-1)
        depth_mm = depth_mm + np.zeros_like(source_mm2)
        return source_mm2 + compute_kernel_variances(self.water, self.slab, self.range_mm, depth_mm, slab_distance_mm)


@dataclass(frozen=True)
class PencilBeamModel:
    """A commissioned machine."""

    beam_model: BeamModel
    hu_table: HuTable
    water: Medium
    """The medium that `hu_table` assigns to 0 HU, in which the kernels were simulated."""
    shifter_media: Mapping[str, Medium]
    kernels: Mapping[ShifterKey | None, Kernels]
    """The kernels by range shifter. The key None is the beam without a range shifter."""

    def convert_ct(self, hu: np.ndarray) -> TissueProperties:
        """Return the stopping power and the scattering power of each voxel of `hu`."""
        table = self.hu_table
        return TissueProperties(table.look_up(table.rsp, hu), table.look_up(table.scattering_power, hu))

    def create_layer_kernels(self, beam: Beam, layer: Layer) -> list[LayerKernel]:
        """Return a kernel for each source Gaussian with protons, or none if the layer stops in its range shifter."""
        beam_model = self.beam_model

        def interpolate(column: np.ndarray) -> np.ndarray:
            return beam_model.interpolate_column(column, layer.energy_mev)

        if layer.shifter:
            assert beam.range_shifter and layer.shifter.wet_mm
            slab = Slab(self.shifter_media[beam.range_shifter], layer.shifter.wet_mm)
            kernels = self.kernels[get_shifter_key(beam.range_shifter, slab.wet_mm)]
            air_path_mm = layer.shifter.distance_mm
        else:
            slab = None
            kernels = self.kernels[None]
            air_path_mm = beam_model.nozzle_distance_mm

        total_range_mm, range_mm_per_mev = kernels.compute_range(float(interpolate(beam_model.mean_energies_mev)))
        range_mm = total_range_mm - (slab.wet_mm if slab else 0)
        depths_mm, weights = kernels.interpolate_weights(range_mm)
        spread_percent = float(interpolate(beam_model.energy_spreads_percent))
        range_spread_mm = range_mm_per_mev * layer.energy_mev * spread_percent / 100
        # The second term is the standard deviation of a uniform distribution over one depth step.
        depths_mm, weights = _blur_in_depth(depths_mm, weights, np.hypot(range_spread_mm, DEPTH_STEP_MM / np.sqrt(12)))
        weights *= RBE * interpolate(beam_model.protons_per_mu)
        depths_mm -= AIR_RSP * air_path_mm

        gaussian_weights = interpolate(beam_model.gaussian_weights)
        sources = zip(
            gaussian_weights / gaussian_weights.sum(),
            interpolate(beam_model.spot_sizes_mm),
            interpolate(beam_model.divergences_rad),
            interpolate(beam_model.correlations),
            strict=True,
        )
        return [
            LayerKernel(
                layer=layer,
                proton_fraction=proton_fraction,
                range_mm=max(range_mm, 1.0),
                depths_mm=depths_mm,
                weights_gy_mm2_per_mu=proton_fraction * weights,
                nozzle_moments=FermiEygesMoments(divergence**2, correlation * size_mm * divergence, size_mm**2),
                nozzle_distance_mm=beam_model.nozzle_distance_mm,
                water=self.water,
                slab=slab,
            )
            for proton_fraction, size_mm, divergence, correlation in sources
            if proton_fraction > 0 and depths_mm[-1] > 0
        ]


def _blur_in_depth(depths_mm: np.ndarray, weights: np.ndarray, sigma_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the depths, extended by three standard deviations, and the blurred [Gaussian, depth] weights."""
    step_mm = depths_mm[1] - depths_mm[0]
    padded = np.pad(weights, [(0, 0), (0, int(3 * sigma_mm / step_mm))])
    padded_depths_mm = depths_mm[0] + step_mm * np.arange(padded.shape[1])
    return padded_depths_mm, gaussian_filter1d(padded, sigma_mm / step_mm, mode="nearest")
