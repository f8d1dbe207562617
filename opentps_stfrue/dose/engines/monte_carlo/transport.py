"""The transport of protons through a range shifter and a CT. It is compiled for both the CPU and CUDA.

A proton's energy is represented by its *residual range* in water. The residual ranges are divided into fixed *levels*,
and a *step* is the straight path on which a proton descends to the next level, or to the next nuclear event. The step
is traced exactly through the voxels, and the multiple scattering that it accumulates is applied at its end.

The steps are defined in residual range and not in space, so a *history* (one proton with its secondaries) draws the
same random numbers for the same purposes on any CT. Its tracks on two similar CTs therefore stay together.

Nuclear events are sampled by Woodcock's method: candidates occur at a rate that no material exceeds, and the material
at each candidate decides whether it is real. An event leaves one proton, whose weight stands for all that are emitted.

Dose to water is scored as track length times the stopping power of water, so it is not divided by a voxel's density.

numba's disk cache notices changes in this file only, so all compiled code is here.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import overload, register_jitable

from opentps_stfrue.dose.physics.stopping_power import AIR_RSP
from opentps_stfrue.runtime.jit import jit_compile

OUTSIDE_MATERIAL = 0
"""The material index of the voxels that surround each grid."""

NORMAL_QUANTILE_BITS = 12
OUTCOME_BITS = 9
LEVEL_LOOKUP_PER_MM = 1
"""Every level starts at a whole multiple of the reciprocal of this."""

# The columns of `PhysicsTables.levels`.
LEVEL_START_MM = 0
LEVEL_DOSE_RATE = 1
LEVEL_DOSE_SLOPE = 2
LEVEL_CANDIDATE_RATE = 3

# The columns of `SourceTables.layers`.
LAYER_RANGE_MM = 0
LAYER_RANGE_SIGMA_MM = 1
LAYER_FIRST_GAUSSIAN_WEIGHT = 2
LAYER_START_DISTANCE_MM = 3
LAYER_SHIFTER_GRID = 4
LAYER_BEAM = 5

_CT_GRID = 0
_MIN_DIRECTION = 1e-9
_ENTRY_OFFSET_MM = 1e-4

# SplitMix64 (Steele, Lea and Flood, OOPSLA 2014).
_STREAM_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_QUANTILE_MASK = np.uint64(2**NORMAL_QUANTILE_BITS - 1)
_OUTCOME_MASK = np.uint64(2**OUTCOME_BITS - 1)


class PhysicsTables(NamedTuple):
    """All that depends on energy and material.

    Attributes:
        level_lookup: The level of each residual range, at `LEVEL_LOOKUP_PER_MM` rows per millimetre.
        levels: [level, column]. The dose rate in MeV/mm is linear in the residual range above the level's start. The
            candidate rate is per millimetre of residual range.
        materials: [level, material, 2]: the relative stopping power, and the scattering power in rad²/mm, at 1 g/cm³.
        channel_probabilities: [level, material, channel]: the cumulative probability that a candidate is an event of
            each channel, which is one kind of collision with one element.
        outcomes: [channel, level, outcome, 3]: equally likely outcomes of an event, as the factor on the residual
            range, the cosine of the deflection and the factor on the weight.
        normal_quantiles: Equally likely values of the standard normal distribution.
    """

    level_lookup: np.ndarray
    levels: np.ndarray
    materials: np.ndarray
    channel_probabilities: np.ndarray
    outcomes: np.ndarray
    normal_quantiles: np.ndarray


class SourceTables(NamedTuple):
    """The spots of a plan. The *beam frame* is IEC 61217's gantry frame, whose z axis points at the source.

    Attributes:
        cumulative_fractions: The fraction of all protons that are in each spot and those before it.
        spot_axes: [spot, x or y, 2]: the position in mm at z = 0, and its change per millimetre of z.
        spot_layers: The layer of each spot.
        layers: [layer, column]. Protons start at the start distance from the isocentre, which is the upstream face of
            the range shifter if the layer has a grid for one, and else the nozzle.
        optics: [layer, Gaussian, x or y, 2, 2]: the matrix from two standard normal values to the offsets of the
            position and of the slope at the start distance.
        beam_frames: [beam, 4, xyz]: the three axes and the origin of the beam frame, in the CT grid's coordinates.
    """

    cumulative_fractions: np.ndarray
    spot_axes: np.ndarray
    spot_layers: np.ndarray
    layers: np.ndarray
    optics: np.ndarray
    beam_frames: np.ndarray


class VoxelGrids(NamedTuple):
    """The CT and each range shifter as voxel grids, concatenated. Each has a border of `OUTSIDE_MATERIAL`.

    Attributes:
        densities: The density of each voxel in g/cm³. Within a grid, x varies fastest.
        materials: The material index of each voxel.
        layouts: [grid, 4]: the sizes in x, y and z with the border, and the index of the first voxel.
        geometry: [grid, 2, xyz]: the outer corner of the border, and the voxel size, in mm. The CT is the first grid,
            and the others are in the beam frame.
    """

    densities: np.ndarray
    materials: np.ndarray
    layouts: np.ndarray
    geometry: np.ndarray


def add_dose(dose: np.ndarray, index: np.uint64, value: float) -> None:
    """Add `value` to one voxel. Each target compiles its own version, because threads on a GPU share `dose`."""
    dose[index] += value


overload(add_dose, target="cpu", inline="always", strict=False)(lambda dose, index, value: add_dose)


@register_jitable
def _mix_bits(state: np.uint64) -> np.uint64:
    state = (state ^ (state >> np.uint64(30))) * _FIRST_MULTIPLIER
    state = (state ^ (state >> np.uint64(27))) * _SECOND_MULTIPLIER
    return state ^ (state >> np.uint64(31))


@register_jitable
def _to_uniform(bits: np.uint64) -> float:
    """Return a value between 0 and 1, exclusive, from the upper 28 of `bits`."""
    return (np.int64(bits >> np.uint64(36)) + 0.5) * 2.0**-28


@register_jitable
def _get_quantile_index(bits: np.uint64, field: int) -> np.uint64:
    return (bits >> np.uint64(field * NORMAL_QUANTILE_BITS)) & _QUANTILE_MASK


@register_jitable
def _combine_normal_axes(u: float, v: float, w: float, first: float, second: float) -> tuple[float, float, float]:
    """Return `first` and `second` times two unit vectors normal to (u, v, w) (Duff et al., JCGT 6(1), 2017)."""
    sign = math.copysign(1.0, w)
    scale = -1.0 / (sign + w)
    product = u * v * scale
    return (
        first * (1.0 + sign * u * u * scale) + second * product,
        first * sign * product + second * (sign + v * v * scale),
        -first * sign * u - second * v,
    )


@register_jitable
def _avoid_zero(direction: float) -> float:
    return math.copysign(max(abs(direction), _MIN_DIRECTION), direction)


@register_jitable
def _find_entry_mm(position_mm: float, direction: float, voxel_mm: float, size: int) -> float:
    """Return the path after which a line has passed the border that faces it, along one axis of a grid."""
    return ((voxel_mm if direction > 0 else voxel_mm * (size - 1)) - position_mm) / direction


@register_jitable
def transport_histories(
    physics: PhysicsTables,
    source: SourceTables,
    grids: VoxelGrids,
    stream: np.uint64,
    history_count: int,
    start: int,
    stop: int,
    dose: np.ndarray,
) -> None:
    """Add the dose of the histories `range(start, stop)` to `dose`, in MeV per voxel of water.

    The `history_count` histories of the random `stream` are distributed systematically over the spots.
    """
    level_lookup, levels, material_table, channel_probabilities, outcomes, normal_quantiles = physics
    cumulative_fractions, spot_axes, spot_layers, layers, optics, beam_frames = source
    densities, materials, layouts, geometry = grids
    sampling_offset = _to_uniform(_mix_bits(stream))

    for history in range(start, stop):
        # Select the spot by bisection.
        fraction = (history + sampling_offset) / history_count
        spot = 0
        last_spot = len(cumulative_fractions) - 1
        while spot < last_spot:
            middle = (spot + last_spot) // 2
            if cumulative_fractions[middle] < fraction:
                spot = middle + 1
            else:
                last_spot = middle
        layer = spot_layers[spot]

        # Sample the phase space in the beam frame. The range includes the energy spread and all range straggling.
        state = _mix_bits(stream + np.uint64(history + 1) * _STREAM_INCREMENT)
        phase_bits = _mix_bits(state)
        state += _STREAM_INCREMENT
        bits = _mix_bits(state)
        gaussian = 0 if _to_uniform(bits) < layers[layer, LAYER_FIRST_GAUSSIAN_WEIGHT] else 1
        range_offset_mm = layers[layer, LAYER_RANGE_SIGMA_MM] * normal_quantiles[_get_quantile_index(bits, 0)]
        range_mm = layers[layer, LAYER_RANGE_MM] + range_offset_mm
        z = layers[layer, LAYER_START_DISTANCE_MM]
        first_normal = normal_quantiles[_get_quantile_index(phase_bits, 0)]
        second_normal = normal_quantiles[_get_quantile_index(phase_bits, 1)]
        x = spot_axes[spot, 0, 0] + z * spot_axes[spot, 0, 1]
        x += optics[layer, gaussian, 0, 0, 0] * first_normal + optics[layer, gaussian, 0, 0, 1] * second_normal
        u = (
            optics[layer, gaussian, 0, 1, 0] * first_normal
            + optics[layer, gaussian, 0, 1, 1] * second_normal
            - spot_axes[spot, 0, 1]
        )
        first_normal = normal_quantiles[_get_quantile_index(phase_bits, 2)]
        second_normal = normal_quantiles[_get_quantile_index(phase_bits, 3)]
        y = spot_axes[spot, 1, 0] + z * spot_axes[spot, 1, 1]
        y += optics[layer, gaussian, 1, 0, 0] * first_normal + optics[layer, gaussian, 1, 0, 1] * second_normal
        v = (
            optics[layer, gaussian, 1, 1, 0] * first_normal
            + optics[layer, gaussian, 1, 1, 1] * second_normal
            - spot_axes[spot, 1, 1]
        )
        w = -1.0 / math.sqrt(1.0 + u * u + v * v)
        u *= -w
        v *= -w
        weight = 1.0
        state += _STREAM_INCREMENT
        optical_depth = -math.log(_to_uniform(_mix_bits(state)))

        # Pass through the range shifter's grid if there is one, and then through the CT's.
        grid = int(layers[layer, LAYER_SHIFTER_GRID])
        while range_mm > 0:
            if grid == _CT_GRID:
                frame = int(layers[layer, LAYER_BEAM])
                x, y, z = (
                    x * beam_frames[frame, 0, 0] + y * beam_frames[frame, 1, 0] + z * beam_frames[frame, 2, 0],
                    x * beam_frames[frame, 0, 1] + y * beam_frames[frame, 1, 1] + z * beam_frames[frame, 2, 1],
                    x * beam_frames[frame, 0, 2] + y * beam_frames[frame, 1, 2] + z * beam_frames[frame, 2, 2],
                )
                u, v, w = (
                    u * beam_frames[frame, 0, 0] + v * beam_frames[frame, 1, 0] + w * beam_frames[frame, 2, 0],
                    u * beam_frames[frame, 0, 1] + v * beam_frames[frame, 1, 1] + w * beam_frames[frame, 2, 1],
                    u * beam_frames[frame, 0, 2] + v * beam_frames[frame, 1, 2] + w * beam_frames[frame, 2, 2],
                )
                x += beam_frames[frame, 3, 0]
                y += beam_frames[frame, 3, 1]
                z += beam_frames[frame, 3, 2]
            x -= geometry[grid, 0, 0]
            y -= geometry[grid, 0, 1]
            z -= geometry[grid, 0, 2]
            voxel_x_mm = geometry[grid, 1, 0]
            voxel_y_mm = geometry[grid, 1, 1]
            voxel_z_mm = geometry[grid, 1, 2]
            voxels_per_mm_x = 1.0 / voxel_x_mm
            voxels_per_mm_y = 1.0 / voxel_y_mm
            voxels_per_mm_z = 1.0 / voxel_z_mm
            size_x = layouts[grid, 0]
            size_y = layouts[grid, 1]
            size_z = layouts[grid, 2]
            first_voxel = layouts[grid, 3]

            air_mm = max(_find_entry_mm(x, _avoid_zero(u), voxel_x_mm, size_x), 0.0)
            air_mm = max(_find_entry_mm(y, _avoid_zero(v), voxel_y_mm, size_y), air_mm)
            air_mm = max(_find_entry_mm(z, _avoid_zero(w), voxel_z_mm, size_z), air_mm) + _ENTRY_OFFSET_MM
            x += air_mm * u
            y += air_mm * v
            z += air_mm * w
            range_mm -= AIR_RSP * air_mm

            level = level_lookup[int(max(range_mm, 0.0) * LEVEL_LOOKUP_PER_MM)]
            is_inside = True
            while is_inside and range_mm > 0:
                index_x = x * voxels_per_mm_x
                index_y = y * voxels_per_mm_y
                index_z = z * voxels_per_mm_z
                if not (0 < index_x < size_x and 0 < index_y < size_y and 0 < index_z < size_z):
                    break

                # The step ends at the start of its level, or at an earlier candidate for a nuclear event.
                level_start_mm = levels[level, LEVEL_START_MM]
                candidate_rate = levels[level, LEVEL_CANDIDATE_RATE]
                remaining_mm = range_mm - level_start_mm
                is_candidate = optical_depth < candidate_rate * remaining_mm
                if is_candidate:
                    remaining_mm = optical_depth / candidate_rate
                step_range_mm = remaining_mm
                dose_slope = weight * levels[level, LEVEL_DOSE_SLOPE]
                end_dose_rate = weight * levels[level, LEVEL_DOSE_RATE]
                end_dose_rate += dose_slope * (range_mm - remaining_mm - level_start_mm)

                # Trace the step through the voxels (Amanatides and Woo, Eurographics 1987).
                voxel = first_voxel + int(index_x) + size_x * (int(index_y) + size_y * int(index_z))
                crossing_x_mm = voxel_x_mm / _avoid_zero(u)
                crossing_y_mm = voxel_y_mm / _avoid_zero(v)
                crossing_z_mm = voxel_z_mm / _avoid_zero(w)
                next_x_mm = (int(index_x) + (1.0 if crossing_x_mm > 0 else 0.0) - index_x) * crossing_x_mm
                next_y_mm = (int(index_y) + (1.0 if crossing_y_mm > 0 else 0.0) - index_y) * crossing_y_mm
                next_z_mm = (int(index_z) + (1.0 if crossing_z_mm > 0 else 0.0) - index_z) * crossing_z_mm
                stride_x = 1 if crossing_x_mm > 0 else -1
                stride_y = size_x if crossing_y_mm > 0 else -size_x
                stride_z = size_x * size_y if crossing_z_mm > 0 else -size_x * size_y
                crossing_x_mm = abs(crossing_x_mm)
                crossing_y_mm = abs(crossing_y_mm)
                crossing_z_mm = abs(crossing_z_mm)
                path_mm = 0.0
                angle_variance = 1e-30
                variance_moment_mm = 0.0
                while True:
                    material = materials[np.uint64(voxel)]
                    if material == OUTSIDE_MATERIAL:
                        is_inside = False
                        break
                    density = densities[np.uint64(voxel)]
                    rsp = density * material_table[level, material, 0]
                    boundary_mm = min(min(next_x_mm, next_y_mm), next_z_mm)
                    length_mm = boundary_mm - path_mm
                    loss_mm = length_mm * rsp
                    is_last = loss_mm >= remaining_mm
                    if is_last:
                        length_mm = remaining_mm / rsp
                        loss_mm = remaining_mm
                    dose_rate = end_dose_rate + dose_slope * (remaining_mm - 0.5 * loss_mm)
                    add_dose(dose, np.uint64(voxel), length_mm * dose_rate)
                    added_variance = length_mm * density * material_table[level, material, 1]
                    angle_variance += added_variance
                    variance_moment_mm += added_variance * (path_mm + 0.5 * length_mm)
                    remaining_mm -= loss_mm
                    if is_last:
                        path_mm += length_mm
                        break
                    path_mm = boundary_mm
                    voxel += stride_x if next_x_mm <= boundary_mm else 0
                    voxel += stride_y if next_y_mm <= boundary_mm else 0
                    voxel += stride_z if next_z_mm <= boundary_mm else 0
                    next_x_mm += crossing_x_mm if next_x_mm <= boundary_mm else 0.0
                    next_y_mm += crossing_y_mm if next_y_mm <= boundary_mm else 0.0
                    next_z_mm += crossing_z_mm if next_z_mm <= boundary_mm else 0.0
                range_mm -= step_range_mm - remaining_mm
                optical_depth -= candidate_rate * (step_range_mm - remaining_mm)

                # Deflect the proton about the point at which the step's scattering is centred.
                state += _STREAM_INCREMENT
                bits = _mix_bits(state)
                angle_sigma = math.sqrt(angle_variance)
                first_normal = normal_quantiles[_get_quantile_index(bits, 0)]
                second_normal = normal_quantiles[_get_quantile_index(bits, 1)]
                change_u, change_v, change_w = _combine_normal_axes(
                    u, v, w, angle_sigma * first_normal, angle_sigma * second_normal
                )
                hinge_mm = variance_moment_mm / angle_variance
                x += hinge_mm * u
                y += hinge_mm * v
                z += hinge_mm * w
                scale = 1.0 / math.sqrt(
                    1.0 + angle_variance * (first_normal * first_normal + second_normal * second_normal)
                )
                u = scale * (u + change_u)
                v = scale * (v + change_v)
                w = scale * (w + change_w)
                x += (path_mm - hinge_mm) * u
                y += (path_mm - hinge_mm) * v
                z += (path_mm - hinge_mm) * w
                if not is_inside:
                    break
                if not is_candidate:
                    range_mm = level_start_mm
                    level -= 1
                    continue

                optical_depth = -math.log(_to_uniform(bits))
                state += _STREAM_INCREMENT
                bits = _mix_bits(state)
                threshold = _to_uniform(bits)
                if threshold < channel_probabilities[level, material, channel_probabilities.shape[2] - 1]:
                    channel = 0
                    while threshold >= channel_probabilities[level, material, channel]:
                        channel += 1
                    outcome = (bits >> np.uint64(2 * NORMAL_QUANTILE_BITS)) & _OUTCOME_MASK
                    range_mm *= outcomes[channel, level, outcome, 0]
                    cosine = outcomes[channel, level, outcome, 1]
                    weight *= outcomes[channel, level, outcome, 2]
                    first_normal = normal_quantiles[_get_quantile_index(bits, 0)]
                    second_normal = normal_quantiles[_get_quantile_index(bits, 1)]
                    scale = math.sqrt(
                        (1.0 - cosine * cosine) / (first_normal * first_normal + second_normal * second_normal)
                    )
                    change_u, change_v, change_w = _combine_normal_axes(
                        u, v, w, scale * first_normal, scale * second_normal
                    )
                    u = cosine * u + change_u
                    v = cosine * v + change_v
                    w = cosine * w + change_w
                    level = level_lookup[int(range_mm * LEVEL_LOOKUP_PER_MM)]

            if grid == _CT_GRID or w >= 0:
                break
            x += geometry[grid, 0, 0]
            y += geometry[grid, 0, 1]
            z += geometry[grid, 0, 2]
            grid = _CT_GRID


@jit_compile
def transport_on_cpu(
    physics: PhysicsTables,
    source: SourceTables,
    grids: VoxelGrids,
    stream: np.uint64,
    history_count: int,
    start: int,
    stop: int,
    dose: np.ndarray,
) -> None:
    """Run `transport_histories` in the calling thread."""
    transport_histories(physics, source, grids, stream, history_count, start, stop, dose)
