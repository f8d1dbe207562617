"""How much of a known anatomical change the sCT recovers, in water-equivalent thickness (WET)."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.field_of_view import find_field_of_view
from opentps_stfrue.imaging.grid import create_image_like, crop_image, get_array_view, get_mask_array, get_spacing_zyx
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.simulation.cbct import simulate_cbct
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from opentps_stfrue.simulation.scanner import CbctScanner
from opentps_stfrue.simulation.tissue_changes import TissueChanges, simulate_immobilisation_mask
from opentps_stfrue.simulation.treatment_day import add_ct_noise, select_scanned_region
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, load_bundle
from opentps_stfrue.synthesis.prediction import SctEstimate, predict_synthetic_ct
from opentps_stfrue.synthesis.preprocessing import build_network_input
from opentps_stfrue.synthesis.priors import segment_priors
from opentps_stfrue.training.metrics.wet import compute_midplane_wet_mm
from tests import public_data
from tests.builders.image_space_cbct import change_weight, simulate_image_space_cbct

type CbctSimulator = Callable[[sitk.Image, np.random.Generator], sitk.Image]

SIMULATORS: dict[str, CbctSimulator] = {
    "projected": lambda ct, rng: simulate_cbct(ct, CbctScanner.sample_randomly(rng, fov_diameter_mm=460), rng),
    "drawn": partial(simulate_image_space_cbct, field_mm=460),
}
_UNCHANGED = "unchanged"


def synthesize_aligned(
    bundle: ModelBundle, cbct: sitk.Image, planning_ct: sitk.Image
) -> tuple[SctEstimate, np.ndarray]:
    """Return the network's sCT and the field of view for two aligned images on one grid."""
    priors = segment_priors(planning_ct)
    config = bundle.card.input_config
    fov = find_field_of_view(cbct, planning_ct, priors.body, sitk.Euler3DTransform())
    network_input = build_network_input(cbct, planning_ct, priors, fov, config.uses_shading_correction, config.guided)
    return predict_synthetic_ct(bundle, network_input, get_array_view(planning_ct))[0], get_mask_array(fov)


def compute_recovered_fraction(true_change_mm: np.ndarray, sct_change_mm: np.ndarray) -> float:
    """Return the fraction of the true WET change that the sCT shows, over the rays that cross the change."""
    crosses_change = np.abs(true_change_mm) > 0.2 * np.percentile(np.abs(true_change_mm[true_change_mm != 0]), 90)
    recovered_mm = (sct_change_mm * np.sign(true_change_mm))[crosses_change].sum()
    return float(recovered_mm / np.abs(true_change_mm[crosses_change]).sum())


