"""Naming options as the command line does.

A message refers to an option by its Python keyword in backticks (see `errors`). The terminal and the report replace
each reference by the flag that a user types.
"""

from collections.abc import Collection
from functools import partial

from opentps_stfrue.errors import format_options

_POSITIONAL_KEYWORDS = ("folder", "dataset", "image", "images")
_IRREGULAR_FLAGS = {"overrides": "--override", "gantry_deg": "--gantry", "dose_gy": "--dose"}
_IRREGULAR_NEGATIONS = {
    "deform_targets": "--rigid-targets",
    "show_patient": "--hide-patient",
    "physical_dose_includes_rbe": "--physical-dose-excludes-rbe",
}


def format_flags(text: str, positional_keywords: Collection[str] = ()) -> str:
    """Replace each option reference in `text` by its flag: `engine=fast` becomes --engine fast.

    Args:
        text: An error, a warning or a reason.
        positional_keywords: Keywords that are positional arguments of the current command, though flags of others.
            An argument is named in capitals, as in the usage line.
    """
    return format_options(text, partial(_format_flag, {*_POSITIONAL_KEYWORDS, *positional_keywords}))


def _format_flag(positional_keywords: Collection[str], keyword: str, value: str | None) -> str:
    name = keyword.replace("_", "-")
    flag = keyword.upper() if keyword in positional_keywords else _IRREGULAR_FLAGS.get(keyword, f"--{name}")
    if value in (None, "True"):
        return flag
    if value == "False":
        return _IRREGULAR_NEGATIONS.get(keyword, f"--no-{name}")
    if " " in value and not value.startswith(('"', "'")):
        return f'{flag} "{value}"'
    return f"{flag} {value}"
