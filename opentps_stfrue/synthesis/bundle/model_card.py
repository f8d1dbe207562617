"""The model card, `bundle.json`: a model's architecture, inputs, training patients and calibration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from opentps_stfrue.conformal.scale_factors import ScaleFactors
from opentps_stfrue.synthesis.aliased_model import AliasedModel
from opentps_stfrue.synthesis.bundle.calibration import BoundsCalibration, PatientHashes, PlanTraits
from opentps_stfrue.synthesis.bundle.calibration_domain import PixelSizeRange
from opentps_stfrue.synthesis.networks.base import InputMode
from opentps_stfrue.synthesis.networks.fast_ddpm import DiffusionConfig
from opentps_stfrue.synthesis.networks.guided import GuidedConfig
from opentps_stfrue.synthesis.networks.unetpp import UNetConfig
from opentps_stfrue.synthesis.quality_control.image_quality import QualityMetrics, get_quality_warnings

FORMAT_VERSION = 6
STARTER_DIRECTORY = Path(__file__).parents[1] / "starter"
"""The bundle that is installed with the package."""

type NetworkConfig = Annotated[UNetConfig | DiffusionConfig | GuidedConfig, Field(discriminator="network")]


class InputConfig(AliasedModel):
    """How the network's input was prepared in training, and so how it must be prepared for prediction.

    Attributes:
        input_mode: Whether the network sees the CBCT, the priors (the body and bone masks), or both.
        uses_stale_priors: The priors come from an earlier CT, as in a check, and not from the true CT.
        uses_shading_correction: The planning CT is used to correct the CBCT's shading, and to fill the volume outside
            the CBCT's field of view.
        guided: The network also sees the adjacent slices and, with shading correction, the guide: the planning CT,
            deformed to the CBCT.
        crop_size: The side length of the centre crop in pixels. It applies in training and evaluation, and not in a
            check.
        pixel_size_range: The pixel sizes of the training scans.
    """

    input_mode: Annotated[InputMode, Field(alias="inputs")]
    uses_stale_priors: Annotated[bool, Field(alias="stale_priors")]
    uses_shading_correction: Annotated[bool, Field(alias="harmonised")]
    guided: bool = False
    crop_size: Annotated[int | None, Field(alias="crop", gt=0)] = None
    pixel_size_range: Annotated[PixelSizeRange | None, Field(alias="pixels")] = None


class ModelCard(AliasedModel):
    """The content of `bundle.json`.

    Attributes:
        format_version: The version of the file's format. `migration` converts earlier ones.
        name: The model's name in messages and reports.
        network_config: The network's architecture.
        input_config: The preparation of the network's input.
        training_hashes: The hashes of all identifiers of the training and validation patients.
        split: The hashes of the patients' names, by their role in the dataset split.
        training_description: A summary of the training run, in sentences.
        calibration: The conformal calibration of the bounds, or None for a model without bounds.
        other_calibrations: The calibrations of further body sites. `select_site` makes one of them `calibration`.
        weights_sha256: The checksum of `weights.safetensors`.
    """

    format_version: Literal[6] = 6
    name: str
    network_config: Annotated[NetworkConfig, Field(alias="shape")]
    input_config: Annotated[InputConfig, Field(alias="protocol")]
    training_hashes: Annotated[PatientHashes, Field(alias="trained_on")]
    split: dict[str, PatientHashes] = Field(default_factory=dict)
    training_description: Annotated[str, Field(alias="training")]
    calibration: BoundsCalibration | None = None
    other_calibrations: Annotated[tuple[BoundsCalibration, ...], Field(alias="other_sites")] = ()
    weights_sha256: str = ""

    @property
    def calibrations(self) -> tuple[BoundsCalibration, ...]:
        """The calibrations of all body sites."""
        return (self.calibration, *self.other_calibrations) if self.calibration else ()

    def select_site(self, *sites: str | None) -> Self:
        """Return the card whose `calibration` is that of the first of `sites` that has one, or else the widest."""
        if not self.other_calibrations:
            return self
        calibrations = self.calibrations
        by_site = {(calibration.domain.site or "").casefold(): calibration for calibration in calibrations}
        widest = max(calibrations, key=lambda calibration: calibration.range_factor or 0)
        selected = next((by_site[site.casefold()] for site in sites if site and site.casefold() in by_site), widest)
        others = tuple(calibration for calibration in calibrations if calibration is not selected)
        return self.copy_with_changes(calibration=selected, other_calibrations=others)

    @property
    def dose_factors(self) -> ScaleFactors:
        """The scale factors of the DVH intervals. Without a dose calibration there are none."""
        return self.calibration.dose.factors if self.calibration and self.calibration.dose else {}

    @property
    def has_one_target_per_plan(self) -> bool:
        """Whether the dose calibration had only research plans, each of which treats one target."""
        dose = self.calibration.dose if self.calibration else None
        return dose is not None and dose.research_patient_count >= dose.patient_count

    def get_dose_out_of_domain_reasons(self, plan: PlanTraits) -> list[str]:
        """Return why the DVH intervals are only indicative for `plan`."""
        if self.calibration is None or self.calibration.dose is None:
            return []
        return self.calibration.dose.get_out_of_domain_reasons(plan, self.calibration.alpha)

    def get_out_of_domain_reasons(
        self, tags: Mapping[str, str], pixel_mm: float, quality_metrics: QualityMetrics
    ) -> list[str]:
        """Return why the bounds are only indicative for a CBCT with the DICOM attributes `tags`, by keyword."""
        if self.calibration is None:
            return ["the model is not calibrated"]
        domain = self.calibration.domain
        reasons = domain.get_out_of_domain_reasons(tags, pixel_mm)
        if domain.uses_shading_correction:  # Quality metrics need a planning CT, so other calibrations have none.
            reasons += get_quality_warnings(quality_metrics, domain.worst_quality_metrics)
        return reasons + self.calibration.get_method_warnings()
