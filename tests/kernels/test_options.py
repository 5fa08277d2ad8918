"""`value_range`, `seed`, `mean`, `grain` and `channel_axis`, on every kernel."""

import math

import numpy as np
import PIL.Image
import pytest
import torch
from measures import assert_levels, compute_rms, have_same_bits
from torchvision import tv_tensors
from torchvision.transforms import v2

from normaug import decoupled_noise, normalized

pytestmark = pytest.mark.usefixtures("kernel")

MEAN, STD = (0.485, 0.456, 0.406), (0.2, 0.3, 0.1)
MEMORY_FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
@pytest.mark.parametrize(
    "options", [{}, {"monochrome": True, "mean": 0.1}, {"channels": (0, 2), "grain": 2}]
)
def test_noise_after_normalize_equals_noise_before_it(memory_format, options):
    batch = torch.rand(2, 3, 50, 47).round(decimals=1).contiguous(memory_format=memory_format)
    batch[1] = 0
    normalize, options = v2.Normalize(MEAN, STD), options | {"seed": 1, "return_level": True}
    before, level = decoupled_noise(batch, 0.3, **options)
    after, other_level = decoupled_noise(
        normalize(batch), 0.3, value_range=normalized(MEAN, STD), **options
    )
    torch.testing.assert_close(after, normalize(before), rtol=0, atol=1e-5)
    assert torch.equal(level, other_level)


