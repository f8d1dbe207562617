"""The syntax of one statement in a goal file: a goal, a prescription or a fraction count.

Examples of the three are "CTV, D95 >= 95% of 70 Gy, worst case", "CTV, prescription 70 Gy" and "Fractions, 35".
"""

import re
import unicodedata
from dataclasses import replace

from opentps_stfrue.analysis.dvh import MEAN_DOSE_METRIC, DvhMetric, DvhMetricKind, WorstCaseDirection, WorstCaseSpec
from opentps_stfrue.analysis.goals.model import UNRESOLVED_PERCENT, Goal, ParsedGoal, create_goal_syntax_error
from opentps_stfrue.dose.scenarios import RobustnessSettings
from opentps_stfrue.errors import InputError

_DOSE_UNIT_PATTERN = r"(?:c?gy ?(?:\(rbe\)|\[rbe\]|rbe|e)?|cge)"
_VOLUME_UNIT_PATTERN = r"cc|cm\^?3|ml"
_GAP_PATTERN = r"[\s,;:|]*"

NUMBER_PATTERN = r"(?:\d+(?:[.,]\d+)?|\.\d+)"
UNIT_PATTERN = rf"(?:%|{_VOLUME_UNIT_PATTERN}|{_DOSE_UNIT_PATTERN})"
WORST_CASE_PATTERN = "worst|robust"

_METRICS_BY_WORD = {
    "mean": MEAN_DOSE_METRIC,
    "max": DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 0),
    "median": DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 50),
    "min": DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 100),
}
_METRIC_WORD_PATTERN = "|".join(_METRICS_BY_WORD)
_METRIC_PATTERN = (
    rf"(?:(?:d[ _]?)?(?P<word>{_METRIC_WORD_PATTERN})(?:imum)?(?: dose)?"
    rf"|(?P<letter>[dv])[ _]?(?P<level>{NUMBER_PATTERN}) ?(?P<level_unit>{UNIT_PATTERN})?)"
    rf"(?: ?[\[(](?P<metric_unit>{UNIT_PATTERN})[\])])?"  # AAPM TG-263 puts the limit's unit here: D95%[Gy] >= 57
)
_LIMIT_PATTERN = (
    rf"(?P<limit>{NUMBER_PATTERN}(?:e[+-]\d\d?)?)"
    rf"(?(metric_unit)|(?={_GAP_PATTERN}{UNIT_PATTERN}))"  # The unit is required, unless the metric has stated it.
    rf"(?:{_GAP_PATTERN}(?P<unit>{UNIT_PATTERN}))?"
)
_GOAL_PRESCRIPTION_PATTERN = (
    rf"(?:of|prescription){_GAP_PATTERN}"
    rf"(?P<prescription>{NUMBER_PATTERN}) ?(?P<prescription_unit>{_DOSE_UNIT_PATTERN})"
)
_SCENARIO_PATTERN = (
    r"(?:nominal|(?P<worst_case>worst[ _-]?case|robust)"
    rf"(?:[\s,;:|(]*(?P<setup_mm>{NUMBER_PATTERN}) ?mm(?:[\s,;/]|and)*(?P<range_percent>{NUMBER_PATTERN}) ?%\)?)?)"
)

