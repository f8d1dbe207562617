"""The window with a check's verdict, its dose-volume histograms (DVHs) and its metrics.

The sCT is the synthetic CT of the treatment day, and the lower and upper CTs are the bounds of its HU intervals. Users
see the verdict on the whole plan under the heading "Answer".
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyqtgraph as pg
from PyQt5.QtCore import Qt
from PyQt5.QtGui import QColor, QIcon, QPixmap
from PyQt5.QtWidgets import (
    QGraphicsPathItem,
    QHeaderView,
    QListWidget,
    QListWidgetItem,
    QSplitter,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)

from opentps_stfrue.analysis.goals.verdict import Verdict
from opentps_stfrue.gui.widgets import PlainTextLabel, format_tooltip
from opentps_stfrue.imaging.ct_role import DAILY_CT_ROLES, CtRole
from opentps_stfrue.results.csv_tables import MetricRow, StructureDvh
from opentps_stfrue.results.schema import GoalSection
from opentps_stfrue.results.stored import StoredCheck
from opentps_stfrue.workflow.gui_session.form_labels import replace_options_with_labels
from opentps_stfrue.workflow.gui_session.results import describe_key_findings, list_structure_metrics

_NUMBER_COLUMNS = {
    "planning": ("Planning", "{:.2f}"),
    "sct": ("sCT", "{:.2f}"),
    "change": ("Change", "{:+z.2f}"),
    "noise": ("Noise", "±{:.2f}"),
    "lower_ct": ("Lower CT", "{:.2f}"),
    "upper_ct": ("Upper CT", "{:.2f}"),
    "interval_low": ("Interval from", "{:.2f}"),
    "interval_high": ("to", "{:.2f}"),
}
"""The heading and the number format of each column, by attribute of `MetricRow`."""
_GOAL_COLUMNS = ("planning", "sct", "interval_low", "interval_high")
_ROW_HEIGHT = 22
_MAX_VISIBLE_GOALS = 8


class DvhCurves:
    """One structure's DVHs on the planning CT and on the sCT, and a band around those of the sCT and both bounds."""

    def __init__(self, dvh: StructureDvh, colour: QColor) -> None:
        self._colour = colour
        volume_percent = {role: np.nan_to_num(values) for role, values in dvh.volume_percent.items()}
        daily_percent = np.array([volume_percent[role] for role in DAILY_CT_ROLES])
        outline_gy = np.r_[dvh.dose_gy, dvh.dose_gy[::-1]]
        outline_percent = np.r_[daily_percent.min(axis=0), daily_percent.max(axis=0)[::-1]]
        self.band = QGraphicsPathItem(pg.arrayToQPath(outline_gy, outline_percent))
        self.band.setPen(pg.mkPen(None))
        self.band.setBrush(QColor(colour.red(), colour.green(), colour.blue(), 70))
        self.planning_curve = pg.PlotCurveItem(dvh.dose_gy, volume_percent[CtRole.PLANNING])
        self.sct_curve = pg.PlotCurveItem(dvh.dose_gy, volume_percent[CtRole.SCT])
        self.items = (self.band, self.planning_curve, self.sct_curve)
        for item in self.items:
            item.setVisible(bool(volume_percent[CtRole.SCT].any()))
        self.set_emphasis(is_selected=False, is_dimmed=False)

    def set_emphasis(self, is_selected: bool, is_dimmed: bool) -> None:
        width = 3 if is_selected else 1
        self.planning_curve.setPen(pg.mkPen(self._colour, width=width, style=Qt.DashLine))
        self.sct_curve.setPen(pg.mkPen(self._colour, width=width))
        for item in self.items:
            item.setOpacity(0.25 if is_dimmed else 1)
            item.setZValue(is_selected)


