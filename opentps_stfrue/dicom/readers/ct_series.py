"""Read a DICOM CT series, or an image file, as a `Scan` in Hounsfield units (HU).

The offset of a slice is its position along the slice normal, in mm. Arrays are [slice, row, column].
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset

from opentps_stfrue.dicom.dataset import read_dataset, translate_dicom_errors
from opentps_stfrue.dicom.index import is_dicom_file
from opentps_stfrue.dicom.readers.pixel_data import iterate_pixel_frames
from opentps_stfrue.dicom.readers.slice_geometry import SliceHeader, SliceStack, find_series, read_slice_stack
from opentps_stfrue.dicom.readers.slice_spacing import MISSING_SLICE_RATIO, is_evenly_spaced, resample_to_even_spacing
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import AIR_HU, find_constant_slices
from opentps_stfrue.imaging.grid import get_orientation, reorient_image
from opentps_stfrue.imaging.image_io import get_image_suffix, read_image, read_image_header
from opentps_stfrue.imaging.scan import Scan

_PADDING_THRESHOLD_HU = -1500.0
"""Lower values are padding, which scanners use even where they state no PixelPaddingValue."""

_MAX_SUBSAMPLED_SPACING_MM = 3.0
"""A series from which slices were removed at regular intervals is accepted up to the usual planning spacing."""


def validate_image_headers(path: Path) -> SliceStack | Path:
    """Validate a scan without reading its voxels. Return the slices of a DICOM series, or the path of an image file."""
    if path.is_dir() or (not get_image_suffix(path) and is_dicom_file(path)):
        return read_slice_stack(find_series(path), str(path))
    read_image_header(path)
    return path


def read_scan(source: SliceStack | Path) -> Scan:
    """Read a scan from validated slices, a directory of DICOM slices, one slice of a series, or an image file."""
    validated_source = source if isinstance(source, SliceStack) else validate_image_headers(source)
    return _read_series(validated_source) if isinstance(validated_source, SliceStack) else read_image(validated_source)


def _read_series(stack: SliceStack) -> Scan:
    first_slice = stack.planes[0][0]
    positions_mm = stack.positions_mm
    offsets_mm = positions_mm @ first_slice.axes[:, 2]
    hu = _read_hu(stack)
    _set_blank_slices_to_air(hu, offsets_mm, stack.source)
    hu, slice_spacing_mm = resample_to_even_spacing(hu, offsets_mm, stack.source)
    processing_notes = _validate_spacing(stack, offsets_mm, slice_spacing_mm)
    image = sitk.GetImageFromArray(hu)
    del hu
    image.SetOrigin(positions_mm[0].tolist())
    image.SetSpacing((*first_slice.spacing_mm[::-1].tolist(), slice_spacing_mm))
    image.SetDirection((first_slice.axes / np.linalg.norm(first_slice.axes, axis=0)).ravel().tolist())
    return Scan(
        image=reorient_image(image),
        source=stack.source,
        stored_orientation=get_orientation(image),
        tags=stack.tags,
        instance_uids=stack.instance_uids,
        slice_positions_mm=None if is_evenly_spaced(offsets_mm) else positions_mm,
        processing_notes=processing_notes,
    )


def _validate_spacing(stack: SliceStack, offsets_mm: np.ndarray, slice_spacing_mm: float) -> tuple[str, ...]:
    """Refuse a series that is subsampled too coarsely. Return notes on its spacing, as phrases to follow "The scan"."""
    first_slice = stack.planes[0][0]
    notes = []
    if not is_evenly_spaced(offsets_mm):
        gaps_mm = np.diff(offsets_mm)
        notes.append(
            f"has slices {gaps_mm.min():.3g} to {gaps_mm.max():.3g} mm apart, "
            f"which were resampled at {slice_spacing_mm:.3g} mm"
        )
    elif (
        not stack.overlapping_count
        and abs(stack.planes[1][0].instance_number - first_slice.instance_number) > 1
        and slice_spacing_mm > MISSING_SLICE_RATIO * first_slice.thickness_mm
    ):
        if slice_spacing_mm > _MAX_SUBSAMPLED_SPACING_MM + 0.01:
            raise InputError(
                f"{stack.source}: slices are missing: InstanceNumber skips, and slices that are "
                f"{first_slice.thickness_mm:g} mm thick lie {slice_spacing_mm:.3g} mm apart. Export all slices."
            )
        notes.append(
            f"seems thinned out: its slices are {first_slice.thickness_mm:g} mm thick "
            f"and {slice_spacing_mm:.3g} mm apart"
        )
    if stack.overlapping_count:
        notes.append(f"has overlapping zones, of which {stack.overlapping_count} duplicate slices were left out")
    return tuple(notes)


def _read_hu(stack: SliceStack) -> np.ndarray:
    """Decode each file once, and return the HU of all planes. Several slices in one plane must be equal."""
    hu = np.empty((len(stack.planes), *stack.planes[0][0].shape), "f4")
    frames_by_path: dict[Path, dict[int, tuple[int, SliceHeader]]] = defaultdict(dict)
    for z, plane in enumerate(stack.planes):
        for header in plane:
            frames_by_path[header.path][header.frame_index] = z, header
    path_by_plane: dict[int, Path] = {}
    for path, frames in frames_by_path.items():
        with translate_dicom_errors(path, "a CT image"):
            dataset = read_dataset(path)
            frame_index = -1
            for frame_index, stored_values in enumerate(iterate_pixel_frames(dataset, path)):
                if frame_index not in frames:
                    continue
                z, header = frames[frame_index]
                slice_hu = _convert_to_hu(stored_values, header, dataset)
                if z in path_by_plane and not np.array_equal(hu[z], slice_hu):
                    raise InputError(
                        f"{path}: two slices have the same position and differ, in this file and in "
                        f"{path_by_plane[z]}. Export one acquisition or phase as its own series."
                    )
                hu[z] = slice_hu
                path_by_plane[z] = path
            if frame_index < max(frames):
                raise InputError(f"{path}: the file holds fewer frames than its header states. Export the file again.")
    return hu


def _convert_to_hu(stored_values: np.ndarray, header: SliceHeader, dataset: Dataset) -> np.ndarray:
    """Rescale one slice to HU, and set its padding (DICOM PS3.3, C.7.5.1.1.2) to air."""
    hu = (stored_values * header.rescale_slope + header.rescale_intercept).astype("f4")
    hu[hu < _PADDING_THRESHOLD_HU] = AIR_HU
    padding_value = dataset.get("PixelPaddingValue")
    if padding_value is not None:
        range_limit = dataset.get("PixelPaddingRangeLimit")
        padding_range = np.array([padding_value, padding_value if range_limit is None else range_limit])
        # The cast corrects a value that is stored as unsigned for signed pixels, or the reverse.
        min_padding, max_padding = np.sort(padding_range.astype(stored_values.dtype))
        is_padding = (stored_values >= min_padding) & (stored_values <= max_padding) & (hu > AIR_HU)
        if is_padding.any():
            hu[_select_border_components(is_padding)] = AIR_HU  # Tissue can have the padding value too.
    return hu


def _select_border_components(mask: np.ndarray) -> np.ndarray:
    """Return the connected components of a 2D mask that touch its border."""
    from scipy import ndimage

    labels, _ = ndimage.label(mask)
    return mask & np.isin(labels, np.concatenate([labels[[0, -1]].ravel(), labels[:, [0, -1]].ravel()]))


def _set_blank_slices_to_air(hu: np.ndarray, offsets_mm: np.ndarray, source: str) -> None:
    """Set each slice of one constant value to air, in place, and refuse one that interrupts the anatomy.

    Such a slice holds no data, even if its value is that of water. The exception is a phantom that fills the image,
    which is recognised by the corners of the other slices not being air.
    """
    is_blank = find_constant_slices(hu)
    data_indices = np.flatnonzero(~is_blank)
    if not is_blank.any() or not len(data_indices) or np.median(hu[data_indices, 0, 0]) > AIR_HU + 100:
        return
    for gap_index in np.flatnonzero(np.diff(data_indices) > 1):
        tissue_before, tissue_after = (hu[z] > AIR_HU / 2 for z in data_indices[gap_index : gap_index + 2])
        if (tissue_before & tissue_after).sum() > (tissue_before | tissue_after).sum() / 2:
            blank_offset_mm = offsets_mm[data_indices[gap_index] + 1]
            raise InputError(
                f"{source}: slices are missing: the slice at {blank_offset_mm:g} mm is blank. Export all slices."
            )
    hu[is_blank & (hu[:, 0, 0] > AIR_HU)] = AIR_HU
