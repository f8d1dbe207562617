"""Conversion of a `bundle.json` of an earlier format to the current one. Dictionaries here use the stored keys."""

from typing import Any

from opentps_stfrue.runtime.serialization import FrozenModel
from opentps_stfrue.synthesis.bundle.calibration import PatientHashes, compute_small_sample_coverage_percentiles


class _Format1Calibration(FrozenModel):
    patients: PatientHashes
    alpha: float


class _Format1Card(FrozenModel):
    """The values that the migration computes with. They are validated first, so that an error names the invalid key."""

    calibration: _Format1Calibration


def migrate_card(document: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed JSON `document` of a model card in the current format."""
    if document["format_version"] == 1:
        document = _migrate_format_1(document)
    if document["format_version"] in (2, 3, 4, 5):  # Every field that formats 3 to 6 add has a default.
        document = document | {"format_version": 6}
    return document


def _migrate_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """Convert to format 2, by adding the network and input settings that every bundle of format 1 had."""
    stored_calibration = document["calibration"]
    calibration = _Format1Card.parse(document).calibration
    percentiles = compute_small_sample_coverage_percentiles(len(calibration.patients), calibration.alpha)
    fixed_network_config = {"encoder": "resnet18", "residual": True, "spread": False}
    return document | {
        "format_version": 2,
        "shape": fixed_network_config | {key: document[key] for key in ("network", "decoder_channels")},
        "protocol": {"inputs": "cbct+seg", "stale_priors": True, "harmonised": True},
        "calibration": stored_calibration | {"factor": 0, "equal_slices": False, "coverage_range": percentiles},
    }
