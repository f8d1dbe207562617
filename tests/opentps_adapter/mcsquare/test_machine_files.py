"""The machine files that are written for MCsquare, and the doses that MCsquare calculates from them."""

import numpy as np
import pytest

from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.opentps_adapter.mcsquare import runner
from opentps_stfrue.opentps_adapter.mcsquare.machine_files import write_machine_files
from opentps_stfrue.treatment.plan import RBE, RangeShifterSetting
from tests.builders.engine_doses import TANK_GRID, create_shifted_plan, simulate_mcsquare_doses
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates
from tests.builders.machines import format_beam_model, read_pstar, write_beam_model, write_scanner
from tests.builders.plans import create_spot_plan

WIDE_TANK = create_centred_image(np.zeros((10, 90, 10)), (20, 2, 20))
WIDE_TANK_VOXEL_KG = 20 * 20 * 2 * 1e-6


def simulate_depth_doses(machine, scenarios):
    return [dose.sum(axis=(0, 2)) for dose in simulate_mcsquare_doses(machine, scenarios, 3000)]


def test_write_machine_files_writes_corrected_scanner_and_shifter_materials(tmp_path):
    (tmp_path / "model.txt").write_text(format_beam_model().replace("RS_material = 64", "RS_material = 75"))
    machine = load_machine(tmp_path / "model.txt", write_scanner(tmp_path / "scanner", "3000 4.43\n", "2950 74\n"))
    write_machine_files(machine, [100], tmp_path)
    for name, reference_name in {"ABS_Resin": "ABS_Resin", "Ti-6Al-4V": "titanium"}.items():
        table = np.loadtxt(tmp_path / "Materials" / name / "G4_Stop_Pow.dat")
        assert np.interp(200, *table.T) == pytest.approx(read_pstar(reference_name, 200), rel=0.015)
    assert "Component 73 titanium" in (tmp_path / "Materials" / "Ti-6Al-4V" / "Material_Properties.dat").read_text()


@pytest.mark.parametrize(
    "optics",
    [{"correlations": (0, 0)}, {"correlations": (-0.5, 0.5)}, {"correlations": (1, 1)}, {"divergence": 0}],
    ids=["zero", "interpolates to zero", "one", "parallel beam"],
)
def test_mcsquare_degenerate_optics_conserves_energy(tmp_path, optics):
    machine = load_machine(write_beam_model(tmp_path / "model.txt", **optics), write_scanner(tmp_path))
    (depth_dose,) = simulate_depth_doses(machine, [(WIDE_TANK, create_spot_plan(150))])
    absorbed_mev = depth_dose.sum() / RBE * WIDE_TANK_VOXEL_KG / 1.602e-13 / 1.5e8
    assert 0.92 * 150 < absorbed_mev < 150  # Neutrons and photons carry away about 5%.


@pytest.mark.parametrize("name", ["RS=5cm", "RS#2"])
def test_mcsquare_special_character_in_shifter_id_shortens_range_by_wet(tmp_path, name):
    machine = load_machine(write_beam_model(tmp_path / "model.txt", shifter_id=name), write_scanner(tmp_path))
    plans = [create_spot_plan(150), create_shifted_plan(150, name, 200, None)]
    open_dose, shifted_dose = simulate_depth_doses(machine, [(WIDE_TANK, plan) for plan in plans])
    assert 2 * (open_dose.argmax() - shifted_dose.argmax()) == pytest.approx(40, abs=2)


def test_mcsquare_first_hu_of_material_and_hu_above_table_are_titanium(tmp_path):
    machine = load_machine("generic", write_scanner(tmp_path, "2999 2.6\n3000 4.54\n4000 4.54\n", "3000 73\n"))
    grid = create_centred_image(np.zeros((8, 170, 8)), (10, 1, 10))
    is_plate = np.abs(get_voxel_coordinates(grid)[1] + 70) < 10
    cts = [create_painted_image(grid, (is_plate, hu), background=0) for hu in (0, 3000, 6000)]
    profiles = simulate_depth_doses(machine, [(ct, create_spot_plan(150)) for ct in cts])
    water_mm, *titanium_mm = (np.flatnonzero(profile > 0.6 * profile[60:].max())[-1] for profile in profiles)
    titanium_rsp = 4.54 * read_pstar("titanium", 100) / read_pstar("Water", 100)
    np.testing.assert_allclose(water_mm - np.array(titanium_mm), 20 * (titanium_rsp - 1), atol=1.5)


def test_unlist_unused_materials_changes_no_dose(generic, monkeypatch):
    """The beam crosses a range shifter and every material of the scanner table."""
    y_mm = get_voxel_coordinates(TANK_GRID)[1]
    slabs = ((y_mm > -90 + 2 * index, hu) for index, hu in enumerate(range(-1000, 1700, 45)))
    scenario = (create_painted_image(TANK_GRID, *slabs), create_spot_plan(180, shifter=RangeShifterSetting(200, None)))
    dose = simulate_mcsquare_doses(generic, [scenario], 6000)
    monkeypatch.setattr(runner, "unlist_unused_materials", lambda directory: None)
    np.testing.assert_array_equal(dose, simulate_mcsquare_doses(generic, [scenario], 6000))
