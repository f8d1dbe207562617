"""Read the range shifters and scatterers of an ion beam at each control point (DICOM PS3.3, C.8.8.25).

A range shifter is a slab that reduces the depth of the protons by its water-equivalent thickness (WET). A scatterer is
a lateral spreading device that widens the beam with material, where a scanning magnet uses none.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset

from opentps_stfrue.dicom.dataset import get_text
from opentps_stfrue.errors import InputError
from opentps_stfrue.treatment.plan import RangeShifterSetting

_RETRACTED_SETTING = re.compile(r"OUT|0+(\.0*)?")

type _DeviceState = dict[str, Any]
"""A device's attributes at a control point, by keyword."""


@dataclass(frozen=True)
class RangeShifterUsage:
    """How one beam uses a range shifter."""

    shifter_id: str | None
    """The RangeShifterID of the device that the beam crosses, if any."""
    settings: tuple[RangeShifterSetting | None, ...]
    """One per control point. None where the range shifter is retracted or the control point has no spot weight."""
    warning: str = ""


def read_range_shifter(beam: Dataset, beam_label: str) -> RangeShifterUsage:
    """Read the one range shifter that the beam's spots cross. Those that are always retracted are ignored."""
    usages = [_read_usage(beam, device, beam_label) for device in beam.get("RangeShifterSequence", [])]
    inserted_usages = [usage for usage in usages if any(usage.settings)]
    if len(inserted_usages) > 1:
        shifter_ids = ", ".join(str(usage.shifter_id) for usage in inserted_usages)
        raise InputError(
            f"{beam_label} uses several range shifters ({shifter_ids}), which cannot be calculated. "
            "Use a plan with at most one inserted range shifter in each beam."
        )
    if inserted_usages:
        return inserted_usages[0]
    return RangeShifterUsage(None, (None,) * len(beam.IonControlPointSequence))


def find_scatterer(beam: Dataset) -> str | None:
    """Return the quoted ID of a lateral spreading device, other than a magnet, that puts material in the beam."""
    for device in beam.get("LateralSpreadingDeviceSequence", []):
        if get_text(device, "LateralSpreadingDeviceType").upper() == "MAGNET":
            continue
        for state in filter(None, _iterate_device_states(beam, device, "LateralSpreadingDevice")):
            setting = str(state.get("LateralSpreadingDeviceSetting", "")).strip().upper()
            is_retracted = _RETRACTED_SETTING.fullmatch(setting)
            if not is_retracted and state.get("LateralSpreadingDeviceWaterEquivalentThickness") != 0:
                return f'"{get_text(device, "LateralSpreadingDeviceID")}"'
    return None


def _iterate_device_states(beam: Dataset, device: Dataset, keyword_prefix: str) -> Iterator[_DeviceState | None]:
    """Yield the device's state at each control point, or None where no spot has weight.

    A control point states only the attributes that change (C.8.8.14.5), so the others are carried forward.
    """
    is_only_device = len(beam[f"{keyword_prefix}Sequence"].value) == 1
    state: _DeviceState = {"SnoutPosition": None}
    for control_point in beam.IonControlPointSequence:
        if control_point.get("SnoutPosition") is not None:
            state["SnoutPosition"] = control_point.SnoutPosition
        for item in control_point.get(f"{keyword_prefix}SettingsSequence", []):
            if is_only_device or item.get(f"Referenced{keyword_prefix}Number") == device.get(f"{keyword_prefix}Number"):
                state |= {element.keyword: element.value for element in item if not element.is_empty}
        weights = control_point.get("ScanSpotMetersetWeights") or 0.0
        max_weight = weights if isinstance(weights, int | float) else max(weights)
        yield dict(state) if max_weight > 0 else None


def _read_usage(beam: Dataset, device: Dataset, beam_label: str) -> RangeShifterUsage:
    """Read the settings of one range shifter. Without a positive distance, it is placed at the snout."""
    settings: list[RangeShifterSetting | None] = []
    warning = ""
    for state in _iterate_device_states(beam, device, "RangeShifter"):
        if state is None or not _is_inserted(state, device, beam_label):
            settings.append(None)
            continue
        distance_mm = state.get("IsocenterToRangeShifterDistance")
        if distance_mm is None or not distance_mm > 0:
            distance_text = "not stated" if distance_mm is None else f"{distance_mm:g} mm"
            snout_mm = state["SnoutPosition"]
            if snout_mm is None or not snout_mm > 0:
                raise InputError(
                    f"{beam_label}: the range shifter has no position: IsocenterToRangeShifterDistance is "
                    f"{distance_text} and SnoutPosition is {snout_mm}. "
                    "Export the plan with a positive value for either."
                )
            distance_mm = snout_mm
            warning = (
                f"IsocenterToRangeShifterDistance is {distance_text}, so the range shifter was placed at the snout, "
                f"{snout_mm:g} mm from the isocentre."
            )
        wet_mm = state.get("RangeShifterWaterEquivalentThickness")
        settings.append(RangeShifterSetting(float(distance_mm), float(wet_mm) if wet_mm else None))
    return RangeShifterUsage(get_text(device, "RangeShifterID"), tuple(settings), warning)


def _is_inserted(state: _DeviceState, device: Dataset, beam_label: str) -> bool:
    """Return whether the range shifter is in the beam.

    A numeric setting is a list of slabs or an analog position (C.8.8.25.5), so it is refused without a WET.
    """
    setting = str(state.get("RangeShifterSetting", "not stated")).strip()
    is_analog = get_text(device, "RangeShifterType").upper() == "ANALOG"
    has_wet = bool(state.get("RangeShifterWaterEquivalentThickness"))
    if setting.upper() == "OUT" or (_RETRACTED_SETTING.fullmatch(setting) and not (is_analog and has_wet)):
        return False
    if setting.upper() in ("IN", "1") and not is_analog:
        return True
    if has_wet and re.fullmatch(r"IN|\d+(\.\d*)?", setting.upper()):
        return True
    raise InputError(
        f"{beam_label}: the range shifter setting is {setting}, which gives no thickness. Export the plan with IN or "
        "OUT for a binary range shifter, or with RangeShifterWaterEquivalentThickness."
    )
