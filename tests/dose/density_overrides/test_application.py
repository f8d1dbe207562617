"""Density overrides in a water cylinder. By default, the daily cylinder is 6 mm nearer to the couch.

The tests run the pipeline stage, which decides the overrides that each CT receives and issues the warnings.
"""

from dataclasses import dataclass

import numpy as np
import pytest

from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.opentps_adapter.machine_conversion import to_mcsquare_calibration
from opentps_stfrue.pipeline.density_overrides import apply_overrides, resolve_overrides
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.options import OverrideOptions
from opentps_stfrue.treatment.plan import PlanMetadata
from tests.builders.dicom_files import create_override_attributes
from tests.builders.images import create_painted_image
from tests.builders.machines import read_pstar
from tests.builders.override_phantom import GRID, create_body, create_ct, create_slab_structures
from tests.builders.plans import create_spot_plan

CT_ROLES = ("planning", "sct")


@dataclass(frozen=True)
class OverrideResult:
    density_profiles: dict[str, np.ndarray]
    """The density along y through the middle of each CT, in steps of 1 mm from y = −80 mm."""
    records: list[dict]
    warnings: list[str]

    def integrate_density(self, role, start_mm, stop_mm):
        """Return the thickness of water in mm that has the mass of the CT `role` between two y."""
        return round(float(self.density_profiles[role][start_mm + 80 : stop_mm + 80].sum()), 1)

    def integrate_both(self, start_mm, stop_mm):
        return [self.integrate_density(role, start_mm, stop_mm) for role in CT_ROLES]


@pytest.fixture
def apply_slabs(tmp_path, generic):
    """A function that applies the overrides of `create_slab_structures` to the planning CT and the daily CT."""
    convert_to_density = to_mcsquare_calibration(generic.ct_calibration).convertHU2MassDensity

    def apply(slabs, bolus_roi_numbers=(), daily_shift_mm=6, **options):
        cts = {"planning": create_ct(), "sct": create_ct(daily_shift_mm)}
        bodies = {"planning": create_body(), "sct": create_body(daily_shift_mm)}
        plan = create_spot_plan(metadata=PlanMetadata(bolus_roi_numbers=frozenset(bolus_roi_numbers)))
        structure_set = create_slab_structures(tmp_path, slabs)
        planning_scan = Scan(cts["planning"], "ct")
        overrides = resolve_overrides(structure_set, plan, planning_scan, generic, OverrideOptions(**options))
        run = RunContext()
        result = apply_overrides(cts, bodies, overrides, generic, run, GRID == 0)
        profiles = {
            role: convert_to_density(get_array_view(ct)[2, :, 60]) for role, ct in result.full_resolution.items()
        }
        return OverrideResult(profiles, result.sections.to_dict()["overrides"], run.warnings)

    return apply


def test_apply_overrides_couch_replaces_scanned_couch_and_no_tissue(apply_slabs):
    result = apply_slabs(
        {
            "CouchSurface": ((42, 62), create_override_attributes("SUPPORT", REL_MASS_DENSITY=0.7)),
            "CouchInterior": ((44.5, 59.5), create_override_attributes("SUPPORT", REL_MASS_DENSITY=0.1)),
        }
    )
    assert result.integrate_density("planning", 40, 80) == pytest.approx(5 * 0.7 + 15 * 0.1, abs=0.1)
    assert result.integrate_density("sct", 40, 46) == 6
    assert result.integrate_density("sct", 46, 80) == result.integrate_density("planning", 46, 80)
    assert [(record["role"], record["applied_to"]) for record in result.records] == [("couch", "all")] * 2


@pytest.mark.parametrize(("roi_type", "bolus_roi_numbers"), [("FIXATION", ()), ("BOLUS", (1,)), ("", ())])
def test_apply_overrides_gap_under_mask_or_bolus_stays_air(apply_slabs, roi_type, bolus_roi_numbers):
    slabs = {"Mask": ((-43, -40), create_override_attributes(roi_type, REL_MASS_DENSITY=1.2))}
    result = apply_slabs(slabs, bolus_roi_numbers)
    assert result.integrate_both(-50, -40) == [3.6, 3.6]
    assert result.integrate_both(-40, -34) == [6, 0]


def test_apply_overrides_headrest_keeps_scanned_couch_and_ignores_site_pattern(apply_slabs):
    slabs = {"Headrest": ((50, 60), create_override_attributes("SUPPORT", REL_MASS_DENSITY=0.1))}
    result = apply_slabs(slabs, site_overrides={"*": "planning"})
    assert result.integrate_both(48, 60) == [1, 1]
    assert min(result.integrate_both(70, 73)) > 3


@pytest.mark.parametrize(
    ("daily_shift_mm", "overrides", "expected_daily_mm", "expects_warning"),
    [(12, {}, 0, True), (12, {"Bolus": "all"}, 12, False), (6, {}, 6, False)],
    ids=["removed", "put on after the scan", "moved"],
)
def test_apply_overrides_scanned_bolus_follows_cbct_unless_user_restores_it(
    apply_slabs, daily_shift_mm, overrides, expected_daily_mm, expects_warning
):
    slabs = {"Bolus": ((-40, -28), create_override_attributes("BOLUS", REL_MASS_DENSITY=1))}
    result = apply_slabs(slabs, [1], daily_shift_mm, overrides=overrides)
    assert result.integrate_both(-50, -28) == [12, expected_daily_mm]
    assert bool(result.warnings) == expects_warning


def test_apply_overrides_implant_is_metal_in_every_ct(apply_slabs):
    result = apply_slabs({"Screw": ((0, 4), create_override_attributes(REL_MASS_DENSITY=4.5))})
    (record,) = result.records
    (warning,) = result.warnings
    assert result.integrate_density("planning", 0, 4) == result.integrate_density("sct", 0, 4) > 14
    assert record["rsp"] == pytest.approx(4.5 * read_pstar("titanium", 100) / read_pstar("Water", 100), rel=0.02)
    assert record["role"] == "implant"
    assert record["applied_cc"]["sct"] == pytest.approx(0.48)
    assert "counts as a metal" in warning


@pytest.mark.parametrize(("scope", "expected_mm"), [("planning", [5, 10]), ("ALL", [5, 5]), ("none", [10, 10])])
def test_apply_overrides_chosen_scope_selects_cts(apply_slabs, scope, expected_mm):
    slabs = {"Bowel gas": ((0, 10), create_override_attributes(REL_MASS_DENSITY=0.5))}
    result = apply_slabs(slabs, overrides={"BOWEL GAS": scope}, site_overrides={"*": "none"})
    assert result.integrate_both(0, 10) == expected_mm
    assert [record["applied_to"] for record in result.records] == [scope.lower()]


def test_apply_overrides_single_voxel_beyond_scanner_table_is_reported(generic):
    ct = create_painted_image(GRID, ((2, 5, 5), 3000), background=0)
    run = RunContext()
    result = apply_overrides({"planning": ct}, {"planning": ct > -1}, [], generic, run)
    expected = {"last_hu": 1565, "beyond": {"planning": {"highest_hu": 3000, "volume_cc": 0.002}}}
    assert result.sections.to_dict()["scanner_table"] == expected
    assert "the planning CT reaches 3000 HU" in run.warnings[0]
