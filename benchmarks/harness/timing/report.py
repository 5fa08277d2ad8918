"""Tables and the chart of the speed benchmark, based on each library's fastest round."""

from pathlib import Path

from harness.results import Results
from harness.timing import gpu, option_matrix
from harness.training.plots import make_figure, save_figure
from harness.training.tables import format_markdown

_NON_LIBRARY_COLUMNS = ("normaug", "copy")


def format_timing_table(results: Results, group: str) -> str:
    """Format ns per value for `group`, with normaug's speedup over the fastest other library."""
    cases = [case for case in results["cases"] if case["group"] == group]
    if group == "matrix":
        return option_matrix.format_matrix_table(cases)
    names = list(dict.fromkeys(name for case in cases for name in case["ns"]))
    other_libraries = [name for name in names if name not in _NON_LIBRARY_COLUMNS]
    columns = ["normaug", *other_libraries, *(["copy"] if "copy" in names else [])]

    def format_row(case: Results) -> list[str]:
        times = {name: timing["min"] for name, timing in case["ns"].items()}
        cells = [f"{times[name]:.3g}" if name in times else "-" for name in columns]
        fastest = min((times[name] for name in other_libraries if name in times), default=None)
        if fastest is None:
            return [case["name"], *cells, "-"]
        if "baseline" in times:
            return [case["name"], *cells, f"{times['normaug'] / fastest:.2f}x"]
        return [case["name"], *cells, f"{fastest / times['normaug']:.1f}x"]

    header = ["input", *columns, "time taken" if "baseline" in names else "speed-up"]
    return format_markdown(header, [format_row(case) for case in cases])


def format_headline_table(results: Results) -> str:
    """Format the speedup over each framework's built-in Gaussian noise, by image size."""
    ratios: dict[str, dict[str, str]] = {}
    for case in results["cases"]:
        shape, dtype = case["name"].split()[:2]
        if case["group"] in ("torchvision", "albumentations") and "," not in dtype:
            framework = next(name for name in case["ns"] if name not in _NON_LIBRARY_COLUMNS)
            sides = shape.split("×")[1:] if framework == "torchvision" else shape.split("×")[:2]
            ratio = case["ns"][framework]["min"] / case["ns"]["normaug"]["min"]
            ratios.setdefault(f"{framework}, {dtype}", {})["×".join(sides)] = f"{ratio:.1f}x"
    sizes = list(dict.fromkeys(size for row in ratios.values() for size in row))
    rows = [[name, *(row.get(size, "-") for size in sizes)] for name, row in ratios.items()]
    return format_markdown(["against", *sizes], rows)


def format_noise_type_summary(results: Results) -> str:
    """Format each noise type's range of speedups, over all sizes and dtypes."""
    ratios: dict[str, dict[str, list[float]]] = {}
    for case in results["cases"]:
        if case["group"] == "types":
            _, noise_type, *dark = case["name"].split(", ")
            times = {name: timing["min"] for name, timing in case["ns"].items()}
            own_time, torch_time = times.pop("normaug"), times.pop("torch")
            row = ratios.setdefault(noise_type, {})
            row.setdefault("dark" if dark else "photograph", []).append(torch_time / own_time)
            if times:
                row.setdefault("framework", []).append(min(times.values()) / own_time)

    def format_range(values: list[float] | None) -> str:
        return f"{min(values):.1f}x to {max(values):.1f}x" if values else "-"

    columns = {
        "photograph": "torch, photograph",
        "dark": "torch, dark image",
        "framework": "the fastest framework, both",
    }
    rows = [
        [name, *(format_range(row.get(key)) for key in columns)] for name, row in ratios.items()
    ]
    return format_markdown(["against", *columns.values()], rows)


def format_sections(results: Results) -> dict[str, str]:
    """Return the Markdown for each section of `results`, keyed by section name."""
    groups = dict.fromkeys(case["group"] for case in results["cases"])
    markdown_by_section = {group: format_timing_table(results, group) for group in groups}
    if groups.keys() & {"torchvision", "albumentations"}:
        markdown_by_section["headline"] = format_headline_table(results)
    if "types" in groups:
        markdown_by_section["types summary"] = format_noise_type_summary(results)
    if "gpu" in groups and "us" in results["cases"][0]:  # older results lack these times
        markdown_by_section["device and host"] = gpu.format_split_table(results)
        markdown_by_section["targets"] = gpu.format_target_table(results)
    if rows := results.get("memory"):
        markdown_by_section["memory"] = format_markdown(
            list(rows[0]), [list(map(str, row.values())) for row in rows]
        )
    if loaders := results.get("loader"):
        rows = [[name, *map(str, row.values())] for name, row in loaders.items()]
        markdown_by_section["loader"] = format_markdown(["noise", *loaders["normaug"]], rows)
    if "first_image_seconds" in results:
        seconds = results["first_image_seconds"]
        markdown_by_section["start"] = (
            f"With a warm cache, the first image takes {seconds:.2f} s after imports."
        )
        if cold := results.get("cold_first_image_seconds"):
            markdown_by_section["start"] += f" With an empty cache it takes {cold:.1f} s."
    return markdown_by_section


def plot_speed_chart(runs: list[Results], path: Path) -> None:
    """Plot microseconds per 224×224 RGB image, from the first of `runs` that has each library."""
    figure, [panels] = make_figure(1, 2, 4.8, 2.6)
    for dtype, panel in zip(("uint8", "float32"), panels, strict=True):
        bars: dict[str, float] = {}
        for case in (case for results in runs for case in results["cases"]):
            if case["name"] in (f"3×224×224 {dtype}", f"224×224×3 {dtype}"):
                framework = next(name for name in case["ns"] if name not in _NON_LIBRARY_COLUMNS)
                for name, timing in case["ns"].items():
                    label = f"normaug in {framework}" if name == "normaug" else name
                    bars.setdefault(label, timing["min"] * case["values"] / 1e3)
        bars.pop("copy", None)
        names = sorted(bars, key=lambda name: -bars[name])
        colors = ["C0" if name.startswith("normaug") else "darkgrey" for name in names]
        panel.bar_label(panel.barh(names, [bars[n] for n in names], color=colors), fmt=" %.0f")
        panel.set(title=f"3×224×224 {dtype}", xlabel="µs per image, one thread")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.15)
    save_figure(figure, path)
