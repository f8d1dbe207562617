"""The `model` section of a record. It is apart from `sections.py` so that training needs no image library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opentps_stfrue.results.schema import DoseCalibrationSection, ModelSection

if TYPE_CHECKING:
    from opentps_stfrue.synthesis.bundle.calibration import BoundsCalibration
    from opentps_stfrue.synthesis.bundle.model_card import ModelCard


def create_model_section(card: ModelCard, out_of_domain_reasons: Sequence[str] | None = None) -> ModelSection:
    """Describe a model bundle, without its patient hashes and DVH factors.

    Args:
        out_of_domain_reasons: Why the bounds are only indicative for a CBCT, if the command has one.
    """
    fields: dict[str, Any] = {
        "name": card.name,
        "weights_sha256": card.weights_sha256,
        "network": card.network_config.network,
        "network_input": card.input_config.model_dump(by_alias=True),
    }
    if card.calibration is not None:
        fields |= _get_calibration_fields(card.calibration)
    if out_of_domain_reasons is not None:
        fields["out_of_domain_reasons"] = out_of_domain_reasons
    return ModelSection(**fields)


def _get_calibration_fields(calibration: BoundsCalibration) -> dict[str, Any]:
    dose_calibration = None
    if calibration.dose is not None:
        dose_calibration = DoseCalibrationSection(
            patient_count=calibration.dose.patient_count,
            research_patient_count=calibration.dose.research_patient_count,
            engine=calibration.dose.engine,
            heterogeneous_patient_count=calibration.dose.heterogeneous_patient_count,
        )
    return {
        "method": calibration.method,
        "alpha": calibration.alpha,
        "factor": calibration.factor,
        "margin_hu": calibration.margin_hu,
        "tissue_multipliers": calibration.tissue_multipliers,
        "map_sha256": calibration.map_sha256,
        "has_equal_slice_counts": calibration.has_equal_slice_counts,
        "coverage_range": calibration.coverage_percentiles,
        "domain": calibration.domain.model_dump(by_alias=True),
        "range_factor": calibration.range_factor,
        "dose_calibration": dose_calibration,
        "calibration_patient_count": len(calibration.patient_hashes),
    }
