"""The form of step 1, in which the user selects the inputs and options. Its fields are keyed by option keyword."""

import html
from typing import Any

from PyQt5.QtCore import QSettings, pyqtSignal
from PyQt5.QtWidgets import QFormLayout, QSizePolicy, QSpinBox, QWidget

from opentps_stfrue.dose.engines.registry import ENGINES
from opentps_stfrue.gui.widgets import BrowseMode, NarrowComboBox, PatientDataSelector, TextField
from opentps_stfrue.settings.options import (
    DEFAULT_ENGINE,
    MAX_PRIMARIES,
    AlignmentOptions,
    InputSources,
    MachineOptions,
    SynthesisOptions,
)
from opentps_stfrue.workflow.gui_session.form_labels import (
    ALIGNMENT_LABELS,
    CONTOUR_CHOICES,
    FIELD_LABELS,
    find_contour_label,
)
from opentps_stfrue.workflow.gui_session.patient_data import list_input_choices
from opentps_stfrue.workflow.gui_session.selection import FormSelection, load_site_or_defaults

_PATIENT_DATA_KEYWORDS = ("pct", "cbct", "plan", "structures")
_TEXT_FIELDS = {
    "reg": ("REG or .tfm file", BrowseMode.FILE),
    "couch_shift": ("lat, long, vert in mm", BrowseMode.NONE),
    "match_on": ("Its name", BrowseMode.NONE),
    "model": ("Folder, or starter", BrowseMode.DIRECTORY),
    "beam_model": ("File, or generic", BrowseMode.FILE),
    "scanner": ("Folder, or generic", BrowseMode.DIRECTORY),
    "planned_dose": ("Optional RT Dose", BrowseMode.FILE),
    "goals": ("Optional file", BrowseMode.FILE),
    "cbct_structures": ("Optional RTSTRUCT", BrowseMode.FILE),
    "overrides": ("Gas=planning; Contrast=none", BrowseMode.NONE),
}
_ALIGNMENT_FIELDS = ("reg", "couch_shift", "match_on")
"""Each is visible only while the alignment list selects its option."""
_PERSISTENT_FIELDS = ("model", "beam_model", "scanner")
"""Stored between starts of the GUI."""
_SCAN_PAIR_FIELDS = (*_ALIGNMENT_FIELDS, "cbct_structures")
"""Cleared when another planning CT or CBCT is selected."""
_PLAN_FIELDS = ("planned_dose", "goals", "overrides")
"""Cleared when another plan is selected."""

_ALIGNMENT_TOOLTIP = (
    "<p><b>Automatic</b>: as scanned if both scans share a frame of reference, else our registration.</p>"
    "<p><b>Already aligned</b>: you confirm that the CBCT lies in the treatment position.</p>"
    "<p><b>From a file</b>: the treatment match.</p>"
    "<p><b>Couch shift</b>: how the couch was moved after the scan, by IEC 61217.</p>"
    "<p><b>On a structure</b>: our registration of that region.</p>"
)
_CONTOUR_TOOLTIP = "<p>Whether structures move rigidly with the patient, are deformed, or stay in the room.</p>"


