"""The result of `noise_curve`."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DISPLAY_NAMES = {"additive": "Gaussian", "rician": "Rician"}


@dataclass(frozen=True, repr=False)
class NoiseCurve:
    """A model's score at each `sigma` of test noise. It prints as a Markdown table.

    Args:
        sigmas: The standard deviations of the noise, in the order that they were passed.
        scores: The score over all samples at each sigma. Accuracy is in [0, 1].
        score_name: "accuracy", "score" for a custom function, or a metric object's class name.
        count: The number of samples, without those whose labels are all `ignore_index`.
        has_range: False if the data had no known value range, so that sigma is in input units.
        intervals: The 95% confidence interval `(lower, upper)` of each score, with NaNs where it
            is undefined. None if there are no per-sample scores.
        noise_type: The type of the test noise.
        read_noise: The Gaussian term of shot noise, in multiples of sigma.

    Example:
        >>> NoiseCurve((0.0, 0.1), (0.98, 0.75), "accuracy", 1000)
        | sigma | accuracy |
        | ----: | -------: |
        |     0 |     0.98 |
        |   0.1 |     0.75 |
        <BLANKLINE>
        1,000 samples with Gaussian noise. Sigma is a fraction of the value range.
    """

    sigmas: tuple[float, ...]
    scores: tuple[float, ...]
    score_name: str
    count: int
    has_range: bool = True
    # A pickle from 0.2.0 lacks the fields below, and reads these defaults from the class.
    intervals: tuple[tuple[float, float], ...] | None = None
    noise_type: str = "additive"
    read_noise: float = 0.0

    def __repr__(self) -> str:
        columns = [
            ["sigma", *(f"{sigma:.3g}" for sigma in self.sigmas)],
            [f"{self.score_name:>8}", *(f"{score:.4g}" for score in self.scores)],
        ]
        if self.intervals is not None:
            cells = ("" if math.isnan(a) else f"{a:.4g} to {b:.4g}" for a, b in self.intervals)
            columns.append(["95% CI", *cells])
        widths = [max(map(len, column)) for column in columns]
        rows = list(zip(*columns, strict=True))
        rows.insert(1, tuple(":".rjust(width, "-") for width in widths))
        lines = [f"| {' | '.join(map(str.rjust, row, widths))} |" for row in rows]
        units = "a fraction of the value range."
        if not self.has_range:
            units = (
                "in input units, since the data is outside [0, 1].\n"
                "For normalized images, pass value_range=normaug.normalized(mean, std)."
            )
        caption = f"{self.count:,} samples with {self._format_noise_name()} noise. Sigma is {units}"
        return "\n".join([*lines, "", caption])

    def _format_noise_name(self) -> str:
        name = _DISPLAY_NAMES.get(self.noise_type, self.noise_type)
        return f"{name} (read_noise={self.read_noise:g})" if self.read_noise else name

    def _format_axis_label(self, previous_label: str) -> str:
        """Return an x-axis label that also names the noise types in `previous_label`."""
        match = re.match("sigma of the (.+) test noise", previous_label)
        names = dict.fromkeys(
            [*(match[1].split(" / ") if match else ()), self._format_noise_name()]
        )
        units = "" if self.has_range else ", in input units"
        return f"sigma of the {' / '.join(names)} test noise{units}"

    def plot(self, axes: "Axes | None" = None, label: str | None = None) -> "Axes":
        """Plot the curve with matplotlib, with its intervals as error bars, and return its axes.

        Args:
            axes: Axes to draw on, such as those of another curve. The default is a new figure.
            label: The curve's name in a legend.

        Example:
            >>> baseline = NoiseCurve((0.0, 0.1), (0.98, 0.75), "accuracy", 1000)
            >>> robust = NoiseCurve((0.0, 0.1), (0.97, 0.95), "accuracy", 1000)
            >>> axes = robust.plot(baseline.plot(label="baseline"), label="trained with noise")
            >>> len(axes.lines)
            2
        """
        if axes is None:
            from matplotlib import pyplot  # optional, and slow to import

            _, axes = pyplot.subplots(layout="constrained")
        sigmas, scores = zip(*sorted(zip(self.sigmas, self.scores, strict=True)), strict=True)
        # matplotlib omits a label that starts with "_" from the legend, so add a temporary prefix.
        prefix = "\N{ZERO WIDTH SPACE}"
        escaped_label = f"{prefix}{label}" if str(label).startswith("_") else label
        (line,) = axes.plot(sigmas, scores, marker="o", label=escaped_label)
        if self.intervals is not None:
            lower_bounds, upper_bounds = zip(*self.intervals, strict=True)
            axes.vlines(self.sigmas, lower_bounds, upper_bounds, color=line.get_color())
            for bounds in (lower_bounds, upper_bounds):  # caps show the ends of overlapping bars
                axes.scatter(self.sigmas, bounds, marker="_", color=line.get_color())
        axes.set(xlabel=self._format_axis_label(axes.get_xlabel()), ylabel=self.score_name)
        axes.grid(alpha=0.3)
        if label is not None:
            for text in axes.legend().get_texts():
                text.set_text(text.get_text().removeprefix(prefix))
        return axes
