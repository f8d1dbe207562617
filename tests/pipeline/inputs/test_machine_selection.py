"""Selecting a beam model by a plan's TreatmentMachineName."""

import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.pipeline.inputs.machine_selection import select_machine
from opentps_stfrue.settings.options import MachineOptions
from opentps_stfrue.settings.site_file import load_site
from opentps_stfrue.treatment.plan import PlanMetadata
from tests.builders.machines import write_beam_model
from tests.builders.plans import create_spot_plan


@pytest.fixture
def site(tmp_path):
    for name, protons_per_mu in {"default": 1e8, "room1": 2e8, "room2": 3e8, "matched": 2e8}.items():
        write_beam_model(tmp_path / f"{name}.txt", protons_per_mu=protons_per_mu)
    (tmp_path / "site.toml").write_text(
        "beam_model = 'default.txt'\nscanner = 'generic'\n"
        "[beam_models]\nTR1 = 'room1.txt'\nTR2 = 'room2.txt'\n'Room 3' = 'matched.txt'\n"
    )
    return load_site(tmp_path / "site.toml")


def create_plan(*machine_names):
    return create_spot_plan(metadata=PlanMetadata(machine_names=frozenset(machine_names)))


@pytest.mark.parametrize(
    ("machine_names", "protons_per_mu"),
    [(["TR1"], 2e8), (["tr2"], 3e8), (["TR1", "Room 3"], 2e8), (["RESEARCH"], 1e8), ([], 1e8)],
)
def test_select_machine_follows_site_file(site, machine_names, protons_per_mu):
    machine = select_machine(create_plan(*machine_names), site.make_paths_absolute().get_machine_options())
    assert machine.beam_model.protons_per_mu[0] == protons_per_mu


@pytest.mark.parametrize(
    ("machine_names", "message"), [(["TR4"], 'gives "TR4" no beam model'), (["TR1", "TR2"], "different beam models")]
)
def test_select_machine_unmapped_or_different_machines_raises(site, machine_names, message):
    with pytest.raises(InputError, match=message):
        select_machine(create_plan(*machine_names), site.get_machine_options())


def test_select_machine_option_that_contradicts_site_file_raises(site, tmp_path):
    options = site.override_settings(beam_model=tmp_path / "room2.txt").make_paths_absolute().get_machine_options()
    assert select_machine(create_plan("TR2"), options).beam_model.protons_per_mu[0] == 3e8
    with pytest.raises(InputError, match=r"room1\.txt, but .*room2\.txt was given"):
        select_machine(create_plan("TR1"), options)


def test_select_machine_single_beam_model_serves_only_one_machine():
    options = MachineOptions(beam_model="generic", scanner="generic")
    assert select_machine(create_plan("TR1"), options).beam_model_source == "generic"
    with pytest.raises(InputError, match=r'"TR1" and "TR2".*\[beam_models\]'):
        select_machine(create_plan("TR1", "TR2"), options)
