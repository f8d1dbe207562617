"""The forms in which the public functions accept an image, a plan, structures and a couch shift.

The aliases are evaluated lazily, so importing this module loads neither SimpleITK nor OpenTPS.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opentps_stfrue.settings.paths import PathLike

if TYPE_CHECKING:
    from opentps.core.data import ROIContour, RTStruct
    from opentps.core.data.images import CTImage, ROIMask
    from opentps.core.data.plan import ProtonPlan

    from opentps_stfrue.dicom.readers.slice_geometry import SliceStack
    from opentps_stfrue.imaging.scan import Scan
    from opentps_stfrue.imaging.structures.rasterisation import ContourSet
    from opentps_stfrue.treatment.plan import Plan

type ImageInput = PathLike | CTImage | Scan | SliceStack
type PlanInput = PathLike | ProtonPlan | Plan
type StructuresInput = PathLike | RTStruct | Sequence[ROIContour | ROIMask] | ContourSet
type CouchShiftInput = str | Sequence[float]
