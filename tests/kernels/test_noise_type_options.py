"""Every noise type works with every option, on every kernel."""

import math

import numpy as np
import pytest
import torch
from measures import have_same_bits
from scipy import stats

from normaug import decoupled_noise
from normaug.kernels.noise_types import NOISE_TYPES

pytestmark = pytest.mark.usefixtures("kernel")

TYPE_OPTIONS = {name: {"noise_type": name} for name in NOISE_TYPES}
TYPE_OPTIONS["poisson-gaussian"] = {"noise_type": "shot", "read_noise": 0.3}
each_type = pytest.mark.parametrize("options", TYPE_OPTIONS.values(), ids=TYPE_OPTIONS)


def add_fixed_noise(image, sigma=0.2, **options):
    return decoupled_noise(image, sigma, "fixed", **{"seed": 3, **options})


def to_channels_last(image):
    return image.movedim(-3, -1).contiguous().movedim(-1, -3)


def assert_mostly_close(actual, expected, tolerance):
    """Rounding may move a Poisson count by 1, in a few values."""
    assert ((actual.double() - expected.double()).abs() > tolerance).double().mean() < 0.003


@each_type
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "bfloat16", "float64"])
def test_every_dtype_gets_the_rounded_float32_result(options, dtype):
    image, dtype = torch.randint(10, 101, (2, 3, 15, 17)), getattr(torch, dtype)
    expected = add_fixed_noise(image.float(), value_range=(10, 100), **options)
    actual = add_fixed_noise(image.to(dtype), value_range=(10, 100), **options)
    assert actual.dtype == dtype
    assert_mostly_close(actual, expected, 0.501)


@each_type
@pytest.mark.parametrize("convert_layout", [torch.clone, to_channels_last])
@pytest.mark.parametrize("clip", ["auto", False])
def test_noise_is_relative_to_each_channel_range(options, convert_layout, clip):
    unit = convert_layout(torch.rand(2, 3, 41, 43))
    mins, maxes = torch.tensor([[-2.0, 0, 100], [2, 0.5, 900]]).view(2, 3, 1, 1)
    value_range = mins.flatten(), maxes.flatten()
    actual = add_fixed_noise(
        mins + (maxes - mins) * unit, value_range=value_range, clip=clip, **options
    )
    assert_mostly_close(
        (actual - mins) / (maxes - mins), add_fixed_noise(unit, clip=clip, **options), 1e-5
    )


@each_type
@pytest.mark.parametrize("clip", ["auto", False])
def test_own_range_equals_the_explicit_range(options, clip):
    image = 300 * torch.rand(3, 20, 20) - 100
    options = options | {"clip": clip, "mean": 0.05}
    expected = add_fixed_noise(image, value_range=(image.min(), image.max()), **options)
    assert_mostly_close(add_fixed_noise(image, value_range="own", **options), expected, 1e-3)


def test_the_origin_is_not_rounded_to_the_dtype():
    image = torch.zeros(
        1, 100, 100, dtype=torch.uint8
    )  # u = 0.5, although 0 is the dtype's minimum
    assert add_fixed_noise(image, value_range=(-200, 200), noise_type="speckle").max() > 80


@each_type
@pytest.mark.parametrize("convert_layout", [torch.clone, to_channels_last])
def test_skipped_samples_channels_and_nonfinite_values_keep_their_bits(options, convert_layout):
    image = torch.rand(12, 3, 9, 11)
    image[..., 0, :4] = torch.tensor([math.nan, math.inf, -math.inf, -0.0])
    image = convert_layout(image)
    noisy, level = add_fixed_noise(image, 0.4, p=0.5, channels=(0, 2), return_level=True, **options)
    assert 0 < level.count_nonzero() < 12
    assert have_same_bits(noisy[level == 0], image[level == 0])
    assert have_same_bits(noisy[:, 1], image[:, 1])
    assert have_same_bits(noisy[..., 0, :3], image[..., 0, :3])
    assert (noisy != image)[level > 0, ::2, 1:].flatten(2).any(2).all()


@each_type
@pytest.mark.parametrize("convert_layout", [torch.clone, to_channels_last])
def test_monochrome_noise_keeps_a_gray_image_gray(options, convert_layout):
    gray = convert_layout(torch.rand(2, 1, 70, 70).repeat(1, 3, 1, 1))
    noisy = add_fixed_noise(gray, monochrome=True, **options)
    assert not torch.equal(noisy, gray)
    assert (noisy == noisy[:, :1]).all()


@each_type
@pytest.mark.parametrize("convert_layout", [torch.clone, to_channels_last])
def test_grain_correlates_neighbors_and_keeps_the_variance(options, convert_layout):
    image = convert_layout(torch.full((2, 150, 150), 0.5))
    white, grainy = (add_fixed_noise(image, grain=g, **options).numpy() for g in (1, 3))
    correlations = [
        np.corrcoef(x[..., 1:].flatten(), x[..., :-1].flatten())[0, 1] for x in (white, grainy)
    ]
    assert abs(correlations[0]) < 0.03
    assert correlations[1] > 0.45
    assert grainy.std() == pytest.approx(white.std(), rel=0.1)


@each_type
def test_a_per_sample_seed_gives_the_same_noise_in_any_batch(options):
    batch, seeds = torch.rand(3, 3, 41, 43), torch.tensor([5, 9, 2**40])
    single = add_fixed_noise(batch[1], seed=9, **options)
    assert_mostly_close(add_fixed_noise(batch, seed=seeds, **options)[1], single, 1e-6)


