"""Clinical goals, and the resolution of a goal file's structure names and percentages for one plan.

A goal is a limit on a dose-volume (DVH) metric of one structure, such as "CTV, D95 >= 95% of 70 Gy".
"""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opentps_stfrue.analysis.dvh import DvhMetric
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.structures.model import StructureSet
from opentps_stfrue.treatment.plan import Plan

UNRESOLVED_PERCENT = "%?"
"""Marks a percentage of the prescription in `Goal.text`, until `GoalFile.resolve_goals` adds the prescription."""

DEFAULT_PRESCRIPTION_KEY = ""
"""The key in `GoalFile.prescriptions` of the prescription that names no structure."""

_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TITLE_FRACTION_COUNT_REGEX = re.compile(r"(\d+) ?(?:fractions?|fx)\b|(?:fractions|fx)\W*(\d+)", re.IGNORECASE)
_MAX_QUOTED_LENGTH = 80


@dataclass(frozen=True)
class Goal:
    """A limit on a DVH metric of one structure.

    Attributes:
        structure: The name of the structure.
        metric: The metric that is limited.
        relation: How the metric must compare with `limit`: "<", "<=", ">" or ">=".
        limit: The limit, in the unit of `metric`.
        text: The goal for display, without the structure, and with the prescription of any percentage.
    """

    structure: str
    metric: DvhMetric
    relation: str
    limit: float
    text: str

    def is_satisfied_by(self, value: float) -> bool:
        """Return whether `value`, in the unit of `metric`, passes the goal."""
        return bool(_RELATIONS[self.relation](value, self.limit))


@dataclass(frozen=True)
class ParsedGoal:
    """A goal as a file states it, before it is resolved for a plan.

    Attributes:
        goal: The goal, with the structure name as it was typed.
        location: The file and the line or row, for error messages.
        is_relative: Whether the dose in `goal` is still a percentage of a prescription.
        prescription_gy: The prescription that the goal itself states, if any.
    """

    goal: Goal
    location: str
    is_relative: bool
    prescription_gy: float | None


@dataclass(frozen=True)
class GoalFile:
    """The content of a goal file, which can serve several plans.

    Attributes:
        source: The path of the file, for error messages.
        goals: The goals, in the order of the file.
        prescriptions: The dose in Gy(RBE) and its location in the file, by structure name. The prescription of all
            other structures is under `DEFAULT_PRESCRIPTION_KEY`.
        titles: The lines above the first goal that were skipped as titles, by location.
        fraction_count: The number of fractions of the whole course, if the file states it.
    """

    source: str
    goals: tuple[ParsedGoal, ...]
    prescriptions: dict[str, tuple[float, str]]
    titles: dict[str, str]
    fraction_count: int | None

    def resolve_goals(self, structure_set: StructureSet, plan: Plan) -> tuple[Goal, ...]:
        """Return the distinct goals, with the names of `structure_set` and with absolute doses for `plan`.

        If `plan` has fewer fractions than the course, the doses that come from the file are scaled in proportion.
        """
        self._validate_titles(structure_set, plan)
        if self.fraction_count and plan.fraction_count > self.fraction_count:
            raise InputError(
                f"{self.source}: the goals are for {self.fraction_count} fractions, and {plan.source} has "
                f"{plan.fraction_count}. Specify the goals of the plan's course."
            )
        prescriptions_gy = {
            structure_set.get_structure(name, location).name if name else DEFAULT_PRESCRIPTION_KEY: dose_gy
            for name, (dose_gy, location) in self.prescriptions.items()
        }
        default_prescription_gy = prescriptions_gy.get(DEFAULT_PRESCRIPTION_KEY)
        fraction_count_ratio = plan.fraction_count / (self.fraction_count or plan.fraction_count)
        goals = []
        for parsed_goal in self.goals:
            structure = structure_set.get_structure(parsed_goal.goal.structure, parsed_goal.location)
            goal = replace(parsed_goal.goal, structure=structure.name)
            structure_prescription_gy = parsed_goal.prescription_gy or prescriptions_gy.get(structure.name)
            if parsed_goal.is_relative:
                prescription_gy = structure_prescription_gy or _infer_prescription_gy(
                    parsed_goal, default_prescription_gy, plan
                )
                text = goal.text.replace(UNRESOLVED_PERCENT, f"% of {prescription_gy:g} Gy")
                goal = _scale_dose(goal, prescription_gy / 100, text)
            # A percentage of the plan's own prescription is already for the plan's fractions.
            is_course_dose = structure_prescription_gy or default_prescription_gy or not parsed_goal.is_relative
            if fraction_count_ratio != 1 and is_course_dose:
                text = f"{goal.text}, for {plan.fraction_count} of {self.fraction_count} fractions"
                goal = _scale_dose(goal, fraction_count_ratio, text)
            goals.append(goal)
        return tuple(dict.fromkeys(goals))

    def _validate_titles(self, structure_set: StructureSet, plan: Plan) -> None:
        """Refuse a title that could be a goal of a structure, or that names another fraction count than the plan's."""
        goal_patterns = [rf"{re.escape(structure.name)}(?:$|[\s,;:|].*\d)" for structure in structure_set.structures]
        for location, title in self.titles.items():
            if any(re.match(pattern, title, re.IGNORECASE) for pattern in goal_patterns):
                raise create_goal_syntax_error(location, title)
            title_counts = {int("".join(groups)) for groups in _TITLE_FRACTION_COUNT_REGEX.findall(title)}
            if not self.fraction_count and title_counts - {plan.fraction_count}:
                raise InputError(
                    f'{location}: the title "{title[:_MAX_QUOTED_LENGTH]}" names another fraction count than the '
                    f'plan\'s {plan.fraction_count}. State the count that the goals are for, as in "Fractions, 35".'
                )


