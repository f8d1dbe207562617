"""The paper's Table 1, as CSV and Markdown: the image metrics and the quality of the bounds for each network.

"The paper" is the publication that the plugin implements (docs/paper.md).
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opentps_stfrue.runtime.csv_writer import write_csv_records

# The title and the number format of each metric.
_IMAGE_METRICS = {
    "mae_hu": ("MAE", ".1f"),
    "soft_mae_hu": ("SoftMAE", ".1f"),
    "dice_body": ("DiceBody", ".3f"),
    "dice_bone": ("DiceBone", ".3f"),
}
_BOUND_METRICS = {"coverage": ("M-Cov.", ".3f"), "stratified_error": ("P-Cov.", ".2f"), "interval_hu": ("Size", ".0f")}
_METHOD_VARIANTS = ("base", "adj", "adaptive")
"""A network's conformal method, the paper's adjusted (ADJ) form of it, and this package's adaptive method."""
_KEY_COLUMNS = ("network", "inputs", "priors")
_LEGEND = "MAE, SoftMAE and size are in HU. Bounds: base / ADJ / adaptive (unetpp has PW-SCP, fast-ddpm PW-CRC)."

type _Table = dict[tuple[str, str, str], dict[str, float]]
"""The means by column, for each combination of `_KEY_COLUMNS`. A baseline image has no inputs and no bounds."""


def write_paper_table(summary_rows: Sequence[Mapping[str, Any]], caption: str, directory: Path) -> None:
    """Write `table1.csv` and `table1.md` from the rows of `summary.csv`."""
    table = _collect_means(summary_rows)
    records = [dict(zip(_KEY_COLUMNS, key, strict=True)) | means for key, means in table.items()]
    write_csv_records(directory / "table1.csv", records)
    (directory / "table1.md").write_text(_format_markdown(table, caption), encoding="utf-8")


def _collect_means(summary_rows: Sequence[Mapping[str, Any]]) -> _Table:
    """Collect the table, with the baselines first."""
    table: _Table = defaultdict(dict)
    for row in summary_rows:
        means = table[row["network"] or row["image"], row["inputs"], row["priors"]]
        if row["metric"] in _IMAGE_METRICS:
            means[row["metric"]] = row["mean"]
        elif row["metric"] in _BOUND_METRICS:
            means[f"{row['metric']}_{_get_method_variant(row['image'])}"] = row["mean"]
    return dict(sorted(table.items(), key=lambda item: bool(item[0][1])))


def _get_method_variant(method: str) -> str:
    if method in _METHOD_VARIANTS:
        return method
    return "adj" if method.endswith("-adj") else "base"


def _format_markdown(table: _Table, caption: str) -> str:
    header = ["Image", "Inputs", "Priors", *(title for title, _ in (_IMAGE_METRICS | _BOUND_METRICS).values())]
    rows = [header, ["---"] * len(header)]
    for (network, input_mode, priors), means in table.items():
        image_cells = [format(means[metric], format_spec) for metric, (_, format_spec) in _IMAGE_METRICS.items()]
        bound_cells = [
            " / ".join(format(means[f"{metric}_{variant}"], format_spec) for variant in _METHOD_VARIANTS)
            if input_mode
            else ""
            for metric, (_, format_spec) in _BOUND_METRICS.items()
        ]
        rows.append([network, input_mode, priors, *image_cells, *bound_cells])
    return "\n".join([caption, _LEGEND, "", *(f"| {' | '.join(cells)} |" for cells in rows), ""])
