"""Rendering a report as one HTML file that needs no network. All text from the user is escaped."""

import base64
import io
import math
import warnings
from contextlib import AbstractContextManager
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from opentps_stfrue.settings.flags import format_flags

REPORT_FILE_NAME = "report.html"


def render_page(template_name: str, **variables: object) -> str:
    """Render a template of `templates/`.

    Templates have three filters: `number` formats a value that may be unknown, `flags` names the options in a message
    as the command line does, and `upper_first` capitalises a text without changing its other letters.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opentps_stfrue.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"number": _format_number, "flags": format_flags, "upper_first": _capitalise_first_letter}
    return environment.get_template(template_name).render(**variables)


def write_page(html: str, directory: Path) -> None:
    """Write `report.html` into `directory`. A character that UTF-8 cannot encode, as in some paths, is replaced."""
    (directory / REPORT_FILE_NAME).write_text(html, encoding="utf-8", errors="replace")


def encode_data_url(figure: Figure) -> str:
    """Encode `figure` as a PNG in a data URL."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def escape_math_text(text: str) -> str:
    """Escape a name for a figure, since matplotlib parses the text between two dollar signs as a formula."""
    return text.replace("$", r"\$")


def ignore_missing_glyphs() -> AbstractContextManager[None]:
    """Silence matplotlib's warnings while drawing names, which may have letters that the font lacks."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def _format_number(value: float | None, format_spec: str = ".2f") -> str:
    """Format `value` with a typographic minus sign and no negative zero. An unknown value becomes a dash."""
    if value is None or math.isnan(value):
        return "–"
    return format(value, format_spec.replace(".", "z.")).replace("-", "−")


def _capitalise_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]
