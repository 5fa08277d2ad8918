"""Draw Figures 1, 3, 8 and 9 of the paper from normaug.distributions."""

import argparse
import io
import math
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from normaug.distributions import GeneralizedGamma, chi, gamma_distance, max_entropy
from normaug.image_files.writing import write_atomically

DIMENSIONS = [1, 2, 3, 5, 10, 20, 30, 50, 70, 100]


def plot_gaussian_norms(axes: Axes) -> None:
    r = torch.linspace(0, 13, 500)
    for n in (1, 2, 20, 100):
        axes.plot(r, chi(n).norm.log_prob(r).exp(), label=f"n = {n}")
    axes.set(title="Figure 1: the norm of a Gaussian", xlabel="r", ylabel="density")


def plot_generalized_gammas(axes: Axes) -> None:
    r = torch.linspace(0, 7, 700)
    distributions = {
        "half-normal": gamma_distance(1).norm,
        "chi(10)": chi(10).norm,
        "max entropy, n = 10": max_entropy(10).norm,
        "Lévy": GeneralizedGamma(0.5, 0.5, -1),
    }
    for name, distribution in distributions.items():
        parameters = ", ".join(
            f"{getattr(distribution, parameter):.3g}" for parameter in ("alpha", "beta", "eta")
        )
        axes.plot(r, distribution.log_prob(r).exp(), label=f"{name} ({parameters})")
    axes.set(title="Figure 3: generalized gammas (α, β, η)", xlabel="r", ylabel="density")
    axes.set_ylim(top=1)


def plot_optimal_eta(axes: Axes) -> None:
    dimensions = [*DIMENSIONS, 300, 1000, 3000, 10_000]
    etas = [float(max_entropy(n).norm.eta) / n for n in dimensions]  # type: ignore[attr-defined]
    axes.semilogx(dimensions, etas, "o-", label="optimum")
    axes.axhline(3.27, color="C1", ls="--", label="the paper's 3.27")
    axes.axhline(math.pi**2 / 3, color="C2", ls=":", label="π² / 3")
    axes.set(title="Figure 8: the best η, over n", xlabel="n", ylabel="η / n")


def plot_entropies(axes: Axes) -> None:
    for distribution in (chi, max_entropy, gamma_distance):
        axes.plot(
            DIMENSIONS,
            [distribution(n).entropy() for n in DIMENSIONS],
            "o-",
            label=distribution.__name__,
        )
    axes.set(title="Figure 9: entropy at unit variance", xlabel="n", ylabel="nats")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("paper-figures.png"))
    output_path = parser.parse_args().out
    figure = Figure((10, 7), dpi=100, layout="constrained")
    plot_functions = (
        plot_gaussian_norms,
        plot_generalized_gammas,
        plot_optimal_eta,
        plot_entropies,
    )
    for plot_panel, axes in zip(plot_functions, figure.subplots(2, 2).flat, strict=True):
        plot_panel(axes)
        axes.legend()
    content = io.BytesIO()
    figure.savefig(content, format=output_path.suffix[1:] or "png")
    write_atomically(output_path, content.getvalue())
    print(f"Wrote {output_path}")


if __name__ == "__main__":
    main()