def create_goal_syntax_error(location: str, line: str, cause: str = "is not a valid goal") -> InputError:
    """Create the error for `line` of a goal file. `cause` is a predicate that continues the quoted line."""
    return InputError(
        f'{location}: "{line[:_MAX_QUOTED_LENGTH]}" {cause}. Write one goal on each line, such as '
        '"CTV, D95 >= 95% of 70 Gy", "Cord, D0.03cc <= 45 Gy" or "Lung, V20Gy < 30%".'
    )


def group_metrics_by_structure(goals: Sequence[Goal]) -> dict[str, list[DvhMetric]]:
    """Return the metrics of `goals` by structure name."""
    metrics: dict[str, list[DvhMetric]] = {}
    for goal in goals:
        metrics.setdefault(goal.structure, []).append(goal.metric)
    return metrics


def _infer_prescription_gy(parsed_goal: ParsedGoal, default_prescription_gy: float | None, plan: Plan) -> float:
    """Return the file's default prescription, or else the plan's, for a goal whose structure has none of its own.

    A target such as PTV56 or PTV5600 names its dose level, and only a prescription of that level applies to it.
    """
    name = parsed_goal.goal.structure
    prescriptions_gy = (default_prescription_gy,) if default_prescription_gy else plan.prescriptions_gy
    numbers_in_name = [float(number) for number in re.findall(r"\d{2,}(?:\.\d+)?", name.replace(",", "."))]
    candidates_gy = list(prescriptions_gy)
    if numbers_in_name and re.search("(?i)[PCGI]TV", name):
        levels_gy = [number / units_per_gy for number in numbers_in_name for units_per_gy in (1, 10, 100)]
        candidates_gy = [
            dose_gy for dose_gy in prescriptions_gy if any(abs(level_gy - dose_gy) < 1 for level_gy in levels_gy)
        ]
    if len(candidates_gy) != 1:
        source = "the goal file" if default_prescription_gy else plan.source
        stated_doses = " and ".join(f"{dose_gy:g} Gy" for dose_gy in prescriptions_gy) or "none"
        raise InputError(
            f'{parsed_goal.location}: cannot determine to which prescription the percentage for "{name}" refers, '
            f'since {source} states {stated_doses}. Add the prescription to the goal, as in "95% of 70 Gy".'
        )
    return candidates_gy[0]


def _scale_dose(goal: Goal, factor: float, text: str) -> Goal:
    """Return `goal` with `text`, and with its dose multiplied by `factor`: the limit of Dx, or the level of Vx."""
    if goal.metric.is_dose:
        return replace(goal, limit=round(goal.limit * factor, 9), text=text)
    return replace(goal, metric=replace(goal.metric, level=round(goal.metric.level * factor, 9)), text=text)
