"""The sCT as one step of an ordinary OpenTPS script, with the stock dose calculator and DVH."""

import tempfile

from opentps.core.data import DVH
from opentps.core.io import mcsquareIO, scannerReader
from opentps.core.processing.doseCalculation.doseCalculationConfig import DoseCalculationConfig
from opentps.core.processing.doseCalculation.protons.mcsquareDoseCalculator import MCsquareDoseCalculator

import opentps_stfrue as stfrue

with tempfile.TemporaryDirectory() as folder:
    patient = stfrue.write_demo_patient(folder)  # or your own paths
    pct, cbct = stfrue.read_ct(patient.pct), stfrue.read_ct(patient.cbct)
    plan = stfrue.read_plan(patient.plan)  # OpenTPS's reader would lose couch rotations
    target = stfrue.read_structures(patient.structures, pct)["CTV"]

    sct = stfrue.synthesize(cbct, pct, aligned=True).sct

    stfrue.enable_stock_mcsquare()
    calculator = MCsquareDoseCalculator()
    calculator.beamModel = mcsquareIO.readBDL(DoseCalculationConfig().bdlFile)  # must be the plan's machine
    calculator.ctCalibration = scannerReader.readScanner(DoseCalculationConfig().scannerFolder)
    calculator.nbPrimaries = 300_000
    dose = calculator.computeDose(sct, plan)

dose.imageArray = dose.imageArray * stfrue.RBE  # OpenTPS's dose is physical
dvh = DVH(target, dose)
print(f"CTV today: Dmean {dvh.Dmean:.1f} Gy(RBE), D95 {dvh.D95:.1f} Gy(RBE)")
