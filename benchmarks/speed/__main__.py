"""Each feature through each interface, from process start to report, beside the stock assembly.

Run nothing else meanwhile. All cases take about two hours on two cores, and an interrupted run continues.
"""

from functools import partial
from pathlib import Path

from benchmarks.measure import Figures, run_benchmarks
from benchmarks.speed import features, growth
from benchmarks.speed.patients import PATIENT_BUILDERS, prepare_patient

STOCK_PRIMARIES = 10_000_000

_FIRST_CHECK_OPTIONS = {
    "default": {},
    "anchored": {"engine": "fast", "anchor": True},
    "mcsquare": {"engine": "mcsquare", "primaries": STOCK_PRIMARIES},
}


def _measure_features(size: str, work_directory: Path, small: bool) -> Figures:
    return features.measure_clinical(prepare_patient(size, work_directory, small), work_directory)


def _measure_stock(work_directory: Path, small: bool) -> Figures:
    from benchmarks.speed import stock  # Its imports would count in the peak memory of each later command.

    patient = prepare_patient("clinical", work_directory, small)
    return stock.measure_steps(patient, work_directory, small, 10_000 if small else STOCK_PRIMARIES)


def _measure_first_check(options: dict[str, object], work_directory: Path, small: bool) -> Figures:
    if small:
        options = options | {"primaries": 24_000}
    return features.measure_first_check(prepare_patient("clinical", work_directory, small), work_directory, options)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "start": features.measure_start,
            "research": features.measure_research,
            **{f"features-{size}": partial(_measure_features, size) for size in PATIENT_BUILDERS},
            "growth-of-a-check": growth.measure_check,
            "growth-of-a-course": growth.measure_course,
            "stock": _measure_stock,
            **{
                f"first-{name}": partial(_measure_first_check, options)
                for name, options in _FIRST_CHECK_OPTIONS.items()
            },
        },
    )
