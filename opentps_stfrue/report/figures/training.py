"""The figures of training and evaluation, from the rows of their CSV files and from plain arrays.

The sCT is the synthetic CT, and priors are the body and bone masks that the network receives beside the CBCT.

Priors are *stale* if they come from an earlier CT, and not from the true CT. "The paper" is the publication that the
plugin implements (docs/paper.md).
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

type Rows = Sequence[Mapping[str, Any]]

_METRIC_TITLES = {
    "mae_hu": "MAE, HU",
    "soft_mae_hu": "SoftMAE, HU",
    "dice_body": "DiceBody",
    "dice_bone": "DiceBone",
    "psnr_db": "PSNR, dB",
    "ms_ssim": "MS-SSIM",
}
_CURVE_TITLES = {"training_loss": "Training loss", "validation_mae_hu": "MAE in tissue of validation patients, HU"}
_SLICE_TITLES = {"cbct": "CBCT and priors", "truth": "CT", "sct": "sCT"}
_INPUT_MODE_COLOURS = {"cbct": "0.3", "seg": "C1", "cbct+seg": "C0"}
_CT_STYLE: dict[str, Any] = {"cmap": "gray", "vmin": -500, "vmax": 700}
_COLOUR_BAR_STYLE: dict[str, Any] = {"location": "bottom", "label": "HU", "fraction": 0.03, "pad": 0.01}
_WIDTH_TICKS_HU = (0, 10, 100, 1000)
_DPI = 110


def draw_training_curves(curve: Rows, path: Path) -> None:
    """Save the training loss and the validation error over the steps. `curve` has the rows of `curves.csv`."""
    figure = Figure((9, 3.2), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 2), _CURVE_TITLES.items(), strict=True):
        axes.plot([point["step"] for point in curve], [point.get(column, np.nan) for point in curve], ".-")
        axes.set(title=title, xlabel="Step")
    figure.savefig(path, dpi=_DPI)


def draw_evaluation_summary(patient_rows: Rows, summary_rows: Rows, caption: str, path: Path) -> None:
    """Save a panel for each image metric, from the rows of `patients.csv` and `summary.csv`."""
    image_names = list(dict.fromkeys(row["image"] for row in summary_rows))
    image_count = len(image_names)
    patient_positions = [image_names.index(row["image"]) for row in patient_rows]
    figure = Figure((11, 5), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(2, 3, sharey=True).flat, _METRIC_TITLES.items(), strict=True):
        axes.plot([row[metric] for row in patient_rows], patient_positions, "|", color="0.6")
        for row in summary_rows:
            if row["metric"] == metric:
                position = image_names.index(row["image"])
                axes.plot([row["ci_low"], row["mean"], row["ci_high"]], [position] * 3, "C0-o", markevery=[1])
        axes.set(title=title, yticks=range(image_count), yticklabels=image_names, ylim=(image_count - 0.5, -0.5))
    figure.suptitle(f"Each patient, and the mean with its 95% interval. {caption}", fontsize=10)
    figure.savefig(path, dpi=_DPI)


def draw_example_slices(
    examples: Sequence[tuple[str, Sequence[str], Mapping[str, np.ndarray]]], caption: str, path: Path
) -> None:
    """Save the paper's Figure 3: a row for each example, with its CBCT, CT, sCT, error and interval widths.

    Args:
        examples: For each row, its label, the names of its interval widths, and its 2D arrays by name. Those are the
            widths, `cbct`, `truth` and `sct` in HU, and the masks `body`, `bone` and `seen` (the field of view).
    """
    column_count = 4 + len(examples[0][1])
    figure = Figure((2.3 * column_count + 1.5, 2.3 * len(examples) + 0.9), layout="constrained")
    grid = figure.subplots(
        len(examples), column_count, squeeze=False, subplot_kw={"xticks": [], "yticks": [], "facecolor": "0.8"}
    )
    for panels, (label, interval_names, slices) in zip(grid, examples, strict=True):
        for axes, (name, title) in zip(panels, _SLICE_TITLES.items(), strict=False):
            ct_image = axes.imshow(slices[name], **_CT_STYLE)
            axes.set_title(title, fontsize=10)
        for prior_name, colour in (("body", "cyan"), ("bone", "orange")):
            if slices[prior_name].any() and not slices[prior_name].all():
                panels[0].contour(slices[prior_name], [0.5], colors=colour, linewidths=0.6)
        fov = slices["seen"]
        error_hu = np.where(fov, slices["sct"] - slices["truth"], np.nan)
        error_image = panels[3].imshow(error_hu, cmap="RdBu_r", vmin=-300, vmax=300)
        panels[3].set_title("sCT − CT", fontsize=10)
        panels[0].set_ylabel(label)
        for axes, name in zip(panels[4:], interval_names, strict=True):
            log_width = np.where(fov, np.log1p(slices[name]), np.nan)
            width_image = axes.imshow(log_width, cmap="magma", vmin=0, vmax=np.log1p(2000))
            axes.set_title(f"Interval: {name}", fontsize=10)
    figure.colorbar(ct_image, ax=grid[:, :3], **_COLOUR_BAR_STYLE)
    figure.colorbar(error_image, ax=grid[:, 3], **_COLOUR_BAR_STYLE)
    if column_count > 4:
        colour_bar = figure.colorbar(width_image, ax=grid[:, 4:], **_COLOUR_BAR_STYLE)
        colour_bar.set_ticks(np.log1p(_WIDTH_TICKS_HU).tolist(), labels=list(map(str, _WIDTH_TICKS_HU)))
    figure.suptitle(f"{caption} Grey is outside the field of view.", fontsize=10)
    figure.savefig(path, dpi=_DPI)


def draw_prior_perturbation(rows: Rows, caption: str, path: Path) -> None:
    """Save the paper's Figure 4: the error over the `level` of perturbation, for each input mode and kind of priors."""
    figure = Figure((10, 4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), ("mae_hu", "soft_mae_hu"), strict=True):
        for input_mode, priors in dict.fromkeys((row["inputs"], row["priors"]) for row in rows):
            series_rows = [
                row for row in rows if (row["inputs"], row["priors"], row["metric"]) == (input_mode, priors, metric)
            ]
            levels, means, lower_limits, upper_limits = (
                [float(row[column]) for row in series_rows] for column in ("level", "mean", "ci_low", "ci_high")
            )
            colour = _INPUT_MODE_COLOURS[input_mode]
            label = input_mode if priors == "none" else f"{input_mode}, {priors} priors"
            axes.plot(levels, means, "--o" if priors == "stale" else "-o", color=colour, label=label, markersize=4)
            axes.fill_between(levels, lower_limits, upper_limits, color=colour, alpha=0.12, linewidth=0)
        axes.set(
            title=_METRIC_TITLES[metric],
            xlabel="Perturbation of the priors (4 is up to 15°, 15% shift, 15% scale)",
            xticks=levels,
            ylim=0,
        )
    figure.axes[0].legend(fontsize=8)
    figure.suptitle(f"UNet++, with 95% intervals. {caption}", fontsize=10)
    figure.savefig(path, dpi=_DPI)