@pytest.mark.parametrize("noise_type", ["additive", "speckle", "rician", "impulse"])
@pytest.mark.parametrize("options", [{"clip": False}, {"p": 0.6, "channels": (1,)}, {"clip": True}])
def test_the_gradient_matches_finite_differences(noise_type, options):
    image = (0.1 + 0.8 * torch.rand(6, 2, 5, 7)).requires_grad_()

    def compute_output(values):
        return add_fixed_noise(values, 0.3, noise_type=noise_type, **options)

    (gradient,) = torch.autograd.grad(compute_output(image).sum(), image)
    upper, lower = (compute_output(image.detach() + step) for step in (1e-3, -1e-3))
    errors = (gradient - (upper - lower) / 2e-3).abs()
    assert (errors > 1e-3).float().mean() < 0.01  # a difference may span the kink at a bound


@pytest.mark.parametrize("noise_type", ["additive", "speckle", "rician", ("speckle", "rician")])
def test_gradcheck_passes_for_the_smooth_types(noise_type):
    image = torch.rand(4, 2, 3, 3, dtype=torch.float64).mT.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: add_fixed_noise(x, noise_type=noise_type, clip=False), image
    )


def test_the_gradient_of_shot_noise_is_one_unless_clipped():
    image = (0.5 + 0.5 * torch.rand(3, 20, 20)).requires_grad_()
    noisy = add_fixed_noise(image, 0.3, noise_type="shot", read_noise=0.1)
    noisy.sum().backward()
    assert torch.equal(image.grad, ((noisy > 0) & (noisy < 1)).float())
    assert not image.grad.all()


def test_each_sample_draws_a_type_and_monochrome_independently():
    """The chi-squared test has a false-alarm rate of 1e-6."""
    batch, seeds = torch.full((3000, 2, 4, 4), 0.5), torch.arange(3000)
    options = {"noise_type": ("speckle", "impulse"), "monochrome": 0.4, "p": 0.8}
    noisy, level = add_fixed_noise(batch, 0.7, seed=seeds, return_level=True, **options)
    matches = [(noisy == batch).flatten(1).all(1)]
    for noise_type in options["noise_type"]:
        for monochrome in (True, False):
            pure = add_fixed_noise(
                batch, 0.7, seed=seeds, noise_type=noise_type, monochrome=monochrome
            )
            matches.append((noisy == pure).flatten(1).all(1))
    assert (sum(matches) == 1).all()
    assert torch.equal(level > 0, ~matches[0])
    assert level.max() == pytest.approx(0.7)
    counts = [int(match.sum()) for match in matches]
    assert stats.chisquare(counts, [600, 480, 720, 480, 720]).pvalue > 1e-6
    assert stats.chisquare(counts, [600] * 5).pvalue < 1e-6
    assert torch.equal(add_fixed_noise(batch[:9], 0.7, seed=seeds[:9], **options), noisy[:9])


def test_without_a_seed_each_sample_still_gets_exactly_one_type():
    _, level = decoupled_noise(
        torch.rand(200, 1, 4, 4), 0.1, "fixed", noise_type=tuple(NOISE_TYPES), return_level=True
    )
    torch.testing.assert_close(level, torch.full((200,), 0.1))


@pytest.mark.parametrize("shape", [(2, 3, 41, 43), (1, 1, 41, 43), (2, 3, 1, 1), (1, 1, 1, 43)])
@pytest.mark.parametrize(
    "convert_layout", [torch.clone, to_channels_last, lambda x: x.mT.contiguous().mT]
)
@pytest.mark.parametrize("options", [{}, {"monochrome": True, "channels": (0, 2)}])
def test_a_sigma_per_value_scales_the_noise_and_the_level(shape, convert_layout, options):
    image, sigma = convert_layout(torch.rand(2, 3, 41, 43)), torch.rand(shape)
    options = options | {"clip": False, "seed": 3, "return_level": True}
    unit, factor = decoupled_noise(image, 1.0, **options)
    noisy, level = decoupled_noise(image, sigma, **options)
    torch.testing.assert_close(noisy - image, sigma * (unit - image), rtol=0, atol=2e-6)
    selected = sigma.expand_as(image)[:, options.get("channels", slice(None))]
    torch.testing.assert_close(level, factor * selected.square().mean((1, 2, 3)).sqrt())


@each_type
def test_a_sigma_of_zero_keeps_the_bits_and_others_match_a_scalar_sigma(options):
    image, has_data = torch.rand(2, 3, 9, 11), torch.rand(2, 1, 9, 11) < 0.7
    image = image.where(has_data, -9999).requires_grad_()
    options = options | {"value_range": (0, 1), "clip": True, "mean": 0.1}
    noisy = add_fixed_noise(image, 0.25 * has_data, **options)
    expected = add_fixed_noise(image.detach(), 0.25, **options).where(has_data, -9999)
    assert_mostly_close(noisy, expected, 1e-6)
    noisy.sum().backward()
    assert (noisy.masked_select(~has_data) == -9999).all()
    assert (image.grad.masked_select(~has_data) == 1).all()


def test_an_array_takes_a_sigma_per_value_in_its_own_axes():
    image, sigma = np.full((20, 30, 3), 128, np.uint8), np.zeros((20, 30, 1))
    sigma[:, :10] = 0.2
    noisy = decoupled_noise(image, sigma[:, ::-1], "fixed")
    assert (noisy[:, :20] == 128).all()
    assert noisy[:, 20:].std() == pytest.approx(51, rel=0.15)


@pytest.mark.parametrize("fill_value", [0.1, -9999])
def test_a_masked_sigma_leaves_the_value_unchanged(fill_value):
    image = np.full((1, 4), 0.5, np.float32)
    sigma = np.ma.array([[0.1, 0.1, fill_value, fill_value]], mask=[[0, 0, 1, 1]])
    assert np.array_equal(add_fixed_noise(image, sigma) == image, sigma.mask)
