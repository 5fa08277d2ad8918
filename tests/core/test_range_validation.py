"""Floats with no `value_range` raise `ValueError` if and only if clearly outside [0, 1]."""

import contextlib
import math
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.cbook import get_sample_data
from torch._subclasses import FakeTensorMode
from torchvision.transforms import v2

from normaug import DecoupledNoise, decoupled_noise, kernels
from normaug.core import planning, range_validation
from normaug.core.layout import get_tensor_layout
from normaug.core.options import Options
from normaug.kernels.seeds import make_seed_tensor

NORMALIZE = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.fixture(autouse=True, params=["numba", "torch"])
def _select_implementation(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(kernels, "load_cpu_kernel", lambda: None)
    clear_plan_caches()
    yield
    clear_plan_caches()


def clear_plan_caches():
    planning.plan_layout.cache_clear()
    planning._plan_any_size.cache_clear()


@pytest.fixture(scope="module")
def photograph():
    with PIL.Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as file:
        return v2.functional.pil_to_tensor(file)[:, :512:2, ::2] / 255


def expect_range_error():
    return pytest.raises(ValueError, match=r"floats default to the range \[0, 1\]")


def make_crops(image, size, step):
    """Return a batch of the `size` x `size` crops of `image`, `step` pixels apart."""
    crops = image.unfold(1, size, step).unfold(2, size, step)
    return crops.permute(1, 2, 0, 3, 4).flatten(0, 1)


def resize_image(image, scale, resample):
    size = [round(scale * length) for length in image.shape[::-1]]
    return torch.tensor(np.array(PIL.Image.fromarray(image.numpy()).resize(size, resample)))[None]


CONVERSIONS = {
    "Normalize": NORMALIZE,
    "-1 to 1": lambda x: 2 * x - 1,
    "0 to 255": lambda x: 255 * x,
    "Hounsfield": lambda x: 2000 * x - 1000,
    "residual": lambda x: x - x.roll(1, -1),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_other_range_raises_unless_declared(photograph, convert, dtype):
    image = convert(photograph).to(dtype)
    with expect_range_error():
        decoupled_noise(image)
    for options in ({"clip": False}, {"value_range": "own"}, {"value_range": (-1, 1)}):
        assert not torch.equal(decoupled_noise(image, **options), image)


LAYOUTS = {
    "transposed": lambda x: x.mT,
    "batch": lambda x: x.expand(100, -1, -1, -1),
    "gradient": lambda x: x.clone().requires_grad_(),
    "array": lambda x: x.permute(1, 2, 0).contiguous().numpy(),
    "flipped": lambda x: x[:1].permute(1, 2, 0).numpy()[..., ::-1],
    "read-only": lambda x: np.broadcast_to(x[0].numpy(), x.shape[1:]),
    "masked": lambda x: np.ma.masked_less(x[0].numpy(), -0.9),
    "PIL": lambda x: PIL.Image.fromarray(x[0].numpy()),
    "mostly NaN": lambda x: torch.cat([x, torch.full((30, *x.shape[1:]), math.nan)]),
}


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"p": 0.0}, {"sigma": 0.0}])
def test_validation_depends_on_neither_layout_nor_noise(convert, options):
    with expect_range_error():
        decoupled_noise(convert(2 * torch.rand(3, 32, 32) - 1), **options)


def test_error_message_gives_observed_range_and_three_fixes():
    image = torch.linspace(-2.5, 3, 99).view(9, 11)
    image[4, 4] = math.nan
    pattern = r"from -2.5 to 3\b.*before Normalize.*normaug.normalized\(mean, std\).*clip=False"
    with pytest.raises(ValueError, match=pattern):
        decoupled_noise(image)


def test_patches_in_other_range_raise_within_20_calls(photograph):
    patches = make_crops(2 * photograph - 1, 40, 10)
    patches = patches[torch.randperm(len(patches))]
    for group in patches[:400].split(20):
        with expect_range_error():
            list(map(decoupled_noise, group))
    noisy = decoupled_noise(patches, 0.5, value_range=(-1, 1))
    assert (noisy.min(), noisy.max()) == (-1, 1)


