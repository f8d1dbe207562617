"""The calibration domain: the kind of scan on which a model's bounds were calibrated.

The bounds have their stated coverage only for scans of that kind. For any other scan they are only indicative.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PositiveFloat

from opentps_stfrue.imaging.sidecar import ACQUISITION_KEYWORDS, SIMULATED_KEYWORD
from opentps_stfrue.synthesis.aliased_model import AliasedModel

_MIN_SIZE_RATIO = 0.8
_MAX_SIZE_RATIO = 1.25


class PixelSizeRange(AliasedModel):
    """The in-plane pixel sizes on which a model was trained or calibrated."""

    smallest_mm: PositiveFloat
    largest_mm: PositiveFloat

    @classmethod
    def from_sizes(cls, sizes_mm: Sequence[float]) -> Self:
        """Create the smallest size range that contains `sizes_mm`."""
        return cls(smallest_mm=min(sizes_mm), largest_mm=max(sizes_mm))

    def get_supported_size_mm(self, pixel_mm: float) -> float:
        """Return `pixel_mm` if it is within a factor of 1.25 of the range, and otherwise the range's nearest limit."""
        nearest_mm = min(max(pixel_mm, self.smallest_mm), self.largest_mm)
        return pixel_mm if _MIN_SIZE_RATIO <= pixel_mm / nearest_mm <= _MAX_SIZE_RATIO else nearest_mm

    def compute_zoom(self, spacing_mm: Sequence[float] | np.ndarray) -> tuple[float, float]:
        """Return the (y, x) factors that scale a slice with the [z, y, x] `spacing_mm` to a supported pixel size."""
        return (
            spacing_mm[1] / self.get_supported_size_mm(spacing_mm[1]),
            spacing_mm[2] / self.get_supported_size_mm(spacing_mm[2]),
        )


class CalibrationDomain(AliasedModel):
    """The properties that all calibration scans share. None means unknown, or different between the scans.

    Attributes:
        scanner: The CBCT scanner's model name.
        kvp: The peak tube voltage in kV.
        protocol: The name of the acquisition protocol.
        site: The body site that was scanned (DICOM's Body Part Examined), such as the pelvis.
        has_unnamed_protocol: No scan names its protocol, as some scanners never do. A scan that names none either is
            then taken to have the same protocol.
        has_real_scans: No scan was simulated.
        uses_stale_priors: The priors, which are the body and bone masks that the network receives, came from an earlier
            CT, as in a check, and not from the true CT of the day.
        uses_shading_correction: As in a check, a planning CT was used to correct the CBCT's shading, and to fill the
            volume outside the CBCT's field of view.
        has_whole_scans: The scans were neither cropped nor reduced to a few slices.
        pixel_size_range: The scans' pixel sizes.
        worst_quality_metrics: The largest value over the scans of each image-quality metric, in HU. Larger is worse.
    """

    scanner: str | None
    kvp: float | None
    protocol: str | None
    site: str | None
    has_unnamed_protocol: Annotated[bool, Field(alias="unnamed_protocol")] = False
    has_real_scans: Annotated[bool, Field(alias="real_scans")]
    uses_stale_priors: Annotated[bool, Field(alias="stale_priors")]
    uses_shading_correction: Annotated[bool, Field(alias="harmonised")]
    has_whole_scans: Annotated[bool, Field(alias="whole_scans")] = True
    pixel_size_range: Annotated[PixelSizeRange | None, Field(alias="pixels")] = None
    worst_quality_metrics: Annotated[dict[str, float], Field(alias="signs")] = Field(default_factory=dict)

    def get_out_of_domain_reasons(self, tags: Mapping[str, str], pixel_mm: float) -> list[str]:
        """Return the reasons why a CBCT is outside the domain.

        Args:
            tags: The CBCT's DICOM attributes by keyword. A simulated CBCT also has the key `SIMULATED_KEYWORD`, which
                is this package's own marker and not a DICOM attribute.
            pixel_mm: The CBCT's in-plane pixel size.
        """
        reasons = self._compare_acquisition(tags)
        if not self.has_real_scans and SIMULATED_KEYWORD not in tags:
            reasons = [f"the bounds were calibrated on simulated {self.site or 'CBCT'} scans only"]
        elif self.has_real_scans and SIMULATED_KEYWORD in tags:
            reasons.append("the scan is simulated, and the bounds were calibrated on real ones")
        if not self.uses_stale_priors:
            reasons.append("the bounds were calibrated with priors from the true CT (the paper's protocol)")
        elif not self.uses_shading_correction:
            reasons.append("the bounds were calibrated without the shading correction and fill from a planning CT")
        if not self.has_whole_scans:
            reasons.append("the bounds were calibrated on a crop or a few slices of each scan")
        supported_mm = self.pixel_size_range.get_supported_size_mm(pixel_mm) if self.pixel_size_range else pixel_mm
        if supported_mm != pixel_mm:
            reasons.append(f"the pixels are {pixel_mm:.2g} mm, and the bounds were calibrated at {supported_mm:.2g} mm")
        return reasons

    def _compare_acquisition(self, tags: Mapping[str, str]) -> list[str]:
        """Return a reason for each acquisition setting that differs, or that is unknown on either side."""
        acquisition = {name: tags.get(keyword) for name, keyword in ACQUISITION_KEYWORDS.items()}
        settings = {
            "scanner": (self.scanner, acquisition["scanner"]),
            "kVp": (self.kvp, float(acquisition["kvp"]) if acquisition["kvp"] else None),
            "protocol": (self.protocol, acquisition["protocol"]),
            "body site": (self.site, acquisition["site"]),
        }
        if not self.has_real_scans and self.kvp is None:
            del settings["kVp"]  # The CBCT simulator has no tube voltage.
        if self.has_unnamed_protocol and not acquisition["protocol"]:
            del settings["protocol"]
        return [
            f"the {name} is {actual or 'unknown'}, and the bounds were calibrated on {expected or 'an unknown one'}"
            for name, (expected, actual) in settings.items()
            if not expected or str(expected).casefold() != str(actual).casefold()
        ]
