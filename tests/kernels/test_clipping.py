"""Clipping and its gradient, on every kernel."""

import math

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.cbook import get_sample_data
from torchvision.transforms import v2

from normaug import decoupled_noise, normalized

pytestmark = pytest.mark.usefixtures("kernel")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def make_clipped_and_unclipped(image, sigma=0.3, **options):
    """Return `image` with identical noise under `clip="auto"` and under `clip=False`."""
    return (
        decoupled_noise(image, sigma, "fixed", clip=c, seed=1, **options) for c in ("auto", False)
    )


def assert_clipped_elementwise(image, range_min, range_max, **options):
    """Assert that `clip="auto"` clamps exactly the inputs within half a width of the range."""
    clipped, unclipped = make_clipped_and_unclipped(image, **options)
    margin = (range_max - range_min) / 2
    is_near = (image >= range_min - margin) & (image <= range_max + margin)
    clamped = unclipped.clamp(image.clamp_max(range_min), image.clamp_min(range_max))
    assert (clamped != unclipped)[is_near].any()
    assert (clamped != unclipped)[~is_near].any()
    assert torch.equal(clipped, clamped.where(is_near, unclipped))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int16])
@pytest.mark.parametrize(("range_min", "range_max"), [(0, 64), (-128, 32)])
def test_auto_clamps_only_values_within_half_width_of_range(dtype, range_min, range_max):
    image = torch.arange(-300, 300).repeat(9).view(1, 9, -1).to(dtype)
    assert_clipped_elementwise(image, range_min, range_max, value_range=(range_min, range_max))


def test_default_range_has_half_width_margin():
    image = torch.rand(1, 100, 100)
    image[0, 0] = torch.tensor([-0.51, -0.5, 1.5, 1.51]).repeat(25)
    assert_clipped_elementwise(image, 0.0, 1.0)


def test_margin_is_per_channel():
    range_min, range_max = torch.tensor([[0.0, -8, 64], [1, 8, 128]]).view(2, 3, 1, 1)
    image = range_min + (range_max - range_min) * (4 * torch.rand(3, 20, 20) - 1.5)
    value_range = range_min.flatten(), range_max.flatten()
    for layout in (image, image.permute(1, 2, 0).contiguous().permute(2, 0, 1)):
        assert_clipped_elementwise(layout, range_min, range_max, value_range=value_range)


@pytest.mark.parametrize("other_value", [-3.0, 1.4, 100.0, math.nan, math.inf])
def test_clipping_does_not_depend_on_the_other_values(other_value):
    dark = 0.1 * torch.rand(3, 80, 80)
    modified = dark.clone()
    modified[:2] = other_value
    expected, actual = (decoupled_noise(x, value_range=(0, 1), seed=2) for x in (dark, modified))
    assert torch.equal(actual[2], expected[2])


def load_photograph():
    with PIL.Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as file:
        return v2.functional.pil_to_tensor(file)[:, :512:4, ::4] / 255


def test_bicubic_overshoot_does_not_disable_clipping():
    resized = v2.Resize(150, v2.InterpolationMode.BICUBIC)(load_photograph())
    assert resized.min() < -0.01
    noisy = decoupled_noise(resized, 0.1, "fixed")
    assert not (((noisy < 0) & (resized >= 0)) | ((noisy > 1) & (resized <= 1))).any()


def test_clip_true_clamps_out_of_range_input():
    image = torch.linspace(-2, 3, 300).view(3, 10, 10)
    clipped, unclipped = (decoupled_noise(image, clip=clip, seed=1) for clip in (True, False))
    assert torch.equal(clipped, unclipped.clamp(0, 1))


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("value_range", [(0, 1000), "own"])
def test_masked_values_are_unchanged_and_excluded_from_range(dtype, value_range):
    values = np.random.default_rng(0).integers(0, 1001, (32, 32)).astype(dtype)
    values[-1, :2] = 0, 1000
    options = {"value_range": value_range, "seed": 3}
    expected = decoupled_noise(values, 0.3, "fixed", **options)
    values[:8] = -9999
    output = decoupled_noise(np.ma.masked_equal(values, -9999), 0.3, "fixed", **options)
    assert (output.dtype, output.fill_value) == (dtype, -9999)
    assert np.array_equal(output.mask, values == -9999)
    assert (output.data[:8] == -9999).all()
    assert np.array_equal(output.data[8:], expected[8:])


