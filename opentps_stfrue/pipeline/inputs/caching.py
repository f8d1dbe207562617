"""Caching on disk what is the same in every check of a plan: the body and bone masks, and the rasterised structures."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.grid import (
    create_image_like,
    get_array_view,
    get_geometry,
    get_image_content,
    get_mask_array,
)
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import PartialVolumeMask, RoiObservation, Structure, StructureSet
from opentps_stfrue.imaging.structures.rasterisation import ContourSet
from opentps_stfrue.runtime.cache import NamedArrays, get_or_compute
from opentps_stfrue.synthesis.priors import SegmentationPriors

_SCALAR_FIELDS = ("name", "extends_beyond_image", "voxels_per_sample", "outside_voxel_count")
"""The fields of `Structure` that are stored as JSON without conversion."""


def get_cached_priors(ct: sitk.Image, segment: Callable[[sitk.Image], SegmentationPriors]) -> SegmentationPriors:
    """Return `segment(ct)`, from the cache if a function of that name has segmented an identical image before."""

    def compute_packed_masks() -> NamedArrays:
        priors = segment(ct)
        return {"body": np.packbits(get_mask_array(priors.body)), "bone": np.packbits(get_mask_array(priors.bone))}

    def unpack_mask(packed_mask: np.ndarray) -> sitk.Image:
        hu = get_array_view(ct)
        return create_image_like(np.unpackbits(packed_mask, count=hu.size).reshape(hu.shape).view(bool), ct)

    packed_masks = get_or_compute("priors", (segment.__name__, get_image_content(ct)), compute_packed_masks)
    return SegmentationPriors(unpack_mask(packed_masks["body"]), unpack_mask(packed_masks["bone"]))


def get_cached_structures(contour_set: ContourSet, ct: Scan) -> StructureSet:
    """Rasterise `contour_set` on the grid of `ct`, or read the result from the cache.

    Only polygons are cached, because hashing a mask image takes as long as resampling it.
    """
    rois = contour_set.rois
    if not isinstance(rois, list) or any(isinstance(roi.geometry, sitk.Image) for roi in rois):
        return contour_set.rasterise_structures(ct)
    cache_key = (contour_set, get_geometry(ct.image), ct.tags, ct.instance_uids, ct.slice_positions_mm)
    arrays = get_or_compute("structures", cache_key, lambda: _serialise(contour_set.rasterise_structures(ct)))
    return _deserialise(arrays, contour_set.source)


def _serialise(structure_set: StructureSet) -> NamedArrays:
    """Return the arrays of each structure, with its index in their names, and all other fields as JSON."""
    arrays: NamedArrays = {}
    structure_fields = []
    for index, structure in enumerate(structure_set.structures):
        arrays[f"mask{index}"] = structure.mask
        if structure.sample_indices is not None:
            arrays[f"sample_indices{index}"] = structure.sample_indices
        if structure.partial_volume:
            arrays[f"corner{index}"] = structure.partial_volume.corner
            arrays[f"volume_fractions{index}"] = structure.partial_volume.volume_fractions
        structure_fields.append(
            {name: getattr(structure, name) for name in _SCALAR_FIELDS}
            | {"box": [(axis.start, axis.stop) for axis in structure.box], "observation": asdict(structure.observation)}
        )
    metadata = [structure_fields, structure_set.uid, structure_set.frame_uid, structure_set.warnings]
    return arrays | {"metadata": np.array(json.dumps(metadata))}


def _deserialise(arrays: NamedArrays, source: str) -> StructureSet:
    structure_fields, uid, frame_uid, warnings = json.loads(arrays["metadata"].item())
    structures = tuple(_deserialise_structure(arrays, index, fields) for index, fields in enumerate(structure_fields))
    return StructureSet(source, structures, uid, frame_uid, tuple(warnings))


def _deserialise_structure(arrays: NamedArrays, index: int, fields: dict[str, Any]) -> Structure:
    partial_volume = None
    if f"corner{index}" in arrays:
        partial_volume = PartialVolumeMask(arrays[f"corner{index}"], arrays[f"volume_fractions{index}"])
    return Structure(
        box=tuple(slice(*limits) for limits in fields["box"]),
        mask=arrays[f"mask{index}"],
        observation=RoiObservation(**fields["observation"]),
        sample_indices=arrays.get(f"sample_indices{index}"),
        partial_volume=partial_volume,
        **{name: fields[name] for name in _SCALAR_FIELDS},
    )
