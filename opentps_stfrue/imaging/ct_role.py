"""The four CTs on which a check calculates the dose."""

from enum import StrEnum


class CtRole(StrEnum):
    """The role of a CT in a check. The values are stored in results, as JSON keys and in file names."""

    PLANNING = "planning"
    """The CT on which the plan was made."""
    SCT = "sct"
    """The synthetic CT, which is estimated from the daily CBCT."""
    LOWER = "lower"
    """The synthetic CT with every voxel at the lower bound of its HU interval."""
    UPPER = "upper"
    """The synthetic CT with every voxel at the upper bound of its HU interval."""


DAILY_CT_ROLES = (CtRole.SCT, CtRole.LOWER, CtRole.UPPER)
"""The CTs that show the anatomy of the treatment day."""

CT_NAMES: dict[str, str] = {
    CtRole.PLANNING: "planning CT",
    CtRole.SCT: "sCT",
    CtRole.LOWER: "lower bound CT",
    CtRole.UPPER: "upper bound CT",
}
"""The name of each CT in running text."""
