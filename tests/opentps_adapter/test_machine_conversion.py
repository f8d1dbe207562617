"""A machine as plain data, and its conversion to and from OpenTPS's objects."""

import pickle

import numpy as np
from opentps.core.io.mcsquareIO import readBDL
from opentps.core.io.scannerReader import readScanner

from opentps_stfrue.opentps_adapter.machine_conversion import (
    from_bdl,
    from_mcsquare_calibration,
    to_bdl,
    to_mcsquare_calibration,
)
from opentps_stfrue.opentps_adapter.mcsquare.executable import SHIPPED_MCSQUARE_DIRECTORY
from tests.builders.machines import GENERIC_BEAM_MODEL


def test_machine_pickle_refers_to_no_opentps_class(generic):
    assert b"opentps.core" not in pickle.dumps(generic)


def test_bdl_round_trip_keeps_mcsquare_text():
    bdl = readBDL(GENERIC_BEAM_MODEL)
    materials = [{"name": shifter.material.name, "ID": shifter.material.number} for shifter in bdl.rangeShifters]
    assert to_bdl(from_bdl(bdl)).mcsquareFormatted(materials) == bdl.mcsquareFormatted(materials)


def test_calibration_round_trip_keeps_materials_and_stopping_powers(generic):
    original = readScanner(str(SHIPPED_MCSQUARE_DIRECTORY / "Scanners" / "UCL_Toshiba"))
    calibration = from_mcsquare_calibration(original, generic.ct_calibration.water)
    assert str(to_mcsquare_calibration(calibration)) == str(original)
    table = calibration.hu_table
    np.testing.assert_allclose(table.rsp[:4000], original.convertHU2RSP(table.hu[None, :4000])[0], rtol=1e-12)
