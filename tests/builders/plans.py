"""Treatment plans for tests."""

import numpy as np

from opentps_stfrue.treatment.plan import Beam, Layer, Plan


def create_spot_plan(
    energy_mev=120.0, gantry_deg=0.0, couch_deg=0.0, spots=((0, 0),), isocentre=(0.0, 0.0, 0.0), **fields
):
    layer = Layer(energy_mev, np.array(spots, float), np.ones(len(spots)), fields.pop("shifter", None))
    position = fields.pop("position", "HFS")
    beam = Beam("B1", gantry_deg, couch_deg, isocentre, (layer,), "RS_Block" if layer.shifter else None, position)
    return Plan("test plan", (beam,), fields.pop("fractions", 1), **fields)
