"""The dose figures of `stfrue evaluate`: the errors of DVH metrics, and the coverage and width of their intervals."""

from collections import defaultdict

import numpy as np

from opentps_stfrue.analysis.dvh import DOSE_UNIT
from opentps_stfrue.analysis.dvh_intervals import add_dvh_intervals
from opentps_stfrue.conformal.scale_factors import ScaleFactors
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.training.metrics.aggregation import ScoreRow
from opentps_stfrue.training.metrics.image import Scores
from opentps_stfrue.workflow.research.dose_validation import DoseValidation

_SUMMARY_METRICS = ("Dmean", "D95", "D2")


def create_metric_rows(validation: DoseValidation, factors: ScaleFactors) -> list[ScoreRow]:
    """Return the rows of `dose.csv` for one scan: each assessable metric with its true value and its interval."""
    comparison = add_dvh_intervals(validation.comparison, factors)
    return [
        {
            "patient": validation.patient,
            "structure": structure.name,
            "is_target": structure.name in comparison.target_names,
            "metric": name,
            "kind": metric.definition.kind.value,
            "is_worst_case": bool(metric.definition.worst_case),
            "unit": metric.unit,
            "truth": validation.true_values[structure.name][name],
            "high_dose_gy": comparison.high_dose_gy,
            "sct": metric.sct,
            "planning": metric.planning,
            "interval_low": metric.interval_low,
            "interval_high": metric.interval_high,
        }
        for structure in comparison.structures
        for name, metric in structure.metrics.items()
        if name in validation.true_values.get(structure.name, ())
    ]


def compute_dose_scores(rows: list[ScoreRow], ct_role: CtRole) -> Scores:
    """Average the `rows` of one scan for the sCT or the planning CT. Errors and widths are in % of the high dose."""
    values_by_score = defaultdict(list)
    for row in rows:
        structure_role = "target" if row["is_target"] else "organ"
        percent_per_gy = 100 / row["high_dose_gy"]
        prefix = f"{structure_role}_{row['metric']}"
        is_summarised = row["unit"] == DOSE_UNIT and row["metric"] in _SUMMARY_METRICS
        if is_summarised:
            values_by_score[f"{prefix}_error_percent"].append(percent_per_gy * abs(row[ct_role] - row["truth"]))
        if ct_role == CtRole.SCT and not np.isnan(row["interval_low"]):
            kind = "worst_case" if row["is_worst_case"] else row["kind"].replace("%", "")
            is_covered = row["interval_low"] <= row["truth"] <= row["interval_high"]
            values_by_score[f"coverage_{structure_role}_{kind}"].append(is_covered)
            if is_summarised:
                width_gy = row["interval_high"] - row["interval_low"]
                values_by_score[f"{prefix}_half_width_percent"].append(percent_per_gy * width_gy / 2)
    return {name: float(np.mean(values)) for name, values in sorted(values_by_score.items())}