def measure_changes(simulator: str, work_directory: Path, small: bool) -> Figures:
    """Scan the neck and the chest of each test patient with and without one change at a time."""
    bundle = load_bundle("starter")
    fractions_by_change = defaultdict(list)
    for seed, ct_path in enumerate(list(public_data.list_cts("head-neck", "test").values())[: 1 if small else None]):
        rng = np.random.default_rng(seed)
        ct = read_image(ct_path).image
        spacing_mm = get_spacing_zyx(ct)
        ct = crop_image(ct, find_bounding_box(get_array_view(ct) > -500, 40 / spacing_mm * (0, 1, 1)))
        slice_count = round(90 / spacing_mm[0])
        lung_areas = TissueChanges(get_array_view(ct), spacing_mm).lung.sum(axis=(1, 2))
        neck_start = ct.GetDepth() // 2
        chest_start = max(int(lung_areas.argmax()) - slice_count // 2, 0)
        for start, simulate_changes in ((neck_start, _simulate_skin_changes), (chest_start, _simulate_lung_changes)):
            slab = select_scanned_region(ct[:, :, start : start + slice_count], rng)[0]
            hu_by_change = simulate_changes(slab, rng)
            if len(hu_by_change) > 1:
                for name, fractions in _measure_slab(bundle, slab, hu_by_change, simulator, seed, rng).items():
                    fractions_by_change[name].append(fractions)
    return {
        name: {
            "patients": len(fractions),
            "recovered": np.mean(fractions, axis=0)[0].round(3),
            "minimum": np.min(fractions, axis=0)[0].round(3),
            "against_the_true_ct": np.percentile(np.array(fractions)[:, 1], [0, 50, 100]).round(2).tolist(),
        }
        for name, fractions in fractions_by_change.items()
    }


def _measure_slab(
    bundle: ModelBundle,
    slab: sitk.Image,
    hu_by_change: dict[str, np.ndarray],
    simulator: str,
    scanner_seed: int,
    rng: np.random.Generator,
) -> dict[str, list[float]]:
    """Return each change's recovered fraction, relative to the unchanged sCT and to the unchanged true CT.

    All CBCTs share one scanner. The planning CT differs from each of them by set-up and posture.
    """
    spacing_mm = get_spacing_zyx(slab)
    unchanged_hu = hu_by_change[_UNCHANGED]
    posture = AnatomicalVariation(0, 0, 1, 1, 2.5, 1.2, 0.6)
    noiseless_ct = posture.create_planning_ct(create_image_like(unchanged_hu, slab), rng)
    planning_ct = create_image_like(add_ct_noise(get_array_view(noiseless_ct), rng), slab)
    sct_hu = {}
    common_fov = np.ones(unchanged_hu.shape, bool)
    for name, hu in hu_by_change.items():
        cbct = SIMULATORS[simulator](create_image_like(hu, slab), np.random.default_rng(scanner_seed))
        estimate, fov = synthesize_aligned(bundle, cbct, planning_ct)
        sct_hu[name] = estimate.hu
        common_fov &= fov
    body = TissueChanges(unchanged_hu, spacing_mm).body
    true_wet_mm = {name: compute_midplane_wet_mm(hu, body, common_fov, spacing_mm) for name, hu in hu_by_change.items()}
    sct_wet_mm = {name: compute_midplane_wet_mm(hu, body, common_fov, spacing_mm) for name, hu in sct_hu.items()}
    return {
        name: [
            compute_recovered_fraction(true_wet_mm[name] - true_wet_mm[_UNCHANGED], sct_wet_mm[name] - baseline_mm)
            for baseline_mm in (sct_wet_mm[_UNCHANGED], true_wet_mm[_UNCHANGED])
        ]
        for name in hu_by_change
        if name != _UNCHANGED
    }


def _simulate_skin_changes(ct: sitk.Image, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Move the skin in and out under a mask that was moulded on the planning day."""
    spacing_mm = get_spacing_zyx(ct)
    mask_hu = simulate_immobilisation_mask(TissueChanges(get_array_view(ct), spacing_mm).body, spacing_mm, 0, rng)
    cts = {_UNCHANGED: ct} | {f"skin {gain_mm:+} mm": change_weight(ct, -gain_mm, rng) for gain_mm in (-8, 8)}
    hu_by_change = {}
    for name, changed_ct in cts.items():
        hu = get_array_view(changed_ct)
        hu_by_change[name] = np.maximum(hu, np.where(TissueChanges(hu, spacing_mm).body, AIR_HU, mask_hu))
    return hu_by_change


def _simulate_lung_changes(ct: sitk.Image, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Add an effusion, and make the lung denser, if `ct` shows over 100 cm³ of lung."""
    anatomy = TissueChanges(get_array_view(ct), get_spacing_zyx(ct))
    added_hu = {"effusion": anatomy.simulate_effusion(30), "lung +50 HU": anatomy.simulate_lung_density_change(50)}
    has_lung = anatomy.lung.sum() * anatomy.spacing_mm.prod() > 100e3
    return {_UNCHANGED: anatomy.hu} | {name: anatomy.hu + hu for name, hu in added_hu.items() if has_lung}


if __name__ == "__main__":
    run_benchmarks(__doc__, {f"changes-{name}": partial(measure_changes, name) for name in SIMULATORS})