class InputForm(QWidget):
    changed = pyqtSignal()
    """Emitted when the inputs that a task needs may have changed."""

    def __init__(self) -> None:
        super().__init__()
        self._stored_settings = QSettings("opentps-stfrue", "panel")
        self._patient: Any = None
        self._patient_settings: dict[str, Any] = {}
        self._scan_pair: tuple[Any, Any] = (None, None)
        self._plan: Any = None

        self.data_selectors = {keyword: PatientDataSelector() for keyword in _PATIENT_DATA_KEYWORDS}
        self.text_fields = {keyword: TextField(*arguments) for keyword, arguments in _TEXT_FIELDS.items()}
        self.alignment_box = _create_combo_box(list(ALIGNMENT_LABELS.values()), _ALIGNMENT_TOOLTIP)
        self.contour_box = _create_combo_box(list(CONTOUR_CHOICES), _CONTOUR_TOOLTIP)
        self.engine_box = _create_engine_box()
        self.primaries_box = _create_primaries_box()

        self._layout = QFormLayout(self)
        self._layout.setContentsMargins(0, 0, 0, 0)
        self._layout.setVerticalSpacing(2)
        self._layout.setFieldGrowthPolicy(QFormLayout.AllNonFixedFieldsGrow)
        widgets = {
            **self.data_selectors,
            "alignment": self.alignment_box,
            **self.text_fields,
            "contours": self.contour_box,
            "engine": self.engine_box,
            "primaries": self.primaries_box,
        }
        for keyword, widget in widgets.items():
            self._layout.addRow(FIELD_LABELS[keyword], widget)

        for selector in self.data_selectors.values():
            selector.currentIndexChanged.connect(self.refresh)
        self.alignment_box.currentIndexChanged.connect(self._on_changed)
        for keyword, text_field in self.text_fields.items():
            text_field.changed.connect(self._on_changed)
            text_field.edited.connect(lambda value, keyword=keyword: self._store_setting(keyword, value))

    def show_patient(self, patient: Any, patient_settings: dict[str, Any]) -> None:
        """Reset the form for `patient`, which may be None.

        `patient_settings` are options for this patient alone, and are never stored: the demo's generic beam model must
        not be applied to a clinical plan.
        """
        self._patient = patient
        self._patient_settings = patient_settings
        site = load_site_or_defaults()
        for keyword in _PERSISTENT_FIELDS:
            default = self._stored_settings.value(keyword, "", str) or getattr(site, keyword) or ""
            self.text_fields[keyword].line_edit.setText(patient_settings.get(keyword, default))
        self.contour_box.setCurrentText(find_contour_label(site.contours, site.deform_targets) or "Rigid")
        engine = site.engine if self.engine_box.findData(site.engine) >= 0 else DEFAULT_ENGINE
        self.engine_box.setCurrentIndex(self.engine_box.findData(engine))
        site_primaries = int(min(site.primaries or 0, MAX_PRIMARIES))
        self.primaries_box.setValue(patient_settings.get("primaries", site_primaries))
        self.refresh()

    def refresh(self) -> None:
        """List the patient's current data, and select the suggested object wherever the user has selected none."""
        user_selections = {keyword: selector.user_selection for keyword, selector in self.data_selectors.items()}
        candidates, suggestions = list_input_choices(self._patient, user_selections)
        for keyword, selector in self.data_selectors.items():
            selector.set_candidates(candidates[keyword], suggestions[keyword])
        self._on_changed()

    def get_selection(self) -> FormSelection:
        texts = {keyword: text_field.value for keyword, text_field in self.text_fields.items()}
        patient_data = {keyword: selector.selected_data for keyword, selector in self.data_selectors.items()}
        optional_paths = {keyword: texts[keyword] or None for keyword in ("planned_dose", "goals", "cbct_structures")}
        alignment_keyword = self._get_alignment_keyword()
        alignment = {keyword: texts[keyword] for keyword in _ALIGNMENT_FIELDS if keyword == alignment_keyword}
        return FormSelection(
            patient=self._patient,
            inputs=InputSources(**patient_data, **optional_paths),
            alignment=AlignmentOptions(aligned=alignment_keyword == "aligned", **alignment),
            synthesis=SynthesisOptions(model=texts["model"]),
            machine=MachineOptions(beam_model=texts["beam_model"], scanner=texts["scanner"]),
            contours=CONTOUR_CHOICES[self.contour_box.currentText()],
            engine=self.engine_box.currentData(),
            primaries=self.primaries_box.value() or None,
            overrides_text=texts["overrides"],
        )

    def _get_alignment_keyword(self) -> str | None:
        return list(ALIGNMENT_LABELS)[self.alignment_box.currentIndex()]

    def _store_setting(self, keyword: str, value: str) -> None:
        if keyword in _PERSISTENT_FIELDS and keyword not in self._patient_settings:
            self._stored_settings.setValue(keyword, value)

    def _on_changed(self) -> None:
        scan_pair = (self.data_selectors["pct"].selected_data, self.data_selectors["cbct"].selected_data)
        if scan_pair != self._scan_pair:  # A registration, or the user's confirmation, holds for one pair of scans.
            self._scan_pair = scan_pair
            self._clear_fields(_SCAN_PAIR_FIELDS)
            alignment_keyword = "aligned" if self._patient_settings.get("aligned") else None
            self.alignment_box.setCurrentText(ALIGNMENT_LABELS[alignment_keyword])
        plan = self.data_selectors["plan"].selected_data
        if plan is not self._plan:
            self._plan = plan
            self._clear_fields(_PLAN_FIELDS)
        for keyword in _ALIGNMENT_FIELDS:
            text_field = self.text_fields[keyword]
            for widget in (text_field, self._layout.labelForField(text_field)):
                widget.setVisible(keyword == self._get_alignment_keyword())
        self.changed.emit()

    def _clear_fields(self, keywords: tuple[str, ...]) -> None:
        for keyword in keywords:
            self.text_fields[keyword].line_edit.clear()


def _create_combo_box(labels: list[str], tooltip: str) -> NarrowComboBox:
    combo_box = NarrowComboBox()
    combo_box.addItems(labels)
    combo_box.setToolTip(tooltip)
    return combo_box


def _create_engine_box() -> NarrowComboBox:
    """Create a list of the registered engines, in which each item's data is the engine's name."""
    combo_box = NarrowComboBox()
    tooltip = ""
    for spec in ENGINES.values():
        combo_box.addItem(spec.label, spec.name)
        tooltip += f"<p><b>{html.escape(spec.label)}</b>: {html.escape(spec.description)}</p>"
    combo_box.setToolTip(tooltip)
    return combo_box


def _create_primaries_box() -> QSpinBox:
    """Create a number field in which 0 stands for no value."""
    spin_box = QSpinBox()
    spin_box.setRange(0, MAX_PRIMARIES)
    spin_box.setSingleStep(1_000_000)
    spin_box.setGroupSeparatorShown(True)
    spin_box.setSpecialValueText("For 1% noise")
    spin_box.setSizePolicy(QSizePolicy.Ignored, QSizePolicy.Fixed)
    return spin_box
