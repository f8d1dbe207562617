"""The verdicts on a goal, a structure or a whole check."""

from enum import StrEnum


class Verdict(StrEnum):
    """The outcome of comparing the interval of a DVH metric with a goal. The values are stored in results."""

    MET = "met"
    """The whole interval passes the goal."""
    NOT_MET = "not met"
    """The whole interval fails the goal."""
    UNCERTAIN = "uncertain"
    """The interval contains the goal's limit."""
    UNCALIBRATED = "uncalibrated"
    """The metric has no interval, or the calibration of the interval does not apply to this case."""
    NOT_ASSESSABLE = "not assessable"
    """The metric depends too much on anatomy that the CBCT does not determine."""
    NO_GOALS = "no goals"
    """The check has no goals, and its targets are assessable and calibrated."""
    NONE = ""
    """The metric or structure is assessable and calibrated, so only its goals have a verdict. This member is falsy."""
