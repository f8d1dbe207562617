"""Loading structures that were drawn on the CBCT, and pairing them with the planning structures that they replace."""

import os
import re

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import Structure, StructureSet
from opentps_stfrue.pipeline.inputs.input_types import StructuresInput
from opentps_stfrue.pipeline.inputs.loading import load_structures
from opentps_stfrue.runtime.progress import RunContext

_SCAN_SUFFIX = re.compile(r"[\s_-]+(cbct|plan_?ct|pct|ct|today)$")


def describe_structures_source(structures: StructuresInput | None) -> str | None:
    """Return the text that result.json stores as the source of `structures`."""
    if structures is None:
        return None
    return os.fspath(structures) if isinstance(structures, str | os.PathLike) else "given as objects"


def load_cbct_structures(
    structures: StructuresInput | None, cbct: Scan, planning_set: StructureSet, run: RunContext
) -> dict[str, Structure]:
    """Load `structures` on the grid of `cbct`, by the name of the planning structure that each replaces.

    Names are compared without letter case, and without a suffix that names a scan, such as "_CBCT".
    """
    if structures is None:
        return {}
    cbct_set = load_structures(structures, cbct)
    replacements: dict[str, Structure] = {}
    unmatched_names = []
    empty_names = []
    for structure in cbct_set.structures:
        if not structure.mask.any():
            empty_names.append(structure.name)
            continue
        planning_name = _find_planning_name(structure.name, planning_set)
        if planning_name is None:
            unmatched_names.append(structure.name)
        elif planning_name in replacements:
            raise InputError(
                f'{cbct_set.source}: two structures could replace "{planning_name}". Rename or remove one of them.',
                "cbct_structures",
            )
        else:
            replacements[planning_name] = structure
    if not replacements and not unmatched_names:
        raise InputError(
            f"{cbct_set.source}: none of its structures has any volume in the CBCT. Specify structures that were drawn "
            f"on {cbct.source}.",
            "cbct_structures",
        )
    if empty_names:
        run.warnings.append(f"Of the structures drawn on the CBCT, these are empty: {', '.join(empty_names)}.")
    if not replacements:  # The lookup raises an error that lists the planning structures.
        planning_set.get_structure(unmatched_names[0], cbct_set.source)
    if unmatched_names:
        run.warnings.append(
            f"Of the structures drawn on the CBCT, these replace none of the plan's: {', '.join(unmatched_names)}."
        )
    return replacements


def _find_planning_name(cbct_name: str, planning_set: StructureSet) -> str | None:
    """Return the planning name that equals `cbct_name`, or else the only one with the same stem, or else None."""
    planning_names = [structure.name for structure in planning_set.structures]
    similar_names = [name for name in planning_names if _get_stem(name) == _get_stem(cbct_name)]
    matches = [name for name in similar_names if name == cbct_name] or similar_names
    return matches[0] if len(matches) == 1 else None


def _get_stem(name: str) -> str:
    return _SCAN_SUFFIX.sub("", name.casefold())
