"""Read files as OpenTPS objects for users' scripts, without the defects of OpenTPS's own DICOM readers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opentps_stfrue.dicom.readers import rt_ion_plan
from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.images import attach_scan_metadata, to_ct_image, to_roi_mask
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.opentps_adapter.structures import attach_roi_observation
from opentps_stfrue.pipeline.inputs.input_types import ImageInput
from opentps_stfrue.pipeline.inputs.loading import load_scan, load_structures
from opentps_stfrue.settings.paths import PathLike, require_readable_path

if TYPE_CHECKING:
    from opentps.core.data.images import CTImage, ROIMask
    from opentps.core.data.plan import ProtonPlan


def read_ct(path: PathLike) -> CTImage:
    """Read a CT or CBCT that is stored in any orientation.

    Args:
        path: A directory of DICOM slices, one slice of a series, or a NIfTI, MetaImage or NRRD file.

    Returns:
        The image in HU, with its axes along the patient's axes.

    Raises:
        InputError: The scan is missing, damaged or incomplete, or the directory holds several series.
    """
    scan = load_scan(path)
    ct = to_ct_image(scan.image, require_readable_path(path).name, scan.frame_uid)
    attach_scan_metadata(ct, scan)
    return ct


def read_plan(path: PathLike) -> ProtonPlan:
    """Read a proton plan, with the couch rotations, patient position and fraction groups that OpenTPS's reader loses.

    Args:
        path: An RT Ion Plan file.

    Returns:
        The plan. A feet-first or prone plan has the angles that give the same beam directions in a head-first supine
        patient, which is the only position in OpenTPS.

    Raises:
        InputError: The file is missing or damaged, or the plan has a feature that cannot be calculated.
    """
    return to_proton_plan(rt_ion_plan.read_plan(require_readable_path(path)))


def read_structures(path: PathLike, ct: ImageInput) -> dict[str, ROIMask]:
    """Read structures as masks on the grid of a CT.

    Args:
        path: An RT Structure Set file, or a directory with one mask image for each structure.
        ct: The CT on which the structures were drawn, as a path or an OpenTPS image.

    Returns:
        The mask of each structure, by name. A mask keeps its structure's type and density override for a check.

    Raises:
        InputError: A file is missing or damaged, the structures belong to another frame of reference, or a structure
            with a density override extends beyond the CT.
    """
    scan = load_scan(ct)
    masks = {}
    for structure in load_structures(path, scan).structures:
        if structure.extends_beyond_image and structure.observation.properties:
            raise InputError(
                f'{path}: "{structure.name}" has a density override and leaves the CT, so a mask would cut it. '
                "Pass the file itself as `structures`."
            )
        mask = to_roi_mask(structure.to_image(scan.image), structure.name)
        attach_roi_observation(mask, structure.observation, structure.extends_beyond_image)
        masks[structure.name] = mask
    return masks
