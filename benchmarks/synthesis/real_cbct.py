"""The starter model on the real pancreas CBCT. No CT of that day exists, so the planning CT is a rough reference."""

from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from matplotlib.figure import Figure
from scipy import ndimage

from benchmarks.measure import Figures, run_benchmarks, run_command
from benchmarks.synthesis.changes import compute_recovered_fraction, synthesize_aligned
from benchmarks.synthesis.real_references import read_images
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_spacing_zyx, resample_image
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.imaging.morphology import dilate, erode, get_in_plane_spacing
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.synthesis.contrast_agent import remove_contrast_agent
from opentps_stfrue.synthesis.preprocessing import build_network_input
from opentps_stfrue.synthesis.priors import segment_priors
from opentps_stfrue.synthesis.segmentation import segment_body
from opentps_stfrue.training.metrics.wet import compute_midplane_wet_mm
from tests import public_data


def _read_scans(small: bool) -> tuple[sitk.Image, sitk.Image]:
    """Return the CBCT and the planning CT, both on the planning CT's grid."""
    directory = public_data.unpack_dataset("pancreas")
    planning_ct = read_scan(directory / "planning-ct").image
    if small:
        planning_ct = planning_ct[:, :, 14:24]
    return resample_image(read_scan(directory / "cbct").image, planning_ct, AIR_HU), planning_ct


