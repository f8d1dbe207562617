"""The labels of the GUI's form, which replace the option keywords in backticks when a message is shown."""

from opentps_stfrue.dose.engines.registry import ENGINES
from opentps_stfrue.errors import format_options
from opentps_stfrue.settings.choices import ContourMode
from opentps_stfrue.settings.options import ContourOptions
from opentps_stfrue.settings.site_file import Site

FIELD_LABELS = {
    "pct": "Planning CT",
    "cbct": "CBCT",
    "plan": "Plan",
    "structures": "Structures",
    "alignment": "Alignment",
    "reg": "Match",
    "couch_shift": "Shift",
    "match_on": "Structure",
    "model": "Model",
    "beam_model": "Beam model",
    "scanner": "Scanner",
    "planned_dose": "Planned dose",
    "goals": "Goals",
    "cbct_structures": "On the CBCT",
    "overrides": "Overrides",
    "contours": "Contours",
    "engine": "Engine",
    "primaries": "Primaries",
}
"""By option keyword. The list `alignment` selects one of the alignment options."""

ALIGNMENT_LABELS = {
    None: "Automatic",
    "aligned": "Already aligned",
    "reg": "From a file",
    "couch_shift": "Couch shift",
    "match_on": "On a structure",
}
"""The items of the alignment list, by the option that each sets."""

CONTOUR_CHOICES = {
    "Rigid": ContourOptions(contours=ContourMode.RIGID),
    "Deformed organs": ContourOptions(contours=ContourMode.DEFORMED),
    "All deformed": ContourOptions(contours=ContourMode.DEFORMED, deform_targets=True),
    "Fixed in the room": ContourOptions(contours=ContourMode.FIXED),
}
"""The options that each item of the contour list sets."""


def find_contour_label(mode: str, deform_targets: bool) -> str | None:
    """Return the item of the contour list that sets these options, if there is one."""
    for label, options in CONTOUR_CHOICES.items():
        if (options.contours, options.deform_targets) == (mode, deform_targets):
            return label
    return None


def replace_options_with_labels(message: str) -> str:
    """Name each option in `message` as the form does: `engine=fast` becomes "Engine: Fast", with the quotes."""
    return format_options(message, _format_option)


def _format_option(keyword: str, value: str | None) -> str | None:
    if keyword == "out":
        return "output directory"
    if keyword in ALIGNMENT_LABELS:
        return _format_field("alignment", ALIGNMENT_LABELS[None if value == "none" else keyword])
    if keyword == "deform_targets":
        return _format_field("contours", find_contour_label(ContourMode.DEFORMED, deform_targets=value != "False"))
    if keyword == "contours" and value is not None:
        return _format_field(keyword, find_contour_label(value, deform_targets=False) or value)
    if keyword == "engine" and value in ENGINES:
        return _format_field(keyword, ENGINES[value].label)
    if keyword in FIELD_LABELS:
        return _format_field(keyword, value)
    if keyword in Site.model_fields:  # The form has no field for this option.
        toml_value = value.lower() if value in ("True", "False") else value
        return f'"{keyword}" in the site file' if value is None else f'"{keyword} = {toml_value}" in the site file'
    return None


def _format_field(keyword: str, value: str | None) -> str:
    label = FIELD_LABELS[keyword]
    return f'"{label}"' if value is None else f'"{label}: {value}"'
