"""What depends only on the plan is cached, and any change to its inputs invalidates it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.dose.engines.monte_carlo.engine import MonteCarloEngine
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.opentps_adapter.images import to_ct_image
from opentps_stfrue.opentps_adapter.mcsquare.executable import SHIPPED_MCSQUARE_DIRECTORY
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.pipeline.inputs.loading import load_structures
from opentps_stfrue.runtime import cache
from opentps_stfrue.runtime.hashing import compute_digest
from opentps_stfrue.simulation.phantom import create_neck_phantom
from tests.builders.dicom_files import create_circle, create_override_attributes, write_rtstruct
from tests.builders.images import create_centred_image
from tests.builders.plans import create_spot_plan


@pytest.fixture
def count_cache_entries(tmp_path, monkeypatch):
    """Enable the cache in a temporary directory, and return a function that counts its entries."""
    monkeypatch.setenv("STFRUE_CACHE_GB", "1")
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)
    return lambda: len(list(tmp_path.glob("plans/*")))


@pytest.mark.usefixtures("count_cache_entries")
def test_cached_dose_is_recalculated_when_any_input_changes(tmp_path, monkeypatch):
    simulated_doses = []
    simulate_dose = MonteCarloEngine._simulate_directly

    def simulate_first_dose_only(*arguments):
        simulated_doses.append(simulated_doses[0] if simulated_doses else simulate_dose(*arguments))
        return simulated_doses[0]

    monkeypatch.setattr(MonteCarloEngine, "_simulate_directly", simulate_first_dose_only)
    scanner = shutil.copytree(SHIPPED_MCSQUARE_DIRECTORY / "Scanners" / "UCL_Toshiba", tmp_path / "scanner")
    beam_model = tmp_path / "bdl"
    shutil.copyfile(SHIPPED_MCSQUARE_DIRECTORY / "BDL" / "BDL_default_DN_RangeShifter.txt", beam_model)
    water_hu = np.zeros((10, 60, 10))

    def count_simulations(hu=water_hu, plan=None, spacing_mm=(2, 2, 2), **options):
        previous_count = len(simulated_doses)
        ct = to_ct_image(create_centred_image(hu, spacing_mm), "ct")
        options = {"beam_model": beam_model, "scanner": scanner, "primaries": 1200} | options
        stfrue.calculate_dose(ct, to_proton_plan(plan or create_spot_plan()), **options)
        return len(simulated_doses) - previous_count

    assert count_simulations() == 1
    assert count_simulations() == 0
    assert count_simulations(plan=replace(create_spot_plan(), source="renamed")) == 0
    changes = [
        {"hu": water_hu + 3 * (np.arange(water_hu.size).reshape(water_hu.shape) == 77)},
        {"spacing_mm": (2, 2, 2.01)},
        {"plan": create_spot_plan(spots=[(0.1, 0)])},
        {"plan": replace(create_spot_plan(), fraction_count=2)},
        {"plan": create_spot_plan(couch_deg=0.1)},
        {"primaries": 2400},
        {"seed": 1},
    ]
    assert [count_simulations(**change) for change in changes] == [1] * len(changes)
    for path, old_text, new_text in (
        (beam_model, "98511877.6", "98511877.7"),
        (scanner / "HU_Density_Conversion.txt", "1.053", "1.054"),
        (scanner / "HU_Material_Conversion.txt", "44", "17"),
    ):
        path.write_text(path.read_text().replace(old_text, new_text))
        assert count_simulations() == 1


def test_cached_priors_equal_computed_priors(count_cache_entries):
    ct, _ = create_neck_phantom(4.0)
    computed_bone = stfrue.segment(to_ct_image(ct, "ct")).bone.imageArray
    cached_bone = stfrue.segment(to_ct_image(ct, "ct")).bone.imageArray
    assert count_cache_entries() == 1
    assert computed_bone.any()
    np.testing.assert_array_equal(cached_bone, computed_bone)
    less_dense_bone = stfrue.segment(to_ct_image(ct * 0.9 - 100, "ct")).bone.imageArray
    assert count_cache_entries() == 2
    assert less_dense_bone.sum() < computed_bone.sum()


def test_cached_structures_equal_rasterised_structures(count_cache_entries, tmp_path):
    ct = Scan(create_centred_image(np.zeros((8, 20, 20))), "ct")
    path = tmp_path / "rs.dcm"
    for radius_mm in (9, 9, 30):
        sphere = [create_circle(radius_mm, z) for z in (-1, 1, 3)]
        contours = {"Ball": sphere, "Empty": [], "Plate": [create_circle(5, 1)]}
        write_rtstruct(path, contours, observed={"Plate": create_override_attributes(REL_STOP_RATIO=3)})
        load_structures(path, ct)
        entry_count = count_cache_entries()
        cached_set = load_structures(path, ct)
        assert count_cache_entries() == entry_count > 0
        rasterised_set = read_structure_set(path).rasterise_structures(ct)
        assert list(map(digest_structure, cached_set.structures)) == list(
            map(digest_structure, rasterised_set.structures)
        )


def digest_structure(structure):
    return compute_digest(
        structure.name,
        str(structure.box),
        structure.mask,
        structure.extends_beyond_image,
        structure.observation,
        structure.sample_indices,
        float(structure.voxels_per_sample),
        float(structure.outside_voxel_count),
        structure.partial_volume,
    )
