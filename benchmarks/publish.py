"""Regenerate the tables and plots in the README and the docs from benchmarks/results.

A table is delimited by `<!-- SOURCE: SELECTOR -->` and `<!-- end -->` in README.md or in a page
under docs/ or benchmarks/results/. SOURCE names a results file or directory. SELECTOR is a section
of a speed run, `readme` for the source's entry in `README_TABLES`, or a score group. A group may be
followed by `@ SIGMA`, and then by `minus CONDITION` for paired differences from that condition.
"""

import re
import statistics
from pathlib import Path
from typing import NamedTuple

from harness import results as store
from harness.timing import report as speed_report
from harness.training import plots, tables

from normaug.image_files.writing import write_atomically

ROOT = Path(__file__).resolve().parents[1]
RESULTS, DOCS = ROOT / "benchmarks" / "results", ROOT / "docs"
TABLE_PATTERN = re.compile(r"(<!-- ([\w-]+): ([^\n]+?) -->\n).*?(<!-- end -->)", re.S)
SELECTOR_PATTERN = re.compile(
    r"(?P<group>.+?)(?: @ (?P<sigma>[\d.]+))?(?: minus (?P<baseline>\S+))?"
)


class ReadmeTable(NamedTuple):
    """A labeled subset of the rows and columns of one score group."""

    group: str
    decimal_count: int
    column_labels: dict[str, str]  # by score key
    row_labels: dict[str, str]  # by experimental condition


README_TABLES = {
    "cifar10": ReadmeTable(
        group="summary",
        decimal_count=1,
        column_labels={
            "clean": "Clean",
            "corrupted": "Four noise corruptions",
            "all": "All eight corruptions",
        },
        row_labels={
            "none": "None",
            "max_entropy,sigma=0.1,p=0.125": "**`max_entropy`, `p=0.125`**",
            "chi,sigma=0.1,p=0.08": "Gaussian, `p=0.08` (tuned)",
            "max_entropy,sigma=0.1,p=0.125,monochrome+max_entropy,sigma=0.1,p=0.06": (
                "`max_entropy`, monochrome `p=0.125` then color `p=0.06`"
            ),
            "half_clean,sigma=0.1": "Gaussian, `p=0.5`",
            "max_entropy,sigma=0.1": "`max_entropy` (the default)",
            "chi,sigma=0.1": "Gaussian",
        },
    ),
    "denoise": ReadmeTable(
        group="bsd68/gaussian/PSNR",
        decimal_count=2,
        column_labels={"5": "Test sigma 5/255", "25": "25/255", "50": "50/255"},
        row_labels={
            tables.NOISY_INPUT: "(the noisy input)",
            "max_entropy": "`max_entropy` (the default)",
            "uniform_sigma": "Gaussian, sigma sampled per image",
            "chi": "Gaussian",
        },
    ),
}


def load_source(source: str) -> store.Results:
    directory = RESULTS / source
    return store.load_results(
        directory / store.FILE_NAME if directory.is_dir() else directory.with_suffix(".json")
    )


def list_pages() -> list[Path]:
    return sorted([ROOT / "README.md", *DOCS.glob("*.md"), *RESULTS.rglob("*.md")])


def format_readme_table(results: store.Results, table: ReadmeTable) -> str:
    """Format the cells of `results` that `table` selects, as means over seeds."""
    scores = tables.get_scores_by_condition(results, table.group, tables.get_sigmas(results)[0])
    if tables.NOISY_INPUT in results:
        scores[tables.NOISY_INPUT] = {0: results[tables.NOISY_INPUT][table.group]}

    def format_mean(condition: str, column: str) -> str:
        mean = statistics.fmean(run[column] for run in scores[condition].values())
        return f"{mean:.{table.decimal_count}f}"

    rows = [
        [label, *(format_mean(condition, column) for column in table.column_labels)]
        for condition, label in table.row_labels.items()
    ]
    return tables.format_markdown(["Training noise", *table.column_labels.values()], rows)


def render_table(source: str, selector: str) -> str:
    results = load_source(source)
    if results["settings"]["benchmark"] == "speed":
        return speed_report.format_sections(results)[selector]
    if selector == "readme":
        return format_readme_table(results, README_TABLES[source])
    match = SELECTOR_PATTERN.fullmatch(selector)
    assert match, "the pattern matches any non-empty line"
    sigma = float(match["sigma"] or tables.get_sigmas(results)[0])
    return tables.format_table(results, match["group"], sigma, match["baseline"])


def update_tables(page: str) -> str:
    """Return the Markdown text `page` with each delimited table regenerated."""

    def render_match(match: re.Match[str]) -> str:
        opening, source, selector, closing = match.groups()
        return f"{opening}\n{render_table(source, selector)}\n\n{closing}"

    return TABLE_PATTERN.sub(render_match, page)


def main() -> None:
    for page in list_pages():
        write_atomically(page, update_tables(page.read_text("utf-8")).encode())
    images = DOCS / "images"
    plots.plot_denoising_curves(load_source("denoise"), images / "denoising.png", ["bsd68"])
    for source in ("cifar10", "fashion-mnist"):
        plots.plot_trade_off(load_source(source), images / f"{source}.png")
    speed_report.plot_speed_chart(
        [load_source("speed-cpu"), load_source("speed-cpu-x")], images / "speed.png"
    )


if __name__ == "__main__":
    main()
