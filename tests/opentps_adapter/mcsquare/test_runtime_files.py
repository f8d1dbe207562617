"""The files that running MCsquare creates: the executable copy, and the temporary work directory."""

import os
import stat

import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.opentps_adapter.images import to_ct_image
from opentps_stfrue.opentps_adapter.mcsquare import runner
from opentps_stfrue.opentps_adapter.mcsquare.executable import (
    SHIPPED_MCSQUARE_DIRECTORY,
    prepare_runnable_copy,
    select_executable,
)
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from tests.builders.dicom_files import create_circle, create_override_attributes, write_rtstruct
from tests.builders.plans import create_spot_plan


def test_runnable_copy_damaged_files_are_restored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    directory = prepare_runnable_copy()
    deleted_path, truncated_path = sorted(directory.glob("Materials/Water/*.dat"))[:2]
    deleted_path.unlink()
    truncated_path.write_bytes(b"")
    select_executable().chmod(0o644)
    assert os.access(select_executable(), os.X_OK)
    for path in (deleted_path, truncated_path):
        assert path.read_bytes() == (SHIPPED_MCSQUARE_DIRECTORY / path.relative_to(directory)).read_bytes()


def test_work_directory_is_private_and_contains_no_input_names(neck, tmp_path, monkeypatch):
    def inspect_directory(directory, *_):
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        file_contents = "".join(path.read_text() for path in directory.glob("*.txt"))
        assert "RNG_Seed" in file_contents
        assert "injected" not in file_contents + str(list(directory.rglob("*")))
        raise stfrue.Cancelled

    name = "../injected\nOutput_Directory /x"
    override_attributes = create_override_attributes(REL_MASS_DENSITY=4)
    structures = write_rtstruct(tmp_path / "rs", {name: [create_circle(5, 1)]}, **override_attributes)
    plan = to_proton_plan(create_spot_plan())
    plan.name = name
    plan.beams[0].name = name
    ct = to_ct_image(neck, name)
    monkeypatch.setattr(runner, "_run_jobs", inspect_directory)
    with pytest.raises(stfrue.Cancelled):
        stfrue.calculate_dose(
            ct, plan, structures=structures, engine="mcsquare", beam_model="generic", scanner="generic"
        )
