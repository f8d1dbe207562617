"""A result directory as typed objects. `loading.load_result` creates them.

Images are SimpleITK images in LPS voxel order. They are read on every access and are not cached, so that iterating
over the structures of a check or the scans of a course holds one image at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import SimpleITK as sitk

from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.results.course_schema import CourseRecord
from opentps_stfrue.results.csv_tables import (
    DVH_FILE_NAME,
    METRICS_FILE_NAME,
    MetricRow,
    StructureDvh,
    read_dvh_table,
    read_metrics_table,
    read_result_table,
)
from opentps_stfrue.results.figure_data import FIGURE_DATA_FILE_NAME, FigureData, read_figure_data
from opentps_stfrue.results.images import read_vector_image
from opentps_stfrue.results.record import Record
from opentps_stfrue.results.schema import CheckRecord, ResultRecord

DOSE_PREFIX = "dose_"
DOSE_VARIANCE_PREFIX = "dose_variance_"
DEFORMATION_FIELD_FILE_NAME = "deformation_field.nii.gz"


class LazyMapping[T](Mapping[str, T]):
    """A read-only mapping that calls the loader of a key on every access to its value."""

    def __init__(self, loaders: Mapping[str, Callable[[], T]]) -> None:
        self._loaders = dict(loaders)

    def __getitem__(self, key: str) -> T:
        return self._loaders[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __repr__(self) -> str:
        return f"LazyMapping(keys={list(self)})"


@dataclass(frozen=True, eq=False)
class StoredResult:
    """The stored result of any command.

    Attributes:
        directory: The result directory.
        record: The plain dictionary that `result.json` holds.
        summary: The same content as a typed model.
        images: The scalar images by file name without `.nii.gz`, such as `sct`, `fov` or `dose`.
    """

    directory: Path
    record: Record = field(repr=False)
    summary: ResultRecord = field(repr=False)
    images: Mapping[str, sitk.Image] = field(repr=False)

    def read_table(self, name: str) -> list[dict[str, str]]:
        """Read a CSV file of the result.

        Args:
            name: The file name without `.csv`, such as `summary` or `trend`.

        Returns:
            A dictionary of texts by column for each row, without the apostrophes that protect a spreadsheet.

        Raises:
            InputError: The file is missing or damaged.
        """
        return read_result_table(self.directory / f"{name}.csv")


@dataclass(frozen=True, eq=False)
class StoredCheck(StoredResult):
    """The stored result of `check` or `demo`. Its properties raise an `InputError` for a missing or damaged file.

    Attributes:
        masks: The mask of each structure on the treatment day, by name, on the planning CT's grid.
    """

    summary: CheckRecord = field(repr=False)
    masks: Mapping[str, sitk.Image] = field(repr=False)

    @cached_property
    def metrics(self) -> list[MetricRow]:
        """The rows of `metrics.csv`."""
        return read_metrics_table(self.directory / METRICS_FILE_NAME, self.summary.structures)

    @cached_property
    def dvhs(self) -> dict[str, StructureDvh]:
        """The dose-volume histograms of `dvh.csv`, by structure name."""
        return read_dvh_table(self.directory / DVH_FILE_NAME, self.summary.structures)

    @property
    def doses(self) -> Mapping[str, sitk.Image]:
        """The doses `planning`, `sct`, `lower` and `upper`, in Gy(RBE) for the whole course."""
        return self._select_images_by_role(DOSE_PREFIX)

    @property
    def dose_variances(self) -> Mapping[str, sitk.Image]:
        """The variance of each voxel of the `planning` and `sct` doses, in Gy(RBE)², on the dose engine's grid.

        It is empty unless a stochastic engine calculated each dose.
        """
        return self._select_images_by_role(DOSE_VARIANCE_PREFIX)

    @property
    def deformation_field(self) -> sitk.Image | None:
        """The displacement (x, y, z) in mm from each point of the sCT to the same tissue in the planning CT.

        It has a coarse grid around the body in the CBCT's field of view, and is None unless contours were deformed.
        """
        path = self.directory / DEFORMATION_FIELD_FILE_NAME
        return read_vector_image(path) if path.exists() else None

    @cached_property
    def figure_data(self) -> FigureData | None:
        """The planes and maps of the report's figures, or None for an older result."""
        path = self.directory / FIGURE_DATA_FILE_NAME
        return read_figure_data(path) if path.exists() else None

    def _select_images_by_role(self, prefix: str) -> Mapping[str, sitk.Image]:
        roles = [str(role) for role in CtRole if prefix + role in self.images]
        return LazyMapping({role: partial(self.images.__getitem__, prefix + role) for role in roles})


@dataclass(frozen=True, eq=False)
class StoredCourse(StoredResult):
    """The stored result of `course`.

    Attributes:
        scans: The result of each scan that was not refused, in the order of `summary.patients` and their scans. The
            key is the scan's directory relative to the course's, such as `scans/2027-03-01-12137109-f2e4aa4f`.
    """

    summary: CourseRecord = field(repr=False)
    scans: Mapping[str, StoredCheck] = field(repr=False)