def test_every_crop_of_a_standardized_star_field_raises():
    star_field = torch.randn(1, 128, 128) + 500 * (torch.rand(1, 128, 128) < 0.002)
    star_field = (star_field - star_field.median()) / (
        star_field.quantile(0.75) - star_field.quantile(0.25)
    )
    for crop in make_crops(star_field, 32, 32):
        with expect_range_error():
            DecoupledNoise(p=0.125)(crop)


@pytest.mark.parametrize(
    ("resample", "scale"),
    [
        *[(PIL.Image.BICUBIC, s) for s in (0.7, 1.5, 4, 10)],
        *[(PIL.Image.LANCZOS, s) for s in (0.7, 1.5, 4)],
    ],
)
@pytest.mark.parametrize("pattern", ["lines", "dots", "box"])
def test_no_crop_of_resized_line_art_raises(pattern, scale, resample):
    line_art = torch.zeros(96, 96)
    if pattern == "lines":
        line_art[::13], line_art[:, ::29] = 1, 1
    elif pattern == "dots":
        line_art[::5, ::7] = 1
    else:
        line_art[30:60, 30:60] = 1
    for image in (
        resize_image(line_art, scale, resample),
        resize_image(1 - line_art, scale, resample),
    ):
        assert image.min() < 0 or image.max() > 1
        for batch in make_crops(image, 32, round(3 * scale + 3)).split(
            range_validation.MAX_SAMPLE_COUNT
        ):
            decoupled_noise(batch)


