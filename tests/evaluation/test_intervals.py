"""Tests of the confidence intervals of `noise_curve`."""

import math

import pytest
import torch
from matplotlib.colors import same_color
from matplotlib.figure import Figure
from scipy import stats
from torch import nn

from normaug import noise_curve
from normaug.evaluation import NoiseCurve
from normaug.evaluation.intervals import compute_interval


def compute_curve_of_scores(scores, batch_size=7, reduce=torch.clone):
    loader = [(torch.zeros(len(batch), 1), batch) for batch in scores.split(batch_size)]
    return noise_curve(torch.neg, loader, [0], score=lambda _, targets: reduce(targets))


@pytest.mark.parametrize(("correct_count", "count"), [(0, 20), (1, 20), (11, 20), (20, 20), (1, 1)])
def test_accuracy_has_wilson_interval(correct_count, count):
    is_correct = torch.arange(count) < correct_count
    expected = tuple(stats.binomtest(correct_count, count).proportion_ci(method="wilson"))
    curve = noise_curve(lambda x: x + 2, [(torch.zeros(count, 1), is_correct)], [0])
    assert curve.intervals[0] == pytest.approx(expected)
    assert 0 <= curve.intervals[0][0] <= curve.scores[0] <= curve.intervals[0][1] <= 1
    assert compute_curve_of_scores(is_correct).intervals == curve.intervals


@pytest.mark.parametrize("count", [2, 3, 4, 5, 30, 500])
def test_per_sample_score_has_t_interval(count):
    scores = torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = stats.ttest_1samp(scores.numpy(), 0).confidence_interval()
    actual = compute_curve_of_scores(scores).intervals[0]
    assert actual == pytest.approx(tuple(expected), abs=0.001 * (expected.high - expected.low))


def test_pixel_accuracy_interval_covers_true_value():
    # The coverage of 2,000 trials has a standard error of 0.005. The bounds are 5 of those from
    # 0.95, for a false-alarm rate below 1e-6 at that coverage.
    distribution = stats.beta(8, 2)
    accuracies = torch.tensor(distribution.rvs((2000, 30), random_state=0))
    weights = torch.tensor(stats.uniform.rvs(size=(2000, 30), random_state=1))
    intervals = torch.tensor(
        [compute_interval(*pair, True) for pair in zip(accuracies, weights, strict=True)]
    )
    half_widths, errors = intervals.diff()[:, 0] / 2, (intervals.mean(1) - 0.8).abs()
    assert 0.925 < (errors < half_widths).double().mean() < 0.975
    assert (errors < 0.75 * half_widths).double().mean() < 0.925


def test_pixel_accuracy_interval_counts_images_not_pixels():
    images = torch.rand(10, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    masks = images.argmax(1)
    masks[0, 0, 0] = (masks[0, 0, 0] + 1) % 3
    curve = noise_curve(nn.Identity(), [(images, masks)], [0])
    upsampled = images.repeat(1, 1, 8, 8), masks.repeat(1, 8, 8)
    assert noise_curve(nn.Identity(), [upsampled], [0]).intervals == curve.intervals
    assert curve.intervals[0][0] < 0.975 < curve.intervals[0][1] < 1


def test_batch_means_and_single_score_have_no_interval():
    scores = torch.linspace(2, 3, 15)
    for curve in (
        compute_curve_of_scores(scores, reduce=torch.mean),
        compute_curve_of_scores(scores[:1]),
    ):
        assert curve.intervals is None
        assert "CI" not in str(curve)
        assert not curve.plot(Figure().subplots()).collections
    # The last batch has one sample, so `squeeze` returns a scalar for it.
    assert compute_curve_of_scores(scores, reduce=torch.squeeze) == compute_curve_of_scores(scores)


def test_infinite_score_has_no_interval():
    images = torch.full((8, 1, 4, 4), 0.5)
    curve = noise_curve(nn.Identity(), [images], [0, 0.1], score=lambda x, y: 1 / (x - y).abs())
    assert all(map(math.isnan, curve.intervals[0]))
    assert curve.intervals[1][0] < curve.scores[1] < curve.intervals[1][1]
    assert "nan" not in str(curve)
    curve.plot(Figure().subplots()).figure.draw_without_rendering()


def test_table_and_plot_show_intervals():
    curve = NoiseCurve((0.1, 0), (0.5, 1), "accuracy", 20, intervals=((0.3, 0.7), (0.8389, 1)))
    assert str(curve).splitlines()[:4] == [
        "| sigma | accuracy |      95% CI |",
        "| ----: | -------: | ----------: |",
        "|   0.1 |      0.5 |  0.3 to 0.7 |",
        "|     0 |        1 | 0.8389 to 1 |",
    ]
    axes = curve.plot(curve.plot(Figure().subplots()))
    for line, bars in zip(axes.lines, axes.collections[::3], strict=True):
        segments = [segment.tolist() for segment in bars.get_segments()]
        assert segments == [[[0.1, 0.3], [0.1, 0.7]], [[0, 0.8389], [0, 1]]]
        assert same_color(bars.get_color()[0], line.get_color())