class DvhWindow(QWidget):
    """Shows a stored check. The plot and the metric table are empty until `add_structures` has run."""

    def __init__(self, parent: QWidget, title: str, result: StoredCheck) -> None:
        super().__init__(parent, Qt.Window)
        self.setWindowTitle(f"Dose check: {title}")
        self.resize(1000, 760)
        self.result = result
        self.curves: list[DvhCurves] = []
        self._structure_index_by_row: list[int] = []

        self.plot = _create_plot(max((dvh.dose_gy[-1] for dvh in result.dvhs.values()), default=1.0))
        self.structure_list = QListWidget()
        self.structure_list.addItem("All structures")
        self.structure_list.setCurrentRow(0)
        self.structure_list.currentRowChanged.connect(self._highlight_structure)
        self.position_list = QListWidget(wordWrap=True)
        for name, structure in result.summary.structures.items():
            self.position_list.addItem(f"{name}: {structure.position_description}")
        self.goal_table = _create_goal_table(result.summary.goals)
        self.metric_table = _create_table(["Structure", "Gy(RBE)", *_get_headings(_NUMBER_COLUMNS), "Verdict"])
        self.metric_table.cellClicked.connect(self._select_structure_of_row)
        self._create_layout()

    def _create_layout(self) -> None:
        summary = self.result.summary
        verdict_label = PlainTextLabel(f"Answer: {summary.verdict}")
        verdict_label.setStyleSheet("font-size: 18px; font-weight: bold")
        reasons = replace_options_with_labels("; ".join(summary.reasons.not_assessable + summary.reasons.uncalibrated))
        caption = (
            "Dashed: planning CT. Solid: sCT. The band is the envelope of the doses on the sCT and both bound "
            f"CTs, which are scenarios, not a confidence interval. Doses are {summary.dose.meaning}."
        )
        legend = _create_splitter(Qt.Vertical, self.structure_list, self.position_list)
        plot_with_legend = _create_splitter(Qt.Horizontal, self.plot, legend)
        plot_with_legend.setSizes([800, 180])
        plot_with_table = _create_splitter(Qt.Vertical, plot_with_legend, self.metric_table)
        plot_with_table.setSizes([400, 220])

        layout = QVBoxLayout(self)
        layout.addWidget(verdict_label)
        if reasons:
            layout.addWidget(PlainTextLabel(f"Not assessable or uncalibrated, because {reasons}."))
        layout.addWidget(PlainTextLabel(" ".join(describe_key_findings(summary))))
        if summary.goals:
            layout.addWidget(self.goal_table)
        layout.addWidget(plot_with_table, 1)
        layout.addWidget(PlainTextLabel(caption))

    def add_structures(self) -> Iterator[None]:
        """Add the curves and the metrics of each structure, and yield after each so that Qt can process its events."""
        structures = self.result.summary.structures
        for index, (name, structure) in enumerate(structures.items()):
            colour = QColor.fromHsvF((0.02 + index / max(len(structures), 3)) % 1, 0.65, 1)
            curves = DvhCurves(self.result.dvhs[name], colour)
            self.curves.append(curves)
            for item in curves.items:
                self.plot.addItem(item)
            swatch = QPixmap(12, 12)
            swatch.fill(colour)
            self.structure_list.addItem(QListWidgetItem(QIcon(swatch), name))
            for metric in list_structure_metrics(self.result, name):
                label = metric.metric + (", %" if metric.unit == "%" else "")
                texts = [name, label, *_format_numbers(metric, _NUMBER_COLUMNS), metric.verdict]
                is_unassessable = metric.verdict == Verdict.NOT_ASSESSABLE
                reason = replace_options_with_labels(structure.unassessable_reason or "") if is_unassessable else ""
                _append_row(self.metric_table, texts, tooltip=f"{name} {label} {reason}")
                self._structure_index_by_row.append(index)
            yield

    def _select_structure_of_row(self, table_row: int) -> None:
        self.structure_list.setCurrentRow(self._structure_index_by_row[table_row] + 1)

    def _highlight_structure(self, list_row: int) -> None:
        """Emphasise the curves of the structure in `list_row`, and show only its metrics. Row 0 shows all."""
        selected_index = list_row - 1
        has_selection = list_row != 0
        for index, curves in enumerate(self.curves):
            curves.set_emphasis(index == selected_index, is_dimmed=has_selection and index != selected_index)
        for table_row, index in enumerate(self._structure_index_by_row):
            self.metric_table.setRowHidden(table_row, has_selection and index != selected_index)


def _create_plot(max_dose_gy: float) -> pg.PlotWidget:
    plot = pg.PlotWidget(background="k", enableMenu=False)
    plot.setLabels(left="Volume (%)", bottom="Dose, Gy(RBE)")
    plot.showGrid(x=True, y=True, alpha=0.3)
    plot.setRange(xRange=(0, max_dose_gy), yRange=(0, 102), padding=0)
    return plot


def _create_splitter(orientation: Qt.Orientation, *widgets: QWidget) -> QSplitter:
    splitter = QSplitter(orientation)
    for widget in widgets:
        splitter.addWidget(widget)
    return splitter


def _create_goal_table(goals: Sequence[GoalSection]) -> QTableWidget:
    table = _create_table(["Structure", "Goal", *_get_headings(_GOAL_COLUMNS), "Estimate", "Verdict"])
    table.horizontalHeader().setSectionResizeMode(1, QHeaderView.ResizeToContents)
    for goal in goals:
        estimate = "passes" if goal.estimate_passes else "fails"
        texts = [goal.structure, goal.goal, *_format_numbers(goal, _GOAL_COLUMNS), estimate, goal.verdict]
        _append_row(table, texts, tooltip=goal.unit)
    table.setFixedHeight(30 + _ROW_HEIGHT * min(len(goals), _MAX_VISIBLE_GOALS))
    return table


def _create_table(headings: list[str]) -> QTableWidget:
    """Create an empty read-only table whose last column fits any verdict."""
    verdict_column = len(headings) - 1
    table = QTableWidget(0, len(headings))
    table.setHorizontalHeaderLabels(headings)
    table.horizontalHeader().setSectionResizeMode(QHeaderView.Stretch)
    table.horizontalHeader().setSectionResizeMode(verdict_column, QHeaderView.Fixed)
    table.setColumnWidth(verdict_column, table.fontMetrics().horizontalAdvance("  not assessable  "))
    table.verticalHeader().hide()
    table.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)
    table.setEditTriggers(QTableWidget.NoEditTriggers)
    table.setSelectionBehavior(QTableWidget.SelectRows)
    return table


def _get_headings(columns: Iterable[str]) -> list[str]:
    return [_NUMBER_COLUMNS[column][0] for column in columns]


def _format_numbers(metric: MetricRow | GoalSection, columns: Iterable[str]) -> list[str]:
    texts = []
    for column in columns:
        value = getattr(metric, column)
        _, number_format = _NUMBER_COLUMNS[column]
        texts.append("–" if value is None else number_format.format(value))
    return texts


def _append_row(table: QTableWidget, texts: list[str], tooltip: str) -> None:
    """Append a row in which all cells but the first two and the last are right-aligned."""
    row = table.rowCount()
    table.insertRow(row)
    for column, text in enumerate(texts):
        cell = QTableWidgetItem(text)
        cell.setToolTip(format_tooltip(tooltip))
        if 2 <= column < len(texts) - 1:
            cell.setTextAlignment(Qt.AlignRight | Qt.AlignVCenter)
        table.setItem(row, column, cell)
