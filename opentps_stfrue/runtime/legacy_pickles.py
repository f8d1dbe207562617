"""Keep the OpenTPS patients that were saved with earlier versions of this package loadable.

OpenTPS saves a patient with pickle. Earlier versions attached instances of four of their own classes to plans and
structures, so those files name classes that no longer exist. The stand-ins here load each instance as the builtin data
that is attached today (see `opentps_adapter.stored_attributes`).

Unpickling imports this package before it looks up a class, so the package registers the stand-ins on import. This
module must therefore import only the standard library.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _LegacyDataclass(dict[str, Any]):
    """Loads a pickled dataclass as a dictionary of its fields, and is saved again as a plain dictionary."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.update(fields)

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


class _LegacyNamedTuple:
    """Loads a pickled named tuple as a plain tuple."""

    def __new__(cls, *fields: object) -> Any:
        return fields


def register_legacy_classes() -> None:
    """Make the stand-ins available under the module paths and class names that old files contain."""
    plan_module = ModuleType("opentps_stfrue.rays.plan")
    vars(plan_module).update(Origin=_LegacyDataclass, StatedDose=_LegacyDataclass, Scheduled=_LegacyNamedTuple)
    sys.modules["opentps_stfrue.rays"] = ModuleType("opentps_stfrue.rays")
    sys.modules[plan_module.__name__] = plan_module
    vars(import_module("opentps_stfrue.imaging.structures")).update(Observation=_LegacyDataclass)
