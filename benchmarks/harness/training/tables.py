"""Markdown tables of results: mean and standard deviation over seeds, and paired differences."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from harness.results import Results
from harness.training import conditions
from normaug.image_files.writing import write_atomically

ScoresBySeed = dict[int, dict[str, float]]  # by seed, then by column

NOISY_INPUT = "noisy input"  # results key and row label of the baseline without denoising


def format_markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, header, "github", disable_numparse=True)


def get_sigmas(results: Results) -> list[float]:
    """Return the sigmas of the scaled conditions in `results`, or [0] if there are none."""
    return sorted(
        {run["sigma"] for run in results["runs"] if conditions.is_scaled(run["arm"])}
    ) or [0]


def get_scores_by_condition(results: Results, group: str, sigma: float) -> dict[str, ScoresBySeed]:
    """Return the `group` scores of the conditions that are scaled to `sigma` or set `sigma=`."""
    by_condition: dict[str, ScoresBySeed] = {}
    for run in sorted(results["runs"], key=lambda run: conditions.get_sort_key(run["arm"])):
        if group in run["scores"] and (
            run["sigma"] == sigma or not conditions.is_scaled(run["arm"])
        ):
            by_condition.setdefault(run["arm"], {})[run["seed"]] = run["scores"][group]
    return by_condition


def compute_mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0.0


def format_label(condition: str) -> str:
    """Return the display name of `condition`, with an explanation if its name is not obvious."""
    return {"chi": "chi (Gaussian)", "none": "none (no noise)"}.get(condition, condition)


def format_table(
    results: Results, group: str, sigma: float, baseline: str | None = conditions.BASELINE
) -> str:
    """Format `group` at `sigma`: a row per condition, then differences from `baseline`.

    Differences are paired by seed, over the seeds that both conditions have.
    """
    by_condition = get_scores_by_condition(results, group, sigma)
    all_runs = [run for scores in by_condition.values() for run in scores.values()]
    columns = list(dict.fromkeys(column for run in all_runs for column in run))
    if "/gaussian/" in group:  # each denoising condition adds a column for its training level
        columns.sort(key=float)
    decimal_count = {"SSIM": 3, "PSNR": 2}.get(group.rpartition("/")[2], 1)
    seed_counts_differ = len({len(scores) for scores in by_condition.values()}) > 1

    def format_cell(values: Sequence[float], sign: str) -> str:
        if not values:
            return ""
        mean, std = compute_mean_and_std(values)
        return f"{mean:{sign}z.{decimal_count}f}" + (
            f" ± {std:.{decimal_count}f}" if len(values) > 1 else ""
        )

    def format_row(name: str, runs: Sequence[dict[str, float]], sign: str = "") -> list[str]:
        cells = [
            format_cell([run[column] for run in runs if column in run], sign) for column in columns
        ]
        return [name, *cells, *([str(len(runs))] if seed_counts_differ else [])]

    rows = [
        format_row(format_label(condition), list(scores.values()))
        for condition, scores in by_condition.items()
    ]
    if group in results.get(NOISY_INPUT, {}):
        rows.insert(0, format_row(NOISY_INPUT, [results[NOISY_INPUT][group]]))
    for condition, scores in by_condition.items():
        if (
            baseline in by_condition
            and condition != baseline
            and (paired := _subtract_paired(scores, by_condition[baseline]))
        ):
            rows.append(format_row(f"{condition} - {baseline}", paired, "+"))
    return format_markdown(
        ["condition", *columns, *(["seeds"] if seed_counts_differ else [])], rows
    )


def _subtract_paired(scores: ScoresBySeed, baseline: ScoresBySeed) -> list[dict[str, float]]:
    pairs = [(scores[seed], baseline[seed]) for seed in scores if seed in baseline]
    return [
        {key: row[key] - baseline_row[key] for key in row if key in baseline_row}
        for row, baseline_row in pairs
    ]


def format_all_tables(results: Results, groups: Sequence[str] | None = None) -> str:
    """Format a table for each of `groups` (default: all) at each training sigma.

    Headings contain user directory names, so they are formatted as inline code.
    """
    groups = groups or list(dict.fromkeys(key for run in results["runs"] for key in run["scores"]))
    return "\n".join(
        f"`{group.replace('`', '')}`{f', trained at sigma {sigma:.4g}' if sigma else ''}\n\n"
        f"{format_table(results, group, sigma)}\n"
        for group in groups
        for sigma in get_sigmas(results)
        if get_scores_by_condition(results, group, sigma)
    )


def save_tables(results: Results, directory: Path) -> None:
    write_atomically(directory / "tables.md", format_all_tables(results).encode())