def compute_output_and_gradient(image, *arguments, **options):
    """Return the noisy `image`, and the gradient of its sum with respect to `image`."""
    image = image.clone().requires_grad_()
    output = decoupled_noise(image, *arguments, seed=5, **options)
    output.sum().backward()
    assert torch.equal(output, decoupled_noise(image.detach(), *arguments, seed=5, **options))
    return output.detach(), image.grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradient_is_one_except_where_clipped(dtype):
    image = torch.zeros(3, 1, 8, 8, dtype=dtype)
    image[1, 0, 0] = -1  # too far outside the range to be clipped
    sigma = torch.tensor([0.2, 0.2, 0.0])  # sample 2 is skipped, and lies on range_min
    output, gradient = compute_output_and_gradient(image, sigma, "fixed", value_range=(0, 1))
    assert torch.equal(gradient[0], (output[0] > 0).to(dtype))
    assert 0 < gradient[0].sum() < 64
    assert (gradient[1, 0, 0] == 1).all()
    assert (gradient[2] == 1).all()


@pytest.mark.parametrize("options", [{}, {"sigma": 0.0, "mean": -0.5}, {"value_range": "own"}])
def test_skipped_samples_and_channels_have_gradient_one_at_a_bound(options):
    image = torch.rand(12, 3, 4, 4).round()
    output, gradient = compute_output_and_gradient(image, p=0.5, channels=(0, 2), **options)
    is_selected = (output != image).flatten(1).any(1)
    assert 0 < is_selected.sum() < 12
    assert (gradient[~is_selected] == 1).all()
    assert (gradient[:, 1] == 1).all()
    noisy = output[is_selected, ::2]
    assert torch.equal(gradient[is_selected, ::2] == 0, (noisy == 0) | (noisy == 1))


@pytest.mark.parametrize("clip", ["auto", True])
@pytest.mark.parametrize("value_range", [None, (-4.0, 12.0), normalized(MEAN, STD)])
def test_gradient_is_zero_only_at_range_bounds(value_range, clip):
    range_min, range_max = (
        torch.tensor(bound).view(-1, 1, 1) for bound in value_range or (0.0, 1.0)
    )
    image = range_min + (range_max - range_min) * (1.1 * torch.rand(3, 24, 24) - 0.05)
    output, gradient = compute_output_and_gradient(
        image, 0.4, "fixed", value_range=value_range, clip=clip
    )
    assert torch.equal(gradient == 0, (output == range_min) | (output == range_max))
    assert set(gradient.unique().tolist()) == {0, 1}
    assert (output == image).any() == (clip == "auto")  # out-of-range inputs are their own bound


def test_gradient_treats_per_sample_range_as_constant():
    image = 50 * torch.randn(3, 16, 16)
    output, gradient = compute_output_and_gradient(image, 0.3, "fixed", value_range="own")
    assert torch.equal(gradient, ((output > image.min()) & (output < image.max())).float())


def test_gradient_is_one_at_nonfinite_values():
    image = torch.tensor([[math.nan, math.inf, -math.inf, 0.5]], requires_grad=True)
    decoupled_noise(image, 0.01, clip=True).sum().backward()
    assert image.grad.tolist() == [[1, 1, 1, 1]]


def test_integers_stay_within_fractional_bounds():
    output = decoupled_noise(np.full((16, 16), 15, np.uint8), 1, "fixed", value_range=(5.4, 29.6))
    assert (output.min(), output.max()) == (6, 29)


def test_skipped_masked_array_preserves_int64_values():
    image = np.ma.masked_equal([[2**60 + 1, -1]], -1)
    assert decoupled_noise(image, p=0, value_range=(0, 2**62))[0, 0] == 2**60 + 1


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_outlier_at_dtype_max_does_not_overflow(dtype):
    image = np.full((32, 32), 50, dtype)
    image[0, 0] = np.iinfo(dtype).max
    assert decoupled_noise(image, value_range=(0, 100))[0, 0] > 0.999 * np.iinfo(dtype).max


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_normalized_zero_frame_is_clipped_in_half_precision(dtype):
    frame = v2.Normalize(MEAN, STD)(torch.zeros(3, 16, 16, dtype=dtype))
    output = decoupled_noise(frame, 0.2, "fixed", value_range=normalized(MEAN, STD))
    assert (output - frame).min() >= 0
    assert (output - frame).max() > 1
