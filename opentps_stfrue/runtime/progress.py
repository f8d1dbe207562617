"""Progress reporting, cancellation, timings and warnings for one call of a public function.

A call consists of named steps. The caller passes a `ProgressListener`, which observes all steps. The code within a
step receives a `ProgressCallback`, which only needs to know how much of its own work is complete.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from threading import Event

from opentps_stfrue.errors import Cancelled

type ProgressListener = Callable[[str, float], None]
"""Receives the name of a step and the completed fraction of it, from 0 to 1."""

type ProgressCallback = Callable[[float], None]
"""Receives the completed fraction of the current step, from 0 to 1. Raises `Cancelled` if the work must stop."""


class Step(StrEnum):
    """The name of a step. The values are public: a listener receives them, and they are the keys of `timings_s`."""

    FIND = "find"
    READ = "read"
    ALIGN = "align"
    PRIORS = "priors"
    HARMONISE = "harmonise"
    NETWORK = "network"
    BOUNDS = "bounds"
    ANATOMY = "anatomy"
    CONTOURS = "contours"
    COMMISSION = "commission"
    DOSE = "dose"
    ANCHOR = "anchor"
    SCENARIOS = "scenarios"
    COMPARE = "compare"
    WRITE = "write"
    SPOTS = "spots"
    OPTIMISE = "optimise"
    CHECK = "check"
    START = "start"
    SIMULATE = "simulate"
    PREPARE = "prepare"
    TRAIN = "train"
    CALIBRATE = "calibrate"
    EVALUATE = "evaluate"
    ESTIMATE = "estimate"


def ignore_progress(completed_fraction: float) -> None:
    """Do nothing. This is the `ProgressCallback` of a caller that neither observes nor cancels."""


def scale_progress(report_progress: ProgressCallback, start: float, stop: float) -> ProgressCallback:
    """Return the callback of a subtask, which maps the subtask's range 0 to 1 to `start` to `stop` of the step."""
    return lambda completed_fraction: report_progress(start + completed_fraction * (stop - start))


@dataclass
class RunContext:
    """The state that all steps of one call share.

    Attributes:
        progress: The caller's listener.
        cancel: An event that the caller sets to stop the call at the next progress report.
        timings_s: The wall time of each completed step, summed over its repetitions.
        warnings: The warnings for the user, in the order in which they arose.
    """

    progress: ProgressListener | None = None
    cancel: Event | None = None
    timings_s: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def track_step(self, step: Step) -> Iterator[ProgressCallback]:
        """Time the enclosed block as `step`, report its start and end, and yield its progress callback."""
        step_name = str(step)

        def report_progress(completed_fraction: float) -> None:
            if self.cancel is not None and self.cancel.is_set():
                raise Cancelled(f"Cancelled during the step '{step_name}'.")
            if self.progress is not None:
                self.progress(step_name, completed_fraction)

        start_time = time.perf_counter()
        report_progress(0.0)
        yield report_progress
        report_progress(1.0)
        elapsed_s = time.perf_counter() - start_time
        self.timings_s[step_name] = round(self.timings_s.get(step_name, 0.0) + elapsed_s, 3)
