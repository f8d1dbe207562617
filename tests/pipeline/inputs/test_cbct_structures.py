import numpy as np
import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from opentps_stfrue.pipeline.inputs.cbct_structures import load_cbct_structures
from opentps_stfrue.runtime.progress import RunContext
from tests.builders.dicom_files import create_circle
from tests.builders.images import create_centred_image

SCAN = Scan(create_centred_image(np.zeros((4, 10, 10))), "cbct")


def create_contour_set(names):
    polygons = [create_circle(5, z) for z in (-1, 1)]
    return ContourSet("rs.dcm", [RoiContours(name, [] if name == "Empty" else polygons) for name in names])


def pair_structures(*cbct_names):
    """Return the CBCT structure's name for each planning structure that is replaced, and the warnings."""
    planning_set = create_contour_set(["CTV", "Cord_planCT", "Bowel", "Bowel_CT"]).rasterise_structures(SCAN)
    run = RunContext()
    replacements = load_cbct_structures(create_contour_set(cbct_names), SCAN, planning_set, run)
    return {name: structure.name for name, structure in replacements.items()}, run.warnings


def test_load_cbct_structures_ignores_case_and_scan_suffix_but_prefers_exact_name():
    pairs, warnings = pair_structures("ctv_CBCT", "Cord", "Bowel")
    assert pairs == {"CTV": "ctv_CBCT", "Cord_planCT": "Cord", "Bowel": "Bowel"}
    assert warnings == []


def test_load_cbct_structures_empty_unknown_and_ambiguous_names_warn():
    pairs, (empty_warning, unmatched_warning) = pair_structures("CTV", "Empty", "Liver", "Bowel_CBCT")
    assert pairs == {"CTV": "CTV"}
    assert empty_warning.endswith("are empty: Empty.")
    assert unmatched_warning.endswith("none of the plan's: Liver, Bowel_CBCT.")


@pytest.mark.parametrize(
    ("names", "message"),
    [(["CTV", "CTV_CBCT"], 'two structures could replace "CTV"'), (["Liver"], "Liver")],
)
def test_load_cbct_structures_without_unique_replacement_raises(names, message):
    with pytest.raises(InputError, match=message):
        pair_structures(*names)