@pytest.mark.parametrize("outlier", [-9999, -3, 1e4, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("brightness", [0, 0.004, 1.6])
def test_dark_images_and_rare_outliers_are_valid(outlier, brightness):
    image = brightness * torch.rand(32, 1, 28, 28)
    image[..., 3, :14] = outlier  # 1.8% of the values
    decoupled_noise(image)


def test_earlier_unclipped_noise_is_valid(photograph):
    thin_stroke = torch.zeros(32, 1, 28, 28)
    thin_stroke[..., 14] = 1
    for image in (photograph, thin_stroke):
        decoupled_noise(image + 0.1 * torch.randn_like(image))


@pytest.mark.parametrize("width", [64, 96, 128, 144, 233, 256, 512, 1024])
def test_subsample_does_not_alias_with_row_length(width):
    image = torch.rand(1, 512, width)
    image[..., 0] = -9999  # a regular stride would read only this column
    with mock.patch.object(range_validation, "is_outside_unit_range") as full_validation:
        full_validation.return_value = False
        decoupled_noise(image)
    assert width < 128 or not full_validation.called
    with expect_range_error():
        decoupled_noise(image.where(image < 0, 255).clamp_min(0))


def test_failed_subsample_is_confirmed_on_all_values():
    image = torch.rand(3, 224, 224)
    positions = get_tensor_layout(image, Options()).validator._test.positions
    image.view(-1)[(positions * 224 * 224).astype(int)] = -9999
    decoupled_noise(image)


@pytest.mark.parametrize(
    ("fraction", "value", "raises"), [(0.019, 1e4, False), (0.023, 16.5, True), (0.5, 16, False)]
)
@pytest.mark.parametrize("clip", ["auto", True])
def test_outliers_raise_only_above_two_percent_and_magnitude_16(fraction, value, raises, clip):
    image = torch.rand(1, 100, 100)
    image.view(-1)[: round(fraction * 10_000)] = value
    with expect_range_error() if raises else contextlib.nullcontext():
        decoupled_noise(image, clip=clip)


def test_clip_true_validates_only_magnitude():
    assert decoupled_noise(torch.randn(3, 32, 32), clip=True).min() == 0
    with expect_range_error():
        decoupled_noise(torch.full((8, 8), -1000.0), clip=True)


@pytest.mark.parametrize("channels_last", [False, True])
def test_only_the_selected_channels_are_validated(channels_last):
    image = torch.rand(2, 200, 16, 16)
    image[:, 7] *= 5000
    if channels_last:
        image = image.contiguous(memory_format=torch.channels_last)
    decoupled_noise(image[:, 5:9], channels=(0, 1, 3))
    with expect_range_error():
        decoupled_noise(image, channels=(3, 7, 150))


@pytest.mark.parametrize("channels", [None, (0, 2)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_one_validator_covers_images_of_every_size(channels, channels_last):
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    for height, width in [(20, 30), (200, 310), (2, 2), (90, 7)]:
        image = torch.rand(2, 3, height, width).contiguous(memory_format=memory_format)
        decoupled_noise(image, channels=channels)
        image[-1, -1, height // 2 :] = 255  # the end of the batch's memory
        with expect_range_error():
            decoupled_noise(image, channels=channels)


def test_accelerator_validates_first_four_calls_and_every_128th():
    range_validation._get_call_counter.cache_clear()
    validated_calls = []
    with mock.patch.object(range_validation.RangeValidator, "_validate_in_torch") as validate:
        for call_count in range(1, 300):
            image = torch.empty(3, 8, call_count, device="meta")
            get_tensor_layout(image, Options()).validator.validate_samples(image)
            validated_calls += [call_count] * (validate.call_count - len(validated_calls))
    assert validated_calls == [1, 2, 3, 4, 132, 260]


def test_fake_cuda_input_returns_fake_tensor():
    with FakeTensorMode():
        image = torch.empty(2, 3, 8, 8, device="cuda")
        noisy = decoupled_noise(image)
    assert (type(noisy), noisy.shape, noisy.device) == (type(image), image.shape, image.device)


def test_non_cuda_accelerator_builds_seed_from_31_bit_integers():
    with mock.patch.object(torch, "randint", return_value=torch.tensor([5, 7])) as randint:
        assert make_seed_tensor(None, torch.device("mps")) == 5 * 2**31 + 7
    assert randint.call_args.args[0] < 2**31


@pytest.mark.parametrize("noise_type", ["impulse", ("additive", "impulse")])
@pytest.mark.parametrize("p", [0.0, 1.0])
def test_impulse_noise_validates_the_range_without_clipping(noise_type, p):
    scan = torch.linspace(-1000, 2000, 256).view(1, 16, 16)
    options = {"noise_type": noise_type, "p": p, "clip": False}
    with pytest.raises(ValueError, match=r"impulse noise.*value_range='own'\.$"):
        DecoupledNoise(**options)(scan)
    DecoupledNoise(**options, value_range="own")(scan)
    DecoupledNoise(**options)((scan + 1000) / 3000)


@pytest.mark.parametrize("noise_type", ["shot", "rician", ("additive", "rician")])
@pytest.mark.parametrize("p", [0.0, 1.0])
def test_intensity_noise_rejects_signed_data_without_clipping(noise_type, p):
    options = {"noise_type": noise_type, "p": p, "clip": False}
    standardized = torch.randn(1, 32, 32)
    for signed in (standardized, 500 * standardized, torch.full((1, 32, 32), -0.5)):
        with pytest.raises(ValueError, match="needs non-negative intensities"):
            DecoupledNoise(**options)(signed)
    DecoupledNoise(**options, value_range="own")(standardized)
    scan_with_ringing = 1000 * torch.rand(1, 32, 32)
    scan_with_ringing[:, :4] = -20
    DecoupledNoise(**options)(scan_with_ringing)


def test_rician_noise_keeps_the_sign_of_a_no_data_value():
    image = torch.rand(3, 32, 32)
    image[:, 0, 0] = -9999
    noisy = DecoupledNoise(0.1, "fixed", noise_type="rician")(image)
    assert (noisy[:, 0, 0] + 9999).abs().max() < 1
