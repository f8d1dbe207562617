"""Aggregation of scores: from scans to patients, and from patients to means with 95% confidence intervals.

A patient's scans are correlated, so each patient counts as one sample. The dictionaries' keys are the columns of
`patients.csv` and `summary.csv`, in which "image" is the name of a bundle or a baseline.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from opentps_stfrue.conformal.intervals import TISSUE_LOWER_LIMITS_HU
from opentps_stfrue.training.metrics.image import Scores, compute_stratified_error

type ScoreRow = dict[str, Any]

_STRATIFIED_ERROR = "stratified_error"
_LABEL_COLUMNS = ("image", "patient", "scans")


def average_by_patient(scored_scans: Iterable[tuple[str, str, Scores]], alpha: float) -> list[ScoreRow]:
    """Return one row for each image and patient in the (image, patient, scores) tuples, with the mean of each score."""
    scores_by_patient = defaultdict(list)
    for image, patient, scores in scored_scans:
        scores_by_patient[image, patient].append(scores)
    rows = []
    for (image, patient), scan_scores in scores_by_patient.items():
        means = {
            metric: float(_average_without_nan(np.array([scores.get(metric, np.nan) for scores in scan_scores])))
            for metric in _collect_keys(scan_scores)
        }
        if "coverage" in means:
            means[_STRATIFIED_ERROR] = compute_stratified_error(_get_tissue_coverages([means])[0], alpha)
        rows.append({"image": image, "patient": patient, "scans": len(scan_scores), **means})
    return rows


def summarise_patients(patient_rows: Sequence[ScoreRow], alpha: float) -> list[ScoreRow]:
    """Return one row for each image and metric in `patient_rows`, with the mean and its confidence interval."""
    summary = []
    for image in dict.fromkeys(row["image"] for row in patient_rows):
        image_rows = [row for row in patient_rows if row["image"] == image]
        for metric in _collect_keys(image_rows)[len(_LABEL_COLUMNS) :]:
            summary.append({"image": image, "metric": metric, **_summarise_metric(image_rows, metric, alpha)})
    return summary


def _summarise_metric(rows: Sequence[ScoreRow], metric: str, alpha: float) -> ScoreRow:
    """Return the mean of `metric` with its Student's t interval, over the patients that have a value.

    As in the paper, the stratified error is computed from the tissue classes' mean coverages, and is not averaged.
    """
    values = np.array([row.get(metric, np.nan) for row in rows])
    has_value = ~np.isnan(values)
    if metric == _STRATIFIED_ERROR:
        mean, standard_error = _compute_jackknife(
            _get_tissue_coverages(rows)[has_value],
            lambda coverages: compute_stratified_error(_average_without_nan(coverages), alpha),
        )
    else:
        mean, standard_error = _compute_jackknife(values[has_value], lambda subset: float(_average_without_nan(subset)))
    half_width = stdtrit(has_value.sum() - 1, 0.975) * standard_error
    ci_low, ci_high = np.clip([mean - half_width, mean + half_width], 0, _get_upper_limit(metric)).tolist()
    return {"mean": mean, "ci_low": ci_low, "ci_high": ci_high, "patients": int(has_value.sum())}


def _get_upper_limit(metric: str) -> float:
    """Return the largest possible value of `metric`, from its unit suffix. A metric without one is a fraction."""
    if metric.endswith(("_hu", "_db", "_mm")):
        return np.inf
    return 100 if metric.endswith("_percent") else 1


def _collect_keys(rows: Sequence[ScoreRow]) -> list[str]:
    """Return every key of `rows` once, in order of first appearance."""
    return list({key: None for row in rows for key in row})


def _compute_jackknife(samples: np.ndarray, statistic: Callable[[np.ndarray], float]) -> tuple[float, float]:
    """Return `statistic(samples)` and its jackknife standard error, which for a mean equals the usual one."""
    if len(samples) < 2:
        return statistic(samples), float("nan")
    leave_one_out = [statistic(np.delete(samples, index, axis=0)) for index in range(len(samples))]
    return statistic(samples), float(np.std(leave_one_out) * np.sqrt(len(samples) - 1))


def _get_tissue_coverages(rows: Sequence[ScoreRow]) -> np.ndarray:
    """Return the coverages as [row, tissue class]."""
    return np.array([[row[f"coverage_{tissue}"] for tissue in TISSUE_LOWER_LIMITS_HU] for row in rows])


def _average_without_nan(values: np.ndarray) -> np.ndarray:
    """Average along the first axis like `np.nanmean`, but without its warning if all values are NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)
