"""The outputs of the GUI's tasks, and the notes that the panel shows for them.

An output is pickled from the worker process. Its OpenTPS objects belong to no patient yet. The findings of a check are
not part of it: they are loaded from the result directory.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opentps_stfrue.analysis.goals.verdict import Verdict
from opentps_stfrue.results.csv_tables import MetricRow
from opentps_stfrue.results.schema import AlignmentSection, CheckRecord
from opentps_stfrue.results.stored import StoredCheck

if TYPE_CHECKING:
    from opentps.core.data import PatientData
    from opentps.core.data.images import DoseImage, Image3D, ROIMask

    from opentps_stfrue.dicom.writers.study_context import DicomStudyContext


@dataclass(frozen=True)
class DemoOutput:
    patient_data: list[PatientData]
    """The planning CT first, and then the CBCT, the plan and the masks."""
    settings: dict[str, Any]
    """The options, by keyword, that apply to this patient and to no other."""


@dataclass(frozen=True)
class PreviewOutput:
    cbct: Image3D
    """The aligned CBCT, cropped to its field of view."""
    body: ROIMask
    bone: ROIMask
    alignment: AlignmentSection
    centre_mm: list[float]
    """The centre (x, y, z) of the CBCT."""
    warnings: list[str]


@dataclass(frozen=True)
class GenerateOutput:
    images: dict[str, Image3D]
    """The synthetic CT `sct`, its bounds `lower` and `upper`, and their difference `uncertainty`."""
    checksum: str
    """Equal for equal `images`."""
    centre_mm: list[float]
    """The centre (x, y, z) of the synthesised region."""
    warnings: list[str]
    result_directory: Path
    study_context: DicomStudyContext
    """The patient, study and plan that a DICOM export refers to."""


@dataclass(frozen=True)
class CheckOutput:
    synthesis: GenerateOutput
    """Its `result_directory` is that of the whole check."""
    doses: dict[str, DoseImage]
    """`planning`, `sct`, `lower`, `upper`, and `difference`, which is `sct` minus `planning`."""
    centre_mm: list[float]
    """The centre (x, y, z) of the high-dose region."""
    difference_scale_gy: float
    """The dose difference at the ends of the colour scale."""


type TaskOutput = DemoOutput | PreviewOutput | GenerateOutput | CheckOutput


def describe_alignment(alignment: AlignmentSection) -> list[str]:
    """Return lines with the six degrees of freedom of the applied and of the residual offset."""
    lines = []
    for heading, offset in (("Applied", alignment.applied), ("A registration would add", alignment.residual)):
        lines += [
            f"{heading}:",
            f"  x, y, z  {_format_vector(offset.shift_mm)} mm",
            f"  pitch, yaw, roll  {_format_vector(offset.rotation_deg)}°",
        ]
    return lines


def _format_vector(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:+z.1f}" for value in values)


def describe_goals(summary: CheckRecord) -> list[str]:
    """Return a line with the verdict of each goal."""
    return [
        f"{goal.structure}, {goal.goal}: {goal.verdict}{'' if goal.estimate_passes else ' (the estimate fails)'}"
        for goal in summary.goals
    ]


def describe_key_findings(summary: CheckRecord) -> list[str]:
    """Return a sentence on the highest dose, and one on the displacement of each target."""
    return [
        f"Highest dose: {summary.hot_spot}.",
        *(
            f"{target.structure}: {summary.structures[target.structure].position_description}."
            for target in summary.targets
        ),
    ]


def list_structure_metrics(result: StoredCheck, structure_name: str) -> list[MetricRow]:
    """Return one row for each metric of a structure, without the goals, which the DVH window lists separately.

    A row's verdict only says whether the metric is not assessable or uncalibrated, and is otherwise empty.
    """
    rows_by_metric = {}
    for row in result.metrics:
        if row.structure == structure_name:
            verdict = row.verdict if row.verdict in (Verdict.NOT_ASSESSABLE, Verdict.UNCALIBRATED) else ""
            rows_by_metric[row.metric] = replace(row, goal="", estimate_passes=None, verdict=verdict)
    return list(rows_by_metric.values())
