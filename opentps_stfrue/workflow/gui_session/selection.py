"""The values in the GUI's form, and the request that each task makes of them."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.images import to_scan
from opentps_stfrue.opentps_adapter.patient import ALL_MASKS, get_input_masks
from opentps_stfrue.opentps_adapter.plans import from_proton_plan
from opentps_stfrue.opentps_adapter.structures import to_contour_set
from opentps_stfrue.settings.options import (
    DEFAULT_ENGINE,
    AlignmentOptions,
    CheckRequest,
    ContourOptions,
    InputSources,
    MachineOptions,
    SynthesisOptions,
)
from opentps_stfrue.settings.paths import parse_overrides
from opentps_stfrue.settings.request import build_check_request, build_synthesis_request
from opentps_stfrue.settings.site_file import Site, load_site


class GuiTask(StrEnum):
    """A calculation that a button of the panel starts."""

    DEMO = "demo"
    PREVIEW = "preview"
    GENERATE = "generate"
    CHECK = "check"


def load_site_or_defaults() -> Site:
    """Return the site file's settings, or the defaults if the file is invalid. Each task reports that error."""
    try:
        return load_site()
    except InputError:
        return Site()


@dataclass(frozen=True)
class FormSelection:
    """The state of the form. A text field that is in use but still empty is "".

    The groups hold only what the form sets. `build_request` takes all other options from the site file.
    """

    patient: Any = None
    inputs: InputSources = field(default_factory=InputSources)
    """The scans, plan and structures are objects of the OpenTPS `patient`, and the other inputs are paths."""
    alignment: AlignmentOptions = field(default_factory=AlignmentOptions)
    synthesis: SynthesisOptions = field(default_factory=SynthesisOptions)
    machine: MachineOptions = field(default_factory=MachineOptions)
    contours: ContourOptions = field(default_factory=ContourOptions)
    engine: str = DEFAULT_ENGINE
    primaries: int | None = None
    """Outside `DoseOptions`, because the number is out of range while the user types its first digits."""
    overrides_text: str = ""
    """Such as "Gas=planning; Contrast=none"."""

    def list_missing_inputs(self, task: GuiTask) -> list[str]:
        """Return a phrase, such as "a plan", for each input that `task` needs and the form lacks."""
        if task is GuiTask.DEMO:
            return []
        inputs = self.inputs
        is_check = task is GuiTask.CHECK
        is_missing = {
            "a planning CT": inputs.pct is None,
            "a CBCT": inputs.cbct is None,
            "a model": task is not GuiTask.PREVIEW and not self.synthesis.model,
            "a plan": is_check and inputs.plan is None,
            "structures": (is_check or self.alignment.match_on is not None) and inputs.structures is None,
            "a beam model": is_check and not self.machine.beam_model and not load_site_or_defaults().beam_models,
            "a scanner": is_check and not self.machine.scanner,
            "a registration file": self.alignment.reg == "",
            "a couch shift": self.alignment.couch_shift == "",
            "a structure to match on": self.alignment.match_on == "",
            "a CBCT other than the planning CT": inputs.cbct is not None and inputs.cbct is inputs.pct,
        }
        return [phrase for phrase in is_missing if is_missing[phrase]]

    def build_request(self, task: GuiTask) -> CheckRequest:
        """Build the request of `task`. It refers to no OpenTPS object, so that another process can unpickle it."""
        if task is GuiTask.DEMO:
            return CheckRequest()
        keywords: dict[str, Any] = {**self._convert_patient_data(task), **dict(self.alignment), "dicom": False}
        if task is GuiTask.PREVIEW:
            return build_synthesis_request(**keywords)
        keywords["model"] = self.synthesis.model
        if task is GuiTask.GENERATE:
            return build_synthesis_request(**keywords)
        return build_check_request(
            _load_check_site(),
            **keywords,
            **dict(self.contours),
            planned_dose=self.inputs.planned_dose,
            goals=self.inputs.goals,
            cbct_structures=self.inputs.cbct_structures,
            beam_model=self.machine.beam_model,
            scanner=self.machine.scanner,
            overrides=parse_overrides(self.overrides_text.split(";")),
            engine=self.engine,
            primaries=self.primaries,
        )

    def _convert_patient_data(self, task: GuiTask) -> dict[str, Any]:
        """Return copies, by keyword, of the OpenTPS objects that `task` or its alignment uses."""
        inputs = self.inputs
        copies: dict[str, Any] = {"pct": to_scan(inputs.pct), "cbct": to_scan(inputs.cbct)}
        if task is GuiTask.CHECK or (self.alignment.couch_shift is not None and inputs.plan is not None):
            copies["plan"] = from_proton_plan(inputs.plan)
        if task is GuiTask.CHECK or self.alignment.match_on is not None:
            structures = get_input_masks(self.patient) if inputs.structures == ALL_MASKS else inputs.structures
            copies["structures"] = to_contour_set(structures)
        return copies


def _load_check_site() -> Site:
    """Return the site file's settings for a check from the form."""
    site = load_site()
    # The form replaces a misspelt engine or contour mode by its default, which would hide the mistake.
    get_engine_spec(site.engine, site.source)
    site.copy_with_changes(deform_targets=False).get_contour_options()
    # The form starts with the site's primaries, so an empty field means that the user has cleared them.
    return site.copy_with_changes(primaries=None)