@pytest.mark.parametrize("band_count", [2, 13])
def test_per_channel_range_scales_and_clips_each_band(band_count):
    channel_maxes = 4000 * np.arange(1, band_count + 1)
    image = np.broadcast_to(channel_maxes // 2, (64, 65, band_count)).astype(np.uint16)
    output = decoupled_noise(image, 0.05, "fixed", value_range=(0, channel_maxes))
    assert (output / channel_maxes).std(axis=(0, 1)) == pytest.approx(0.05, rel=0.06)
    saturated = decoupled_noise(image, 1.0, "fixed", value_range=(0, channel_maxes))
    assert np.array_equal(saturated.max(axis=(0, 1)), channel_maxes)


def test_value_range_may_list_only_selected_channels():
    image, options = torch.zeros(4, 8, 8), {"channels": (2, 0), "seed": 1}
    from_selected = decoupled_noise(image, value_range=((-1, -5), (1, 5)), **options)
    from_all = decoupled_noise(image, value_range=((-5, 0, -1, 0), (5, 1, 1, 1)), **options)
    assert torch.equal(from_selected, from_all)


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
@pytest.mark.parametrize("clip", ["auto", False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_per_sample_range_equals_explicit_min_max_range(dtype, clip, memory_format):
    batch = (
        torch.randint(100, 900, (3, 3, 50, 47)).to(dtype).contiguous(memory_format=memory_format)
    )
    batch[:, 1] = 30_000  # an unselected channel is excluded from the range
    batch[1, 2, -1, -1] = -2000  # an outlier is included
    batch[2, ::2] = 7
    options = {"channels": (0, 2), "clip": clip, "mean": 0.1, "seed": torch.arange(3)}
    output, level = decoupled_noise(
        batch, 0.2, "fixed", value_range="own", return_level=True, **options
    )
    assert_levels(level, [0.2, 0.2, 0])
    assert have_same_bits(output[2], batch[2])
    for k in (0, 1):
        bounds = [float(bound) for bound in batch[k, ::2].aminmax()]
        expected = decoupled_noise(batch, 0.2, "fixed", value_range=bounds, **options)
        torch.testing.assert_close(
            output[k], expected[k], rtol=0, atol=1e-3 if output.is_floating_point() else 1
        )


def test_per_sample_range_excludes_nonfinite_values():
    image = torch.tensor([[2.0, 6.0, math.inf, math.nan], [math.nan] * 4]).repeat(1, 64)
    output, level = decoupled_noise(
        image, 0.5, "fixed", value_range="own", sample_ndim=1, return_level=True
    )
    assert_levels(level, [0.5, 0])
    assert output[output.isfinite()].aminmax() == (2, 6)
    assert torch.equal(output.isfinite(), image.isfinite())


@pytest.mark.parametrize("make_array", [torch.tensor, np.array])
@pytest.mark.parametrize(
    "options", [{"p": 0.6}, {"sigma": (0.1, 0.3), "norm": "chi"}, {"grain": 2.5}]
)
def test_per_sample_seed_matches_unbatched_call(make_array, options):
    batch, seeds = torch.full((2, 2, 3, 50, 47), 0.5), [[7, 2**62 + 1], [0, 7]]
    output, level = decoupled_noise(batch, seed=make_array(seeds), return_level=True, **options)
    for i, j in np.ndindex(2, 2):
        unbatched = decoupled_noise(batch[i, j], seed=seeds[i][j], return_level=True, **options)
        torch.testing.assert_close((output[i, j], level[i, j]), unbatched, rtol=0, atol=2e-7)
    assert torch.equal(output[0, 0], output[1, 1])
    assert len(level.unique()) > 1


def test_uint64_seeds_preserve_all_bits():
    batch, seeds = torch.zeros(2, 1, 4, 4), np.array([2**64 - 1, 2**63], np.uint64)
    output = decoupled_noise(batch, seed=seeds, clip=False)
    assert torch.equal(output[0], decoupled_noise(batch[0], seed=2**64 - 1, clip=False))


@pytest.mark.parametrize("shape", [(2, 1, 1, 1, 1), (2, 1)])
def test_sigma_broadcasts_over_batch_axes(shape):
    sigma = torch.tensor([0.1, 0.2]).view(shape)
    output = decoupled_noise(torch.zeros(2, 2, 1, 4, 4), sigma, "fixed", clip=False)
    assert_levels(compute_rms(output), [[0.1, 0.1], [0.2, 0.2]])


def test_mean_shifts_only_selected_values_and_is_excluded_from_level():
    batch = torch.zeros(16, 3, 8, 8)
    options = {"p": 0.5, "channels": (0, 1), "value_range": (-5, 5), "clip": False, "seed": 1}
    zero_mean, level = decoupled_noise(batch, return_level=True, **options)
    shifted, other_level = decoupled_noise(batch, mean=-0.03, return_level=True, **options)
    assert torch.equal(level, other_level)
    torch.testing.assert_close(shifted, torch.where(zero_mean != 0, zero_mean - 0.3, 0))


def test_mean_applies_when_sigma_is_zero():
    output = decoupled_noise(np.array([[10, 250]], np.uint8), 0, mean=10 / 255)
    assert output.tolist() == [[20, 255]]


def test_channel_axis_sets_axis_of_channel_options():
    options = {"channels": (0, 2), "monochrome": True, "clip": False}
    volumes = decoupled_noise(torch.zeros(2, 3, 6, 7, 8), 0.1, "fixed", channel_axis=-4, **options)
    channels_first = decoupled_noise(
        np.zeros((2, 3, 9, 9), "f4"), 0.1, "fixed", channel_axis=-3, **options
    )
    channels_last = decoupled_noise(
        torch.zeros(2, 9, 9, 3), 0.1, "fixed", channel_axis=-1, **options
    )
    for output in (volumes, torch.from_numpy(channels_first), channels_last.movedim(-1, 1)):
        assert torch.equal(output[:, 0], output[:, 2])
        assert not output[:, 1].any()
        assert_levels(compute_rms(output[:, 0], output.ndim - 2), [0.1, 0.1])


def compute_autocorrelation(noise, axis):
    """Return the lag-1 autocorrelation of zero-mean `noise` along `axis`."""
    noise = torch.as_tensor(noise).as_subclass(torch.Tensor).movedim(axis, 0)
    return float((noise[1:] * noise[:-1]).mean() / noise.square().mean())


def compute_expected_autocorrelation(grain):
    """Return the lag-1 autocorrelation of white noise that is linearly upsampled by `grain`."""
    lag = 1 / grain
    return 0 if grain == 1 else 1 - 1.5 * lag**2 + 0.75 * lag**3


@pytest.mark.parametrize(
    ("image", "options", "grains"),
    [
        (torch.zeros(3, 120, 131), {"grain": 2}, (1, 2, 2)),
        (torch.zeros(1, 200, 211), {"grain": 1.3}, (None, 1.3, 1.3)),
        (np.zeros((150, 170, 3), "f4"), {"grain": 3.5}, (3.5, 3.5, 1)),
        (np.zeros((150, 170), "f4"), {"grain": (1, 3)}, (1, 3)),
        (tv_tensors.Video(torch.zeros(6, 3, 60, 70)), {"grain": 2}, (1, 1, 2, 2)),
        (torch.zeros(3, 40, 41, 42), {"grain": 2, "channel_axis": -4}, (1, 2, 2, 2)),
        (torch.zeros(3, 8, 60, 70), {"grain": (2, 2), "channel_axis": -4}, (1, 1, 2, 2)),
        (np.zeros((40, 41, 42, 2), "f4"), {"grain": (3, 1, 2), "sample_ndim": 4}, (3, 1, 2, 1)),
    ],
)
def test_grain_correlates_only_spatial_axes(image, options, grains):
    output = decoupled_noise(image, 0.1, "fixed", clip=False, seed=1, **options)
    assert_levels(compute_rms(output, output.ndim), 0.1)
    for axis, grain in enumerate(grains):
        if grain:  # 0.06 is five standard errors
            assert compute_autocorrelation(output, axis) == pytest.approx(
                compute_expected_autocorrelation(grain), abs=0.06
            )


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 40), (2, 17, 1), (1, 5, 5)])
@pytest.mark.parametrize("grain", [1.01, 1000])
def test_grain_preserves_level_on_degenerate_shapes(shape, grain):
    output = decoupled_noise(
        torch.zeros(shape), 0.1, "fixed", clip=False, grain=grain, channel_axis=-3
    )
    assert_levels(compute_rms(output), 0.1)


