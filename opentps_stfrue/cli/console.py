"""Terminal output: results on stdout; progress, warnings, errors and log records on stderr.

Every message passes through `format_message`, which names options by their flags.
"""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from opentps_stfrue.runtime.progress import ProgressListener, Step
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.flags import format_flags

if TYPE_CHECKING:
    from opentps_stfrue.results.record import Record
    from opentps_stfrue.workflow.check import CheckResult
    from opentps_stfrue.workflow.research.evaluate import EvaluateResult

POSITIONAL_KEYWORDS: ContextVar[Sequence[str]] = ContextVar("POSITIONAL_KEYWORDS", default=())
"""The names of the running command's positional arguments."""

_INPUT_LABELS = {
    InputRole.PCT: "Planning CT",
    InputRole.STRUCTURES: "Structures",
    InputRole.PLAN: "Plan",
    InputRole.PLANNED_DOSE: "Planned dose",
    InputRole.CBCT: "CBCT",
    InputRole.REG: "Registration",
}
_PRINTED_METRICS = (
    "mae_hu",
    "wet_error_mm",
    "coverage",
    "interval_hu",
    "ray_coverage",
    "ray_half_width_mm",
    "gamma_percent",
    "target_D95_error_percent",
)


def format_message(message: str) -> str:
    """Replace each option reference in `message` by the flag or argument of the running command."""
    return format_flags(message, POSITIONAL_KEYWORDS.get())


class _TerminalHandler(logging.Handler):
    """Print to the current `sys.stderr`, which the progress bar replaces while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + format_message(self.format(record)), file=sys.stderr)


@contextmanager
def log_to_terminal() -> Iterator[None]:
    """Print the package's log records from the level INFO upwards. Other libraries keep their own settings."""
    logger = logging.getLogger("opentps_stfrue")
    handler = _TerminalHandler()
    previous_level = logger.level
    previous_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # OpenTPS's GUI adds a root handler, which would print each record again.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


@contextmanager
def open_progress_bar() -> Iterator[ProgressListener | None]:
    """Show a progress bar and yield its listener, or yield None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as progress_bar:
        task = progress_bar.add_task(Step.START, total=1.0)

        def update_progress(step: str, completed_fraction: float) -> None:
            if completed_fraction == 0:
                progress_bar.reset(task)
            progress_bar.update(task, description=step, completed=completed_fraction)

        yield update_progress


def print_error(message: str) -> None:
    print(f"Error: {format_message(message)}", file=sys.stderr)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {format_message(warning)}", file=sys.stderr)


def print_selected_inputs(descriptions: Mapping[str, str]) -> None:
    """Print the description of each input that was selected from a patient's export, by its role."""
    for role, description in descriptions.items():
        print(f"{_INPUT_LABELS[InputRole(role)]:14}{description}", flush=True)


def print_summary(record: Record, output_path: Path) -> None:
    """Print the warnings, density overrides and dose unit in `record`, and the path of the main output."""
    print_warnings(record["warnings"])
    for override in record.get("overrides", ()):
        if override["stated"]:
            print(f"Override: {override['structure']}, {override['stated']}, applied to: {override['applied_to']}")
    if "dose" in record:
        print(f"Doses are {record['dose']['meaning']}.")
    print(f"Wrote {output_path}")


def print_check_result(result: CheckResult, output_directory: Path) -> None:
    """Print the verdict with its reasons, the goals, the main metrics and the position of each structure."""
    print(f"Answer: {result.answer.verdict}")
    for reason in result.answer.reasons:
        print(f"  - {format_message(reason)}")
    for goal in result.answer.goals:
        print(format_message(str(goal)))
    for structure, metric in result.comparison.select_summary_metrics():
        print(
            f"{structure.name} {metric.name}: {metric.planning:.2f} to {metric.sct:.2f} Gy(RBE), "
            f"{metric.change:+.2f} (noise {metric.noise:.2f})"
        )
    print(f"Highest dose: {result.comparison.hot_spot}")
    for structure in result.comparison.structures:
        print(f"{structure.name}: {structure.describe_position()}")
    print_summary(result.record, output_directory / "report.html")


def print_scores(result: EvaluateResult) -> None:
    """Print the mean of each main metric of an evaluation, with its 95% confidence interval if it has one."""
    print(result.caption)
    for row in result.summary:
        if row["metric"] not in _PRINTED_METRICS:
            continue
        digits = 3 if "coverage" in row["metric"] else 1
        line = f"{row['image']:21}{row['metric']:26}{row['mean']:7.{digits}f}"
        if not math.isnan(row["ci_low"]):
            line += f"  (95%: {row['ci_low']:.{digits}f} to {row['ci_high']:.{digits}f})"
        print(line)


def print_time_estimate(duration_s: float) -> None:
    duration = f"{duration_s / 3600:.1f} hours" if duration_s > 7200 else f"{max(duration_s / 60, 1):.0f} min"
    print(f"This will take about {duration}. If it is stopped, the same command goes on from there.", flush=True)
