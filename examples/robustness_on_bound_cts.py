"""Does the spinal cord's dose hold on both bound CTs? They are scenarios, not a confidence interval."""

import tempfile

import opentps_stfrue as stfrue

LIMIT_GY = 45.0

with tempfile.TemporaryDirectory() as folder:
    patient = stfrue.write_demo_patient(folder)  # or your own paths, beam model and scanner
    today = stfrue.synthesize(patient.cbct, patient.pct, aligned=True)
    cord = stfrue.read_structures(patient.structures, patient.pct)["SpinalCord"].imageArray & today.body.imageArray

    for ct in (today.lower, today.sct, today.upper):
        result = stfrue.calculate_dose(
            ct, patient.plan, beam_model="generic", scanner="generic", engine="fast", cross_check=False
        )
        highest = result.dose.imageArray[cord].max()
        print(f"{ct.name}: cord maximum {highest:.1f} Gy(RBE), {'over' if highest > LIMIT_GY else 'under'} the limit")
