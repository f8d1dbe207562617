"""Loading an image, a plan or structures from a path or an OpenTPS object.

OpenTPS takes seconds to import, so its adapter is imported only when one of its objects is passed.
"""

import os

from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.dicom.readers.slice_geometry import SliceStack
from opentps_stfrue.imaging.scan import Scan, require_hounsfield
from opentps_stfrue.imaging.structures.model import StructureSet
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, read_mask_directory
from opentps_stfrue.pipeline.inputs.caching import get_cached_structures
from opentps_stfrue.pipeline.inputs.discovery import resolve_plan
from opentps_stfrue.pipeline.inputs.input_types import ImageInput, PlanInput, StructuresInput
from opentps_stfrue.settings.paths import require_readable_path
from opentps_stfrue.treatment.plan import Plan


def load_scan(image: ImageInput) -> Scan:
    """Load a CT or a CBCT, whatever the scale of its values."""
    if isinstance(image, Scan):
        return image
    if isinstance(image, SliceStack):
        return read_scan(image)
    if isinstance(image, str | os.PathLike):
        return read_scan(require_readable_path(image))
    from opentps_stfrue.opentps_adapter.images import to_scan

    return to_scan(image)


def load_ct(image: ImageInput) -> Scan:
    """Load a scan, and raise an `InputError` unless its values are HU."""
    return require_hounsfield(load_scan(image))


def load_plan(plan: PlanInput, ct: Scan) -> Plan:
    """Load a plan, and raise an `InputError` if it is in another frame of reference than `ct`."""
    loaded_plan = resolve_plan(plan)
    assert loaded_plan is not None
    ct.require_frame(loaded_plan.frame_of_reference_uid, loaded_plan.source)
    return loaded_plan


def load_structures(structures: StructuresInput, ct: Scan) -> StructureSet:
    """Load an RTSTRUCT file, a directory of masks or OpenTPS structures, and rasterise them on the grid of `ct`."""
    return get_cached_structures(_load_contour_set(structures), ct)


def format_scan_warnings(**scans: Scan) -> list[str]:
    """Return a warning for each correction made in reading `scans`. A keyword names its scan, as in `planning_CT`."""
    return [f"The {name.replace('_', ' ')} {note}." for name, scan in scans.items() for note in scan.processing_notes]


def _load_contour_set(structures: StructuresInput) -> ContourSet:
    if isinstance(structures, ContourSet):
        return structures
    if isinstance(structures, str | os.PathLike):
        path = require_readable_path(structures)
        return read_mask_directory(path) if path.is_dir() else read_structure_set(path)
    from opentps_stfrue.opentps_adapter.structures import to_contour_set

    return to_contour_set(structures)
