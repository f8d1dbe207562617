"""How have the dose and the DVHs changed since planning?"""

import tempfile

import opentps_stfrue as stfrue

with tempfile.TemporaryDirectory() as folder:
    patient = stfrue.write_demo_patient(folder)  # or your own paths, beam model and scanner
    result = stfrue.check(
        patient.cbct,
        patient.pct,
        patient.plan,
        patient.structures,
        beam_model="generic",
        scanner="generic",
        aligned=True,
        engine="fast",
    )

print("Answer:", result.answer.verdict)
for structure in result.comparison.structures:
    for name in ("Dmean", "D95", "D2"):
        metric = structure.metrics[name]
        print(f"{structure.name} {name}: {metric.change:+.1f} Gy(RBE), noise {metric.noise:.1f}")

difference = result.doses["sct"].imageArray - result.doses["planning"].imageArray
print(f"Largest rise inside today's body: {difference[result.synthesis.body.imageArray].max():.1f} Gy(RBE)")
