import numpy as np
import pytest

from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.dose.density_overrides.selection import select_overrides
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import Scan
from tests.builders.dicom_files import create_override_attributes
from tests.builders.images import create_centred_image
from tests.builders.override_phantom import create_body, create_slab_structures

INSIDE_BODY_MM = (0, 10)


@pytest.fixture
def select_override(tmp_path, generic):
    """A function that selects the override of a structure set with one slab."""

    def select(name, y_range_mm, attributes, bolus_roi_numbers=(), user_choices=None, site_choices=None):
        structure_set = create_slab_structures(tmp_path, {name: (y_range_mm, attributes)})
        choices = (user_choices or {}, site_choices or {})
        (override,) = select_overrides(
            structure_set, bolus_roi_numbers, *choices, create_body(), generic.get_hu_table()
        )
        return override

    return select


@pytest.mark.parametrize(("name", "roi_type"), [("NasalAir", ""), ("z", "CAVITY"), ("zPTV_flash", "")])
def test_select_overrides_air_or_target_outside_body_requires_choice(select_override, name, roi_type):
    with pytest.raises(InputError, match="`overrides`"):
        select_override(name, (-50, -41), create_override_attributes(roi_type, REL_MASS_DENSITY=1))


@pytest.mark.parametrize(
    ("name", "roi_type"),
    [("Bowel gas", ""), ("Bladder", "CONTRAST_AGENT"), ("Boost", "PTV"), ("Implant artefact", "")],
)
def test_select_overrides_variable_anatomy_requires_and_follows_user_choice(select_override, name, roi_type):
    attributes = create_override_attributes(roi_type, REL_MASS_DENSITY=0.5)
    with pytest.raises(InputError, match=f'"{name}".*`overrides`') as raised:
        select_override(name, INSIDE_BODY_MM, attributes)
    assert raised.value.option == "overrides"
    for scope in ("planning", "ALL", "none"):
        override = select_override(
            name, INSIDE_BODY_MM, attributes, user_choices={name.upper(): scope}, site_choices={"*": "none"}
        )
        assert override.applied_to == scope.lower()


@pytest.mark.parametrize(("name", "expected_scope"), [("Gas", "all"), ("z_Gas_1", "planning")])
def test_select_overrides_site_patterns_use_most_specific_match(select_override, name, expected_scope):
    """The pattern "contrast" matches nothing, which a site file is allowed."""
    site_choices = {"*": "none", "*gas*": "planning", "contrast": "all", "gas": "all"}
    attributes = create_override_attributes(REL_ELEC_DENSITY=1)
    assert select_override(name, INSIDE_BODY_MM, attributes, site_choices=site_choices).applied_to == expected_scope


@pytest.mark.parametrize(
    ("roi_type", "properties", "options", "message"),
    [
        ("BOLUS", {"REL_MASS_DENSITY": 1}, {}, "a bolus that no beam names"),
        ("BOLUS", {}, {"bolus_roi_numbers": [1]}, "has no density"),
        ("BOLUS", {"REL_MASS_DENSITY": 1}, {"bolus_roi_numbers": [2]}, "ROI 2"),
        ("SUPPORT", {"EFFECTIVE_Z": 7}, {}, "no density or stopping power"),
        ("SUPPORT", {"REL_MASS_DENSITY": 99}, {}, "does not reach"),
        ("SUPPORT", {"REL_MASS_DENSITY": 1}, {"user_choices": {"b": "all"}}, "with an override are: a"),
        ("SUPPORT", {"REL_MASS_DENSITY": 1}, {"user_choices": {"a": "yes"}}, "Expected planning, all or none"),
        ("SUPPORT", {"REL_MASS_DENSITY": 1}, {"user_choices": {"a*": "none"}}, 'full name, "a"'),
    ],
)
def test_select_overrides_invalid_override_raises(select_override, roi_type, properties, options, message):
    with pytest.raises(InputError, match=message):
        select_override("a", (-50, -40), create_override_attributes(roi_type, **properties), **options)


def test_select_overrides_raystation_materials_get_measured_stopping_powers(shared_data, generic):
    (path,) = (shared_data("proton-water") / "plan03_ramp_full").glob("RS*")
    water = create_centred_image(np.zeros((110, 50, 50)), (5, 5, 2))
    structure_set = read_structure_set(path).rasterise_structures(Scan(water, "ct"))
    overrides = select_overrides(structure_set, (), {"*": "all"}, {}, water == 0, generic.get_hu_table())
    rsp_by_name = {override.structure.name: override.rsp for override in overrides}
    assert rsp_by_name == {"External": pytest.approx(1, abs=0.01), "PMMA": pytest.approx(1.16, abs=0.01)}