def _run_synthesis(output_directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the sCT and the field of view that `stfrue synthesize` writes."""
    directory = public_data.unpack_dataset("pancreas")
    run_command("synthesize", output_directory, "--cbct", directory / "cbct", "--pct", directory / "planning-ct")
    sct, fov = (
        sitk.GetArrayFromImage(read_image(output_directory / f"{name}.nii.gz").image) for name in ("sct", "fov")
    )
    return sct, fov > 0


def measure_agreement(work_directory: Path, small: bool) -> Figures:
    """Compare the sCT with both scans, and draw every slice into the work directory."""
    cbct, planning_ct = _read_scans(small)
    if small:
        estimate, fov = synthesize_aligned(load_bundle("starter"), cbct, planning_ct)
        sct_hu = estimate.hu
    else:
        sct_hu, fov = _run_synthesis(work_directory / "result")
    network_input = build_network_input(
        cbct, planning_ct, segment_priors(planning_ct), create_image_like(fov, planning_ct), True, True
    )
    deformed_hu = network_input.deformed_planning_hu
    box = find_bounding_box(fov & network_input.body, (0, 30, 30))
    sct_hu = sct_hu[box]
    unenhanced_hu = remove_contrast_agent(
        get_array_view(planning_ct), network_input.body, network_input.bone, network_input.spacing_mm
    )
    cbct_hu = get_array_view(cbct)[box]
    planning_hu = get_array_view(planning_ct)[box]
    fov = fov[box]
    body = network_input.body[box]
    _draw_slices(cbct_hu, sct_hu, planning_hu, work_directory)

    in_plane_mm = get_in_plane_spacing(get_spacing_zyx(planning_ct))
    soft_tissue = fov & (np.abs(planning_hu) < 200) & (np.abs(sct_hu) < 200)
    is_enhanced = unenhanced_hu[box] != planning_hu
    interior = erode(fov & body, 15.0, in_plane_mm)
    daily_gas = interior & (cbct_hu < -750)
    vanished_gas = interior & (planning_hu < -750) & (cbct_hu > -400)
    soft_interior = interior & erode(soft_tissue, 3.0, in_plane_mm)
    references = {"CBCT": cbct_hu, "planning CT": planning_hu, "deformed planning CT": deformed_hu[box]}
    gradients = [_compute_gradient(hu)[:, soft_interior].ravel() for hu in (sct_hu, *references.values())]
    return {
        "soft_tissue": {
            name: _summarise_difference((hu - planning_hu)[soft_tissue])
            for name, hu in (("sCT", sct_hu), ("raw CBCT", cbct_hu))
        },
        "unenhanced_soft_tissue": _summarise_difference((sct_hu - planning_hu)[soft_tissue & ~is_enhanced]),
        "enhanced_tissue_median_hu": {
            name: float(np.median(hu[is_enhanced & soft_tissue]))
            for name, hu in (("sCT", sct_hu), ("planning CT", planning_hu))
        },
        "daily_gas_is_gas": round((sct_hu[daily_gas] < -500).mean(), 3),
        "vanished_gas_is_tissue": round((sct_hu[vanished_gas] > -500).mean(), 3),
        "edge_correlation": dict(zip(references, np.corrcoef(gradients)[0, 1:].round(2), strict=True)),
        "skin_step_mm": _compute_skin_steps_mm(sct_hu, fov, in_plane_mm),
        "fov_edge_step_hu": {
            name: _compute_edge_step_hu(hu, fov, body & (np.abs(planning_hu) < 200))
            for name, hu in (("sCT", sct_hu), ("planning CT", planning_hu))
        },
    }


def _summarise_difference(difference_hu: np.ndarray) -> Figures:
    return {
        "median_abs_hu": float(np.median(np.abs(difference_hu))),
        "median_hu": float(np.median(difference_hu)),
        "mean_hu": round(float(difference_hu.mean()), 1),
    }


def _compute_gradient(hu: np.ndarray) -> np.ndarray:
    return np.array(np.gradient(ndimage.gaussian_filter(hu, (0, 1.5, 1.5)), axis=(1, 2)))


def _compute_edge_step_hu(hu: np.ndarray, fov: np.ndarray, soft_tissue: np.ndarray) -> float:
    """Return the mean difference between neighbouring soft-tissue pixels across the edge of the field of view."""
    steps_hu = []
    for axis in (1, 2):
        is_edge = np.diff(fov, axis=axis) & np.delete(soft_tissue, 0, axis) & np.delete(soft_tissue, -1, axis)
        steps_hu.append(np.abs(np.diff(hu, axis=axis))[is_edge])
    return round(float(np.concatenate(steps_hu).mean()), 1)


def _compute_skin_steps_mm(hu: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray) -> Figures:
    """Return the median and the largest step of the front skin between the two pixels on each side of the field's edge.

    The slope of the skin, which is taken from the next pair of pixels on each side, is subtracted.
    """
    steps_mm = []
    for slice_hu, slice_fov in zip(hu, fov, strict=True):
        columns = np.flatnonzero((slice_hu > -500).any(axis=0))
        rows = (slice_hu[:, columns] > -500).argmax(axis=0).clip(1)
        outer_hu, inner_hu = slice_hu[rows - 1, columns], slice_hu[rows, columns]
        slopes_mm = np.diff(rows - (inner_hu + 500) / (inner_hu - outer_hu).clip(1)) * spacing_mm[1]
        edges = np.flatnonzero(np.diff(slice_fov[rows, columns])[2:-2]) + 2
        steps_mm += np.abs(slopes_mm[edges] - (slopes_mm[edges - 2] + slopes_mm[edges + 2]) / 2).tolist()
    return {"median": round(float(np.median(steps_mm)), 2), "largest": round(max(steps_mm), 2)}


def _draw_slices(cbct_hu: np.ndarray, sct_hu: np.ndarray, planning_hu: np.ndarray, directory: Path) -> None:
    for start in range(0, len(sct_hu), 12):
        figure = Figure((13, 13), layout="constrained")
        for z, axes in enumerate(figure.subplots(6, 2).flat, start=start):
            axes.set_axis_off()
            if z < len(sct_hu):
                axes.imshow(np.hstack([cbct_hu[z] + 200, sct_hu[z], planning_hu[z]]), "gray", vmin=-450, vmax=350)
        figure.savefig(directory / f"slices-{start:02}.png", dpi=150)


def measure_inserted_changes(work_directory: Path, small: bool, dataset_name: str = "pancreas") -> Figures:
    """Insert one change at a time into a real CBCT, and return the fraction of its WET that the sCT recovers."""
    if dataset_name == "pancreas":
        cbct, planning_ct = _read_scans(small)
    else:
        cbct, planning_ct = itemgetter("cbct", "pct")(read_images(dataset_name, small))
    bundle = load_bundle("starter")
    spacing_mm = get_spacing_zyx(planning_ct)
    attenuation = get_array_view(cbct) - AIR_HU
    baseline, fov = synthesize_aligned(bundle, cbct, planning_ct)
    body = segment_body(baseline.hu, spacing_mm)
    changes = _define_changes(dataset_name, baseline.hu, attenuation, body, fov, spacing_mm)
    figures: Figures = {}
    for name, (mask, inserted_attenuation, true_hu) in list(changes.items())[: 1 if small else None]:
        changed_cbct = create_image_like(np.where(mask, inserted_attenuation, attenuation) + AIR_HU, cbct)
        changed_sct_hu = synthesize_aligned(bundle, changed_cbct, planning_ct)[0].hu
        # The rays start at the edge of the field of view, which lies inside the body.
        baseline_mm, true_mm, sct_mm = (
            compute_midplane_wet_mm(hu, body & fov, fov, spacing_mm)
            for hu in (baseline.hu, np.where(mask, true_hu, baseline.hu), changed_sct_hu)
        )
        figures[name] = {
            "cc": round(mask.sum() * spacing_mm.prod() / 1000),
            "recovered": round(compute_recovered_fraction(true_mm - baseline_mm, sct_mm - baseline_mm), 3),
        }
    return figures


def _define_changes(
    dataset_name: str,
    sct_hu: np.ndarray,
    attenuation: np.ndarray,
    body: np.ndarray,
    fov: np.ndarray,
    spacing_mm: np.ndarray,
) -> dict[str, tuple[np.ndarray, np.ndarray, float | np.ndarray]]:
    """Return each change's mask, its CBCT attenuation and its true HU.

    The attenuation is this CBCT's own for gas, air or nearby tissue, so that shading, scatter and noise remain.
    """
    in_plane_mm = get_in_plane_spacing(spacing_mm)
    interior = erode(fov & body, 15.0, in_plane_mm)
    tissue = sct_hu > -300
    z, y, x = np.ogrid[tuple(map(slice, sct_hu.shape))]
    centre = np.argwhere(interior).mean(axis=0) + (0, 0, -45) / spacing_mm
    offsets_mm = [(index - centre[axis]) * spacing_mm[axis] for axis, index in enumerate((z, y, x))]
    sphere = sum(offset_mm**2 for offset_mm in offsets_mm) < 15**2
    soft_tissue = (fov & (np.abs(sct_hu) < 150)).astype("f4")
    local_weight = ndimage.uniform_filter(soft_tissue, (3, 61, 61)).clip(0.01)
    water_attenuation = ndimage.uniform_filter(attenuation * soft_tissue, (3, 61, 61)) / local_weight
    cavities = body & fov & ~tissue & erode(body, 8.0, in_plane_mm)
    is_lung_slice = z >= find_bounding_box(fov)[0].stop - 8
    bowel_gas = cavities & interior & ~is_lung_slice
    dorsal_lung = cavities & is_lung_slice & (y > centre[1])
    skin = fov & body & dilate(fov & ~body, 8.0, in_plane_mm)
    air_attenuation = np.resize(attenuation[fov & ~dilate(body, 4.0, in_plane_mm)], attenuation.shape)
    skin_loss = {"8 mm lost at the skin": (skin, air_attenuation, AIR_HU)}
    if dataset_name == "real-phantom":
        return {"new gas, 30 mm across": (sphere & tissue, air_attenuation, AIR_HU)} | skin_loss
    if dataset_name == "real-thorax":
        is_dorsal = y > find_bounding_box(cavities)[1].stop - 45 / spacing_mm[1]
        return skin_loss | {
            "effusion": (dilate(cavities & is_dorsal, 2.0, in_plane_mm) & (sct_hu < 0) & fov, water_attenuation, 0),
            "lung 50 HU denser": (cavities, attenuation + 50 * water_attenuation / 1000, sct_hu + 50),
        }
    gas_attenuation = np.resize(attenuation[erode(bowel_gas, 2.0, in_plane_mm)], attenuation.shape)
    return {
        "new gas, 30 mm across": (sphere & tissue, gas_attenuation, AIR_HU),
        "gas filled": (dilate(bowel_gas, 2.0, in_plane_mm) & (sct_hu < 0), water_attenuation, 0),
        **skin_loss,
        "effusion": (dilate(dorsal_lung, 2.0, in_plane_mm) & (sct_hu < 0) & fov, water_attenuation, 0),
    }


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {"real-agreement": measure_agreement}
        | {
            f"inserted-{name}": partial(measure_inserted_changes, dataset_name=name)
            for name in ("pancreas", "real-thorax", "real-phantom")
        },
    )