def test_grain_has_no_grid_artifacts(kernel):
    sample_count = 100 if kernel.interpreted else 1500
    output = decoupled_noise(
        torch.zeros(sample_count, 4, 32, 32), 1, "fixed", clip=False, grain=4, seed=1
    )
    # Each column's variance estimate averages about 30 independent squares per sample.
    tolerance = 6 * math.sqrt(2 / (30 * sample_count))
    for values in (output, output.mT):
        assert (values.square().mean((0, 1, 2)) - 1).abs().max() < tolerance
        difference_variances = values.diff().square().mean((0, 1, 2))
        assert (difference_variances / difference_variances.mean() - 1).abs().max() < 2 * tolerance
    # This also holds within one sample. Unnormalized weights would halve the variance mid-cell.
    single_sample = decoupled_noise(
        torch.zeros(3, 4000, 16), 1, "fixed", clip=False, grain=4, seed=1
    )
    assert (single_sample.square().mean((0, 1)) - 1).abs().max() < 0.15


def test_grain_has_no_grid_artifacts_along_volume_depth():
    volumes = torch.zeros(150, 4, 12, 6, 6)
    output = decoupled_noise(
        volumes, 1, "fixed", clip=False, grain=(4, 1, 1), channel_axis=-4, seed=1
    )
    difference_variances = output.diff(dim=2).square().mean((0, 1, 3, 4))
    assert (
        difference_variances / difference_variances.mean() - 1
    ).abs().max() < 0.2  # 0.4 without a random phase


def test_pil_image_ignores_channel_axis():
    image = PIL.Image.new("RGB", (16, 1), "grey")
    output = np.asarray(decoupled_noise(image, norm="fixed", channels=[1], channel_axis=-3))
    assert (output != 128).any(axis=(0, 1)).tolist() == [False, True, False]


def test_video_channel_axis_is_inferred_from_type():
    video = tv_tensors.Video(torch.zeros(2, 8, 8, 8))  # ambiguous with a volume if it is a Tensor
    output = decoupled_noise(video, monochrome=True, clip=False)
    assert torch.equal(output[:, 0], output[:, 7])


def test_monochrome_supports_5000_channels():
    output = decoupled_noise(torch.zeros(5000, 1, 2), monochrome=True, clip=False, channel_axis=-3)
    assert output.any()
    assert torch.equal(output[0], output[-1])
