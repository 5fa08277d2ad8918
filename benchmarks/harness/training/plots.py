"""Plots of results. Error bars are one standard deviation over seeds."""

import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from harness.results import Results
from harness.training import conditions
from harness.training.tables import (
    NOISY_INPUT,
    ScoresBySeed,
    compute_mean_and_std,
    format_label,
    get_scores_by_condition,
    get_sigmas,
)
from normaug.image_files.writing import write_atomically

_AXIS_LABELS = {
    "gaussian": "Gaussian noise: sigma in grey levels",
    "shot": "shot noise: photons at full scale",
    "impulse": "impulse noise: fraction of values",
}


def make_figure(
    row_count: int, column_count: int, width: float, height: float
) -> tuple[Figure, Any]:
    """Create a grid of subplots, each `width` by `height` inches."""
    figure = Figure((width * column_count, height * row_count), dpi=110, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def save_figure(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    write_atomically(path, content.getvalue())


def _get_line_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Give each condition in `names` a line style and hollow marker, so overlaps stay visible."""
    names = list(names)
    order = (
        conditions.CONDITION_NAMES if set(names) <= set(conditions.CONDITION_NAMES) else names
    )  # Built-in conditions keep the same style across plots.
    return {
        name: {
            "color": f"C{index % 10}",
            "marker": "os^xD*vP<>h"[index % 11],
            "markersize": (9, 5, 6, 6, 5, 9)[index % 6],
            "markerfacecolor": "none",
            "linestyle": ("-", (0, (4, 3)), "-", (0, (1, 2)), "-.")[index % 5],
            "linewidth": 2.2 if index == 0 else 1.3,
            "label": format_label(name),
        }
        for index, name in enumerate(order)
    }


def _summarize_column(scores: ScoresBySeed, column: str) -> tuple[float, float]:
    return compute_mean_and_std([run[column] for run in scores.values()])


def _add_legend(figure: Figure, panels: Iterable[Axes], column_count: int) -> None:
    entries = {
        text: handle
        for panel in panels
        for handle, text in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=column_count)


def plot_denoising_curves(results: Results, path: Path, names: Sequence[str] | None = None) -> None:
    """Plot PSNR and SSIM against noise strength for the test sets `names`; save to `path`."""
    names = names or list(results["settings"]["test"])
    rows = [
        (n, s, metric) for n in names for s in get_sigmas(results) for metric in ("PSNR", "SSIM")
    ]
    figure, panels = make_figure(len(rows), len(_AXIS_LABELS), 3.8, 3.1)
    for (name, sigma, metric), row in zip(rows, panels, strict=True):
        for (noise_type, axis_label), panel in zip(_AXIS_LABELS.items(), row, strict=True):
            strengths = _draw_curves(panel, results, f"{name}/{noise_type}/{metric}", sigma)
            panel.set(xlabel=axis_label, ylabel=metric)
            panel.grid(alpha=0.3)
            if noise_type != "gaussian":
                panel.set(xscale="log", xticks=strengths, xticklabels=[f"{s:g}" for s in strengths])
                panel.xaxis.set_inverted(noise_type == "shot")
            elif sigma:
                panel.axvline(255 * sigma, color="grey", ls=":", label="training sigma")
                band = "levels that max_entropy trains on"
                panel.axvspan(0, 255 * sigma * math.sqrt(3), color="grey", alpha=0.12, label=band)
        title = f"{name}, trained at {255 * sigma:.4g}/255" if sigma else name
        row[0].set_title(title, size=10, parse_math=False)
    _add_legend(figure, panels[:, 0], column_count=4)
    save_figure(figure, path)


def _draw_curves(panel: Axes, results: Results, group: str, sigma: float) -> list[float]:
    """Plot `group` for the noisy input and each condition; return the test noise strengths."""
    if noisy := results.get(NOISY_INPUT, {}).get(group):
        points = sorted((float(column), score) for column, score in noisy.items())
        panel.plot(*zip(*points, strict=True), color="black", linewidth=0.8, label=NOISY_INPUT)
    by_condition = get_scores_by_condition(results, group, sigma)
    styles = _get_line_styles(by_condition)
    for condition, scores in by_condition.items():
        columns = list(next(iter(scores.values())))
        strengths = [float(column) for column in columns]
        means, stds = zip(*(_summarize_column(scores, column) for column in columns), strict=True)
        panel.errorbar(strengths, means, stds, **styles[condition])
    return strengths


def plot_trade_off(results: Results, path: Path) -> None:
    """Plot corrupted against clean accuracy, with one line per condition through its sigmas."""
    lines: dict[str, dict[float, ScoresBySeed]] = {}
    for sigma in get_sigmas(results):
        for condition, scores in get_scores_by_condition(results, "summary", sigma).items():
            lines.setdefault(condition, {})[sigma if conditions.is_scaled(condition) else 0] = (
                scores
            )
    columns = {"corrupted": "mean accuracy under four noises, %"}
    if all("all" in run["scores"]["summary"] for run in results["runs"]):
        columns["all"] = "mean accuracy under all eight corruptions, %"
    figure, [panels] = make_figure(1, len(columns), 6.4, 5.0)
    styles = _get_line_styles(lines)
    for (column, axis_label), panel in zip(columns.items(), panels, strict=True):
        for condition, line in lines.items():
            x, x_std = zip(
                *(_summarize_column(scores, "clean") for scores in line.values()), strict=True
            )
            y, y_std = zip(
                *(_summarize_column(scores, column) for scores in line.values()), strict=True
            )
            style = styles[condition] | ({"linestyle": "none"} if len(line) == 1 else {})
            panel.errorbar(x, y, y_std, x_std, elinewidth=0.6, **style)
            if len(line) > 1 and condition in ("max_entropy", "chi"):  # more labels would overlap
                for sigma, point in zip(line, zip(x, y, strict=True), strict=True):
                    label_options = {"xytext": (4, 6), "textcoords": "offset points", "size": 8}
                    panel.annotate(
                        f"sigma {sigma:.3g}", point, color=style["color"], **label_options
                    )
        panel.set(xlabel="clean accuracy, %", ylabel=axis_label)
        panel.grid(alpha=0.3)
        panel.margins(0.08)
    _add_legend(figure, panels, column_count=2)  # condition names can be long
    save_figure(figure, path)


def plot_image_grid(
    columns: dict[str, list[Tensor]], row_labels: Sequence[str], path: Path
) -> None:
    """Save a grid to `path`. `columns` maps each title to images (C, H, W) in [0, 1]."""
    figure, panels = make_figure(len(row_labels), len(columns), 2.0, 2.0)
    for (title, images), column in zip(columns.items(), panels.T, strict=True):
        column[0].set_title(title)
        for image, panel in zip(images, column, strict=True):
            pixels = np.moveaxis(image.clamp(0, 1).numpy(), 0, -1)
            panel.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            panel.set(xticks=[], yticks=[])
    for text, panel in zip(row_labels, panels[:, 0], strict=True):
        panel.set_ylabel(text)
    save_figure(figure, path)