GOAL_REGEX = re.compile(
    rf"(?P<name>.+?)[\s,;:|]+{_METRIC_PATTERN}{_GAP_PATTERN}(?P<relation>[<>]=?){_GAP_PATTERN}{_LIMIT_PATTERN}"
    rf"(?:{_GAP_PATTERN}{_GOAL_PRESCRIPTION_PATTERN})?(?:{_GAP_PATTERN}{_SCENARIO_PATTERN})?{_GAP_PATTERN}",
    re.IGNORECASE,
)
PRESCRIPTION_REGEX = re.compile(
    r"(?:(?P<name>.+?)[\s,;:|]+)?(?:prescription|prescribed|rx)(?: dose)?[\s,;:|=]*"
    rf"(?P<prescription>{NUMBER_PATTERN}){_GAP_PATTERN}(?P<prescription_unit>{_DOSE_UNIT_PATTERN})"
    rf"(?: ?(?:in|/) ?(?P<count>[1-9]\d*) ?(?:fractions|fx))?{_GAP_PATTERN}",
    re.IGNORECASE,
)
FRACTION_COUNT_REGEX = re.compile(
    r"(?:(?:number|no\.?) of )?fractions[\s,;:|=]*([1-9]\d*)|([1-9]\d*)[\s,;:|]*(?:fractions|fx)", re.IGNORECASE
)
NON_TITLE_REGEX = re.compile(
    rf"[<>]|prescri|\brx\b|{WORST_CASE_PATTERN}"
    rf"|\b(?:d_?(?:{_METRIC_WORD_PATTERN})\b|[dv]\d+(?:{UNIT_PATTERN}|[\s,;|]))"
    r"|\beqd ?2|\b(?-i:BED)\b|(?:doses?|goals|limits) per fraction"
    rf"|^(?!.*(?:goal|plan|protocol|objective|constraint)).*\d ?{UNIT_PATTERN}",
    re.IGNORECASE,
)
"""Matches a line that must not be skipped, because it could be a goal or change the meaning of one."""

_SYMBOL_SUBSTITUTIONS = {"[≥⩾≧]|=>": ">=", "[≤⩽≦]|=<": "<=", '[±"“”\u200b\u200e\u200f\ufeff]': ""}
_DOSE_GROUP = rf"({NUMBER_PATTERN} ?(?:%|{_DOSE_UNIT_PATTERN}))"
_VOLUME_GROUP = rf"({NUMBER_PATTERN} ?(?:%|{_VOLUME_UNIT_PATTERN}))"
_PHRASE_SUBSTITUTIONS = {
    rf"\bat least\b(?={_GAP_PATTERN}{NUMBER_PATTERN})": ">=",
    rf"\bat most\b(?={_GAP_PATTERN}{NUMBER_PATTERN})": "<=",
    rf"([<>]=) {_DOSE_GROUP} dose at {_VOLUME_GROUP} volume": r"D\3 \1 \2",
    rf"([<>]=) {_VOLUME_GROUP} volume at {_DOSE_GROUP} dose": r"V\3 \1 \2",
    rf"([<>]=) {_DOSE_GROUP} (?:average|mean) dose": r"Dmean \1 \2",
}
"""Substitutions, applied in order, that turn RayStation's sentences into the syntax of `GOAL_REGEX`."""

_MAX_ROBUSTNESS_ERROR = 10
"""The limit of both the set-up error in mm and the range error in %."""


def normalize_text(text: str) -> str:
    """Return `text` with single spaces, ASCII comparison operators and no quotation marks."""
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _SYMBOL_SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    text = re.sub(r"[^\S\t]+", " ", text)
    for pattern, replacement in _PHRASE_SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text.strip(" \t,;|")


def parse_goal(match: re.Match[str], location: str) -> ParsedGoal:
    """Convert a match of `GOAL_REGEX` to a goal. `location` is the file and the line, for error messages."""
    limit, limit_unit = _parse_limit(match, location)
    metric, level_unit = _parse_metric(match, limit_unit, location)
    dose_unit = limit_unit if metric.is_dose else level_unit
    volume_unit = level_unit if metric.is_dose else limit_unit
    volume = metric.level if metric.is_dose else limit
    if dose_unit == "cc" or volume_unit == "Gy" or (volume_unit != "cc" and volume > 100):
        raise create_goal_syntax_error(
            location, match[0], "has a dose for a volume, a volume for a dose, or over 100% of a volume"
        )

    is_relative = dose_unit == "%"
    dose_unit_text = UNRESOLVED_PERCENT if is_relative else dose_unit
    metric_text = metric.name if metric.is_dose else f"V{metric.level:g}{dose_unit_text}"
    separator = "" if limit_unit == "%" else " "
    text = f"{metric_text} {match['relation']} {limit:g}{separator}{dose_unit_text if metric.is_dose else limit_unit}"
    if match["worst_case"]:
        worst_case = _parse_worst_case(match, location)
        metric = replace(metric, worst_case=worst_case)
        text += f", worst case of {worst_case.robustness}"
    goal = Goal(match["name"].strip(), metric, match["relation"], limit, text)
    prescription_gy = parse_prescription_gy(match, location) if match["prescription"] else None
    return ParsedGoal(goal, location, is_relative, prescription_gy)


