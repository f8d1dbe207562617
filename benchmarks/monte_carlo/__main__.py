"""The Monte Carlo engine beside MCsquare, whose reference doses are stored once calculated."""

from functools import partial

from benchmarks.dose.references import SMALL_TARGET_CASE_BUILDERS
from benchmarks.measure import run_benchmarks
from benchmarks.monte_carlo import agreement, efficiency, noise, spots

if __name__ == "__main__":
    patient_cases = ("head", "pancreas", *SMALL_TARGET_CASE_BUILDERS)
    run_benchmarks(
        __doc__,
        {
            "spots": spots.measure_spots,
            "nist": spots.measure_nist_ranges,
            "inserts": agreement.measure_inserts,
            **{f"agreement-{name}": partial(agreement.measure_patient, name) for name in patient_cases},
            "noise": noise.measure_noise,
            "efficiency": efficiency.measure_efficiency,
        },
    )
