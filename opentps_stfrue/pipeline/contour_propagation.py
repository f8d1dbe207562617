"""Propagating the planning structures to the anatomy of the treatment day, which gives the *daily* structures."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import SimpleITK as sitk

from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import indices_to_points
from opentps_stfrue.imaging.registration.deformation_field import DeformationField
from opentps_stfrue.imaging.structures.model import DEVICE_ROI_TYPES, Structure, StructureSet
from opentps_stfrue.imaging.structures.propagation import deform_structure, replace_with_cbct_mask
from opentps_stfrue.imaging.structures.rigid_propagation import DailyAnatomy, RigidPropagation, move_structure
from opentps_stfrue.pipeline.synthetic_ct import SynthesisOutput
from opentps_stfrue.runtime.progress import ProgressCallback, RunContext, Step, ignore_progress
from opentps_stfrue.settings.choices import ContourMode
from opentps_stfrue.settings.options import ContourOptions


@dataclass(frozen=True)
class PropagatedStructures:
    structures: dict[str, Structure]
    """The daily structures by name. A structure that keeps its planning coordinates is absent."""
    deformation: DeformationField | None
    """The deformation between the reference CT and the sCT, if `contours` is "deformed"."""


def propagate_structures(
    structure_set: StructureSet,
    cbct_structures: Mapping[str, Structure],
    target_names: Collection[str],
    synthesis: SynthesisOutput,
    options: ContourOptions,
    run: RunContext,
) -> PropagatedStructures:
    """Move, deform or replace each structure of `structure_set`.

    `cbct_structures` were drawn on the CBCT's own grid, and replace the planning structures of their keys.
    """
    daily_structures: dict[str, Structure] = {}
    deformation = None
    with run.track_step(Step.CONTOURS) as report_progress:
        if options.contours != ContourMode.FIXED:
            daily_structures = move_structures(structure_set.structures, synthesis.anatomy, report_progress)
        if options.contours == ContourMode.DEFORMED:
            excluded_names = {*cbct_structures, *(() if options.deform_targets else target_names)}
            structures = [structure_set.get_structure(name) for name in daily_structures if name not in excluded_names]
            deformation = _register_deformably(synthesis)
            daily_structures |= _deform_structures(structures, daily_structures, deformation, synthesis, run)
        for name, cbct_structure in cbct_structures.items():
            planning_structure = structure_set.get_structure(name)
            replacement = replace_with_cbct_mask(
                daily_structures.get(name, planning_structure),
                cbct_structure.to_image(synthesis.native_cbct),
                synthesis.alignment.transform,
                synthesis.fov,
            )
            replacement = replace(replacement, candidates=())
            daily_structures[name] = _add_centroid_shift(replacement, planning_structure, synthesis.fov)
    return PropagatedStructures(daily_structures, deformation)


def move_structures(
    structures: Sequence[Structure], anatomy: DailyAnatomy, report_progress: ProgressCallback = ignore_progress
) -> dict[str, Structure]:
    """Move the structures rigidly with the patient. Empty ones, the couch and immobilisation devices are omitted."""
    propagation = RigidPropagation(anatomy)
    daily_structures = {}
    for index, structure in enumerate(structures):
        report_progress(index / len(structures))
        is_device = structure.observation.interpreted_type in DEVICE_ROI_TYPES
        if not is_device and structure.mask.any() and structure.voxel_count:
            daily_structures[structure.name] = propagation.propagate_structure(structure)
    return daily_structures


def _register_deformably(synthesis: SynthesisOutput) -> DeformationField:
    reference = synthesis.reference
    return DeformationField.from_images(reference.ct, synthesis.cts[CtRole.SCT], reference.priors.bone, synthesis.fov)


def _deform_structures(
    planning_structures: Sequence[Structure],
    rigid_structures: Mapping[str, Structure],
    deformation: DeformationField,
    synthesis: SynthesisOutput,
    run: RunContext,
) -> dict[str, Structure]:
    """Deform `planning_structures`. Each keeps its entry in `rigid_structures` as an alternative position."""
    grid = synthesis.planning_ct.image
    jacobian_determinant = deformation.compute_jacobian_determinant()
    deformed_structures = {}
    for structure in planning_structures:
        reference_structure = move_structure(structure, synthesis.reference.matrix, grid)
        deformed = None
        if reference_structure.mask.any():
            deformed = deform_structure(deformation, reference_structure, grid, jacobian_determinant)
        if deformed is None:
            run.warnings.append(f'The deformation folds or loses "{structure.name}", so it is moved rigidly.')
            continue
        deformed = replace(deformed, candidates=(rigid_structures[structure.name].subsample(),))
        deformed_structures[structure.name] = _add_centroid_shift(deformed, structure, grid)
    return deformed_structures


def _add_centroid_shift(daily_structure: Structure, planning_structure: Structure, grid: sitk.Image) -> Structure:
    """Return `daily_structure` with `shift_mm` set to the movement of its centroid, unless either is empty."""
    if not (daily_structure.voxel_count and planning_structure.voxel_count):
        return daily_structure
    daily_centroid_mm = indices_to_points(grid, daily_structure.get_indices().mean(axis=0))
    planning_centroid_mm = indices_to_points(grid, planning_structure.get_indices().mean(axis=0))
    return replace(daily_structure, shift_mm=tuple((daily_centroid_mm - planning_centroid_mm).tolist()))
