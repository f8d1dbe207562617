"""A CT or CBCT together with its metadata, and the validation of its size and values."""

from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view, reorient_image

MAX_VOXEL_COUNT = 550_000_000


@dataclass(frozen=True)
class Scan:
    """An image that was read from a file or an OpenTPS object. All of its voxels are finite.

    Attributes:
        image: The voxels in LPS orientation, so that slices are axial.
        source: The path or name that identifies the scan in messages.
        stored_orientation: The orientation code of the file, in which results are returned to the user.
        tags: The DICOM attributes by keyword. Other formats have none.
        instance_uids: The SOP Instance UIDs of the scan's files.
        slice_positions_mm: A point in each original slice, if `image` was resampled from unevenly spaced slices.
        processing_notes: What the reader did to the scan, as phrases that follow the words "The scan".
    """

    image: sitk.Image
    source: str
    stored_orientation: str = "LPS"
    tags: dict[str, str] = field(default_factory=dict, repr=False)
    instance_uids: frozenset[str] = field(default=frozenset(), repr=False)
    slice_positions_mm: np.ndarray | None = field(default=None, repr=False)
    processing_notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_finite(get_array_view(self.image), self.source)

    @property
    def frame_uid(self) -> str:
        """The Frame of Reference UID, or "" if it is unknown."""
        return self.tags.get("FrameOfReferenceUID", "")

    @property
    def patient_id(self) -> str:
        """The Patient ID, stripped and case-folded for comparison, or "" if it is unknown."""
        return self.tags.get("PatientID", "").strip().casefold()

    def to_stored_orientation(self, image: sitk.Image) -> sitk.Image:
        """Return `image`, which is on this scan's grid, in the voxel order of the scan's file."""
        return reorient_image(image, self.stored_orientation)

    def require_frame(self, frame_uid: str, source: str) -> None:
        """Raise an `InputError` if the object `source` is known to be in another frame of reference than this scan."""
        if frame_uid and self.frame_uid and frame_uid != self.frame_uid:
            raise InputError(
                f"{source}: its frame of reference ({frame_uid}) is not that of {self.source} ({self.frame_uid}). "
                "Export the object that was made on that CT."
            )


@dataclass(frozen=True)
class ReferencedSeries:
    """The UIDs of the scan on which a structure set was drawn. A set is empty if those UIDs are unknown."""

    frame_uids: frozenset[str] = frozenset()
    series_uids: frozenset[str] = frozenset()
    instance_uids: frozenset[str] = frozenset()

    def refers_to(self, series_uid: str, instance_uids: frozenset[str]) -> bool:
        """Return whether the series `series_uid`, or any of its images `instance_uids`, is referenced."""
        return series_uid in self.series_uids or not self.instance_uids.isdisjoint(instance_uids)


def require_hounsfield(scan: Scan) -> Scan:
    """Return `scan`, or raise an `InputError` if its values are evidently HU + 1000 or normalised to about ±1."""
    values = get_array_view(scan.image)
    minimum = values.min()
    maximum = values.max()
    # With an offset of 1000, no voxel looks like air, and most of the tissue looks like dense bone.
    has_offset = minimum > -200 and (values > 700).sum() > (values > 200).sum() / 2 and (values > 700).mean() > 0.02
    is_normalised = -2 < minimum < maximum < 2
    if has_offset or is_normalised:
        raise InputError(
            f"{scan.source}: the values run from {minimum:g} to {maximum:g}, so they are not HU. "
            "Save the CT with air at −1000 and water at 0."
        )
    return scan


def require_finite(values: np.ndarray, source: object) -> None:
    """Raise an `InputError` that names `source` if any of `values` is NaN or infinite."""
    if not np.isfinite(values).all():
        raise InputError(f"{source}: some voxels are NaN or infinite. Set them to −1000 HU (air).")


def require_volume_size(size: tuple[int, ...], source: object) -> None:
    """Raise an `InputError` if `size`, from the header of `source`, is not that of a 3D volume or is too large."""
    size_text = " × ".join(map(str, size))
    if len(size) != 3 or min(size) < 2:
        raise InputError(f"{source}: the image size is {size_text}, which is not a 3D volume. Specify the whole scan.")
    if np.prod(size, dtype=float) > MAX_VOXEL_COUNT:
        raise InputError(
            f"{source}: {size_text} voxels is over the limit of {MAX_VOXEL_COUNT:,}. Crop or resample the image."
        )
