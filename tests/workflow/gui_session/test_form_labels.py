import pytest

from opentps_stfrue.workflow.gui_session.form_labels import replace_options_with_labels


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("`beam_model`", '"Beam model"'),
        ("`engine=mcsquare`", '"Engine: MCsquare"'),
        ("`aligned`", '"Alignment: Already aligned"'),
        ("`reg`", '"Alignment: From a file"'),
        ("`contours=deformed`", '"Contours: Deformed organs"'),
        ("`deform_targets`", '"Contours: All deformed"'),
        ("`overrides=Gas=all`", '"Overrides: Gas=all"'),
        ("`anchor=False`", '"anchor = false" in the site file'),
        ("`out`", "output directory"),
        ("`folder`", "`folder`"),
    ],
)
def test_replace_options_with_labels_names_option_as_the_form_does(reference, expected):
    assert replace_options_with_labels(f"Specify {reference}.") == f"Specify {expected}."
