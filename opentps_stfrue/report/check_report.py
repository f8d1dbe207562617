"""The report of a check, which is a function of its result directory alone."""

from opentps_stfrue.analysis.anatomical_change import MIN_DENSITY_CHANGE_HU
from opentps_stfrue.analysis.summary import select_summary_metrics
from opentps_stfrue.dose.engines.registry import ENGINES, EngineSpec
from opentps_stfrue.imaging.ct_role import CT_NAMES
from opentps_stfrue.report.figures.anatomy import draw_alignment, draw_anatomical_changes, draw_uncertainty
from opentps_stfrue.report.figures.dose import MAX_DVH_COUNT, draw_dose_difference, draw_doses_and_dvhs, draw_dvhs
from opentps_stfrue.report.figures.wet_maps import draw_wet_maps
from opentps_stfrue.report.rendering import encode_data_url, ignore_missing_glyphs, render_page, write_page
from opentps_stfrue.results.csv_tables import MetricRow
from opentps_stfrue.results.schema import CheckRecord
from opentps_stfrue.results.stored import StoredCheck
from opentps_stfrue.synthesis.quality_control.image_quality import QUALITY_METRIC_LABELS

type MetricsByStructure = dict[str, dict[str, MetricRow]]


def write_check_report(result: StoredCheck) -> None:
    """Write `report.html` into the directory of `result`."""
    write_page(render_check_report(result), result.directory)


def render_check_report(result: StoredCheck) -> str:
    """Return the HTML of the report. It leaves out the parts whose keys or files an older result lacks."""
    record = result.summary
    metrics = _group_metrics(result.metrics)
    non_empty_metrics = {
        name: metrics[name] for name, structure in record.structures.items() if structure.volume_cc and name in metrics
    }
    target_names = [target.structure for target in record.targets]
    engine = _get_engine_spec(record.dose.engine)
    return render_page(
        "check.html.jinja",
        record=record,
        metrics_by_structure=metrics,
        summary_metrics=select_summary_metrics(non_empty_metrics, target_names),
        target_positions=_describe_target_positions(record),
        figures=_draw_figures(result, _select_plotted_structures(non_empty_metrics, target_names)),
        engine=engine,
        reference_engine=_get_engine_spec(engine.reference_engine) if engine.reference_engine else None,
        anchor_engine=_get_engine_spec(record.dose.anchor_engine) if record.dose.anchor_engine else None,
        ct_names=CT_NAMES,
        max_dvh_count=MAX_DVH_COUNT,
        quality_metric_labels=QUALITY_METRIC_LABELS,
        min_density_change_hu=MIN_DENSITY_CHANGE_HU,
    )


def _group_metrics(rows: list[MetricRow]) -> MetricsByStructure:
    """Group the rows by structure and metric. The rows of several goals on one metric have the same values."""
    metrics: MetricsByStructure = {}
    for row in rows:
        metrics.setdefault(row.structure, {})[row.metric] = row
    return metrics


def _select_plotted_structures(metrics: MetricsByStructure, target_names: list[str]) -> list[str]:
    """Return the names for the DVH figure: the targets first, and within each group by descending D2 on the sCT."""
    names = sorted(metrics, key=lambda name: (name not in target_names, -(metrics[name]["D2"].sct or 0)))
    return names[:MAX_DVH_COUNT]


def _draw_figures(result: StoredCheck, structure_names: list[str]) -> dict[str, str]:
    """Return each figure as a data URL, by its name in the template."""
    figure_data = result.figure_data
    high_dose_gy = result.summary.high_dose_gy
    with ignore_missing_glyphs():
        if figure_data is None or high_dose_gy is None:
            return {"dvhs": encode_data_url(draw_dvhs(result, structure_names))}
        fov = figure_data.geometry.extract_planes(result.images["fov"])
        doses_gy = {role: figure_data.geometry.extract_planes(result.doses[role]) for role in ("planning", "sct")}
        figures = {
            "doses": draw_doses_and_dvhs(result, figure_data, doses_gy, fov, high_dose_gy, structure_names),
            "difference": draw_dose_difference(figure_data, doses_gy, high_dose_gy),
            "beams": draw_wet_maps([beam.name for beam in result.summary.beams], figure_data.wet_maps),
            "changes": draw_anatomical_changes(figure_data.anatomy_maps),
            "uncertainty": draw_uncertainty(figure_data, fov),
            "alignment": draw_alignment(figure_data, fov),
        }
        return {name: encode_data_url(figure) for name, figure in figures.items()}


def _get_engine_spec(name: str) -> EngineSpec:
    """Return the registry entry of an engine, or one with only its name if this installation lacks the engine."""
    return ENGINES.get(name) or EngineSpec(name, import_path="", label=name)


def _describe_target_positions(record: CheckRecord) -> list[str]:
    target_names = {target.structure for target in record.targets}
    return [
        f"{name} is {structure.position_description}"
        for name, structure in record.structures.items()
        if name in target_names and structure.position_description
    ]