def parse_prescription_gy(match: re.Match[str], location: str) -> float:
    """Return the prescription in a match of `GOAL_REGEX` or `PRESCRIPTION_REGEX`."""
    dose_gy, _ = _parse_quantity(match["prescription"], match["prescription_unit"], location)
    if not dose_gy:
        raise create_goal_syntax_error(location, match[0], "has a prescription of 0")
    return dose_gy


def _parse_limit(match: re.Match[str], location: str) -> tuple[float, str]:
    """Return the limit and its unit, which can follow the limit, the metric or both."""
    units = [match[group] for group in ("unit", "metric_unit") if match[group]]
    limits = {_parse_quantity(match["limit"], unit, location) for unit in units}
    if len(limits) > 1:
        raise create_goal_syntax_error(
            location, match[0], f"has two units for its limit, {match['metric_unit']} and {match['unit']}"
        )
    return limits.pop()


def _parse_metric(match: re.Match[str], limit_unit: str, location: str) -> tuple[DvhMetric, str]:
    """Return the nominal metric, and the unit of its level. That unit is empty if the goal states none."""
    if match["word"]:
        return _METRICS_BY_WORD[match["word"].lower()], ""
    level, level_unit = _parse_quantity(match["level"], match["level_unit"] or "", location)
    if match["letter"].upper() == "D":
        kind = DvhMetricKind.DOSE_AT_VOLUME_CC if level_unit == "cc" else DvhMetricKind.DOSE_AT_VOLUME_PERCENT
    elif level_unit:
        kind = DvhMetricKind.VOLUME_CC_AT_DOSE if limit_unit == "cc" else DvhMetricKind.VOLUME_PERCENT_AT_DOSE
    else:
        raise create_goal_syntax_error(location, match[0], f"could mean V{level:g}Gy or V{level:g}%")
    return DvhMetric(kind, level), level_unit


def _parse_worst_case(match: re.Match[str], location: str) -> WorstCaseSpec:
    """Return the worst case, which is the extreme in the direction that fails the goal."""
    error_sizes = [
        _parse_quantity(match[group], "", location)[0] for group in ("setup_mm", "range_percent") if match[group]
    ]
    robustness = RobustnessSettings(*error_sizes)
    if max(robustness) > _MAX_ROBUSTNESS_ERROR:
        raise create_goal_syntax_error(
            location, match[0], f"has a worst case of over {_MAX_ROBUSTNESS_ERROR} mm or {_MAX_ROBUSTNESS_ERROR}%"
        )
    direction = WorstCaseDirection.LOWEST if ">" in match["relation"] else WorstCaseDirection.HIGHEST
    return WorstCaseSpec(direction, robustness)


def _parse_quantity(number: str, unit: str, location: str) -> tuple[float, str]:
    """Return the value in its base unit, and that unit: "Gy", "cc", "%", or an empty string for no unit."""
    is_cgy = unit.lower().startswith("cgy")
    thousands_separators = ",." if is_cgy else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{thousands_separators}]\d{{3}}", number):
        raise InputError(
            f"{location}: the separator in {number} could be a decimal mark or a thousands separator. "
            "Write the number with fewer decimals, or without a separator."
        )
    value = float(number.replace(",", "."))
    if re.fullmatch(_DOSE_UNIT_PATTERN, unit, re.IGNORECASE):
        return value / 100 if is_cgy else value, "Gy"
    return value, unit if unit in ("%", "") else "cc"
