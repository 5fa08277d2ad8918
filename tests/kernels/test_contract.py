"""The documented behavior of `decoupled_noise`, on every kernel."""

import math

import numpy as np
import PIL.Image
import pytest
import torch
from measures import assert_levels, compute_rms, have_same_bits
from torchvision import tv_tensors

from normaug import decoupled_noise

pytestmark = pytest.mark.usefixtures("kernel")

FLOAT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NORMS = ["max_entropy", "gamma_distance", "chi", "fixed", (2.0, -1.5)]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 1, 2),
        (3, 1, 1),
        (2, 3, 5, 7),
        (2, 2, 1, 3, 3),
        (1, 1, 3073),
        (3, 131, 127),
        (70, 9, 11),
    ],
)
def test_noise_rms_equals_returned_level(shape):
    noise, level = decoupled_noise(torch.zeros(shape), clip=False, return_level=True)
    assert level.shape == shape[:-3]
    assert (level > 0).all()
    assert_levels(compute_rms(noise), level)


def test_noise_rms_equals_sigma_on_large_image(kernel):
    side_length = 300 if kernel.interpreted else 2500
    assert_levels(
        compute_rms(
            decoupled_noise(torch.zeros(3, side_length, side_length), 0.3, "fixed", clip=False)
        ),
        0.3,
    )


@pytest.mark.parametrize("norm", NORMS)
def test_returned_level_is_exact_for_every_distribution(norm):
    noise, level = decoupled_noise(
        torch.zeros(2, 1, 8, 8), 0.2, norm, clip=False, return_level=True
    )
    assert_levels(compute_rms(noise), level)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_float_tensor_preserves_dtype(dtype, kernel):
    image = torch.full((3, 32, 32), 0.5, dtype=dtype)
    output = decoupled_noise(image, np.float64(0.1), "fixed")
    assert output.dtype == dtype
    # Triton's interpreter truncates when it converts to bfloat16, whereas a GPU rounds.
    assert_levels(
        compute_rms(output.double() - 0.5), 0.1, rtol=1e-2 if kernel.interpreted else 1e-3
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4"])
def test_float_array_preserves_dtype(dtype):
    output = decoupled_noise(np.full((16, 16, 3), 0.5, dtype), np.float64(0.1), "fixed")
    assert output.dtype == dtype
    assert_levels(compute_rms(output.astype(float) - 0.5), 0.1, rtol=3e-3)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint32", "uint64"])
def test_other_integer_dtypes_scale_by_value_range_and_saturate(dtype):
    output = decoupled_noise(np.full((64, 64), 50, dtype), 0.1, "fixed", value_range=(0, 100))
    assert output.dtype == dtype
    assert output.astype(float).std() == pytest.approx(10, rel=0.01)
    info = np.iinfo(dtype)
    for bound in (info.min, info.max):
        image = np.full((16, 16), bound, dtype)
        output = decoupled_noise(image, 0.01, "fixed", value_range=(info.min, info.max), clip=False)
        assert 0 < np.abs(output.astype(float) - bound).max() < 0.06 * (info.max - info.min)


def test_uint8_noise_is_symmetric():
    output = decoupled_noise(torch.full((3, 64, 64), 128, dtype=torch.uint8), 10 / 255, "fixed")
    assert abs(int((output > 128).sum()) - int((output < 128).sum())) < 5 * output.numel() ** 0.5


@pytest.mark.parametrize("clip", ["auto", True, False])
def test_uint8_saturates_without_overflow(clip):
    image = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 32, 32)
    from_min, from_max = decoupled_noise(image, 5 / 255, "fixed", clip=clip)
    assert 0 < from_min.max() <= 40
    assert 215 <= from_max.min() < 255


def test_integers_round_to_nearest():
    output = decoupled_noise(np.full((256, 256, 3), 128, np.uint8), 2 / 255, "fixed")
    assert output.var() == pytest.approx(4 + 1 / 12, abs=0.015)
    assert output.mean() == pytest.approx(128, abs=0.025)


@pytest.mark.parametrize(
    ("value_range", "expected_std"), [((0, 65535), 655.35), ((0, 4095), 40.95)]
)
def test_uint16_noise_scales_with_value_range(value_range, expected_std):
    image = np.full((64, 64, 4), 2000, np.uint16)
    output = decoupled_noise(image, 0.01, "fixed", value_range=value_range)
    assert output.std() == pytest.approx(expected_std, rel=0.005)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_bounds_are_rounded_to_image_dtype(dtype):
    image = torch.tensor([-0.3, 0.1], dtype=dtype).repeat(16, 8)
    output = decoupled_noise(image, 0.3, "fixed", value_range=(-0.3, 0.1))
    assert (output.min(), output.max()) == (image.min(), image.max())


def test_half_precision_does_not_overflow():
    image = torch.full((16, 16), 65504, dtype=torch.float16)
    assert decoupled_noise(image, 1000, "fixed", clip=False).isfinite().all()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("clip", ["auto", True])
def test_nonfinite_values_are_preserved(dtype, clip):
    image = torch.zeros(3, 8, 8, dtype=dtype)
    image[0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    output = decoupled_noise(image, 0.2, "fixed", clip=clip)
    assert have_same_bits(output[0, 0, :3], image[0, 0, :3])
    finite_values = output.flatten()[3:]
    assert finite_values.min() == 0
    assert 0 < finite_values.max() <= 1


def test_bernoulli_draw_and_level_are_per_sample():
    image = torch.zeros(64, 3, 8, 8)
    output, level = decoupled_noise(image, p=0.5, clip=False, return_level=True)
    is_selected = level > 0
    assert 14 <= is_selected.sum() <= 50  # false positive rate: 2e-6
    assert len(level[is_selected].unique()) == is_selected.sum()
    assert have_same_bits(output[~is_selected], image[~is_selected])
    assert_levels(compute_rms(output), level)


@pytest.mark.parametrize("options", [{"p": 0}, {"sigma": 0}])
def test_skipped_sample_is_bitwise_copy(options):
    image = torch.tensor([-0.0, 7.0, math.nan, 1e-42]).view(1, 2, 2)
    output, level = decoupled_noise(image, clip=True, return_level=True, **options)
    assert have_same_bits(output, image)
    assert output.data_ptr() != image.data_ptr()
    assert level == 0


@pytest.mark.parametrize("make_array", [torch.tensor, np.array])
def test_per_sample_sigma_sets_each_level(make_array):
    sigma = [[0.0, 0.1], [0.2, 3.0]]
    output, level = decoupled_noise(
        make_array(np.zeros((2, 2, 4, 4, 4), "f4")),
        make_array(sigma),
        "fixed",
        clip=False,
        return_level=True,
    )
    assert type(level) is type(output)
    assert_levels(torch.as_tensor(level), sigma)
    assert_levels(compute_rms(output), sigma)


TENSOR_VIEWS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "crop": lambda x: x[..., 1:6, 2:9],
    "crop of channels last": lambda x: x.contiguous(memory_format=torch.channels_last)[..., 1:6, :],
    "step": lambda x: x[..., ::2],
    "transposed": lambda x: x.mT,
    "batch axis not outermost": lambda x: x.transpose(0, 1),
    "expanded": lambda x: x[:1, :1].expand(2, 3, -1, -1),
    "one image, channels last": lambda x: x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1),
}


@pytest.mark.parametrize("view", TENSOR_VIEWS.values(), ids=TENSOR_VIEWS)
def test_strided_tensor_gets_exact_level_and_preserves_layout(view, kernel):
    image = view(torch.rand(2, 3, 8, 10))
    original = image.clone()
    output, level = decoupled_noise(image, 0.3, "chi", clip=False, seed=3, return_level=True)
    assert torch.equal(image, original)
    assert output.stride() == torch.empty_like(image).stride()
    assert_levels(compute_rms(output - image), level)
    if kernel.name in ("numba", "torch"):
        assert torch.equal(
            output, decoupled_noise(image.contiguous(), 0.3, "chi", clip=False, seed=3)
        )


ARRAY_VIEWS = {
    "contiguous": lambda x: x,
    "BGR": lambda x: x[..., ::-1],
    "flipped crop": lambda x: x[:, :0:-1, 2:],
    "Fortran": np.asfortranarray,
    "planar": lambda x: np.moveaxis(np.moveaxis(x, -1, 1).copy(), 1, -1),
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "unaligned": lambda x: np.frombuffer(b"0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("view", ARRAY_VIEWS.values(), ids=ARRAY_VIEWS)
def test_read_only_strided_array_gets_exact_level_and_preserves_layout(view):
    image = view(torch.rand(2, 8, 10, 3).numpy())
    image.setflags(write=False)
    output, level = decoupled_noise(image, 0.3, "chi", clip=False, return_level=True)
    assert output.flags.writeable
    assert output.strides == np.empty_like(image).strides
    assert_levels(compute_rms(output - image), level)


@pytest.mark.parametrize("channel_count", [2, 3, 4, 7, 35])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("monochrome", [False, True])
def test_only_selected_channels_get_noise(channel_count, interleaved, monochrome):
    selected = sorted({0, channel_count - 1}) if channel_count > 2 else [1]
    image = torch.full((channel_count, 40, 41), 70.0)  # unselected channels may be out of range
    image[selected] = 0
    if interleaved:
        image = image.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    options = {
        "channels": [c - channel_count for c in selected],
        "monochrome": monochrome,
        "seed": 1,
    }
    options["channel_axis"] = -3
    unclipped = decoupled_noise(image, 0.1, "fixed", clip=False, **options)
    assert_levels(compute_rms(unclipped[selected]), 0.1)
    assert torch.equal(unclipped[selected[0]], unclipped[selected[-1]]) == (
        monochrome or channel_count == 2
    )
    expected = image.clone()
    expected[selected] = unclipped[selected].clamp(0, 1)
    assert torch.equal(decoupled_noise(image, 0.1, "fixed", **options), expected)


def test_monochrome_video_has_one_noise_field_per_frame():
    video = tv_tensors.Video(torch.zeros(2, 3, 8, 8))
    output = decoupled_noise(video, 0.1, "fixed", monochrome=True, clip=False)
    assert torch.equal(output, output[:, :1].expand_as(output))
    assert not torch.equal(output[0], output[1])
    assert_levels(compute_rms(output, 4), 0.1)


@pytest.mark.parametrize(
    ("image", "sample_ndim", "expected_ndim"),
    [
        (torch.zeros(5, 6), None, 2),
        (np.zeros((5, 6), "f4"), None, 2),
        (torch.zeros(3, 20), 1, 1),
        (np.zeros((2, 2, 20), "f4"), 1, 1),
        (torch.zeros(2, 3, 2, 4, 4), 4, 4),
        (np.zeros((2, 3, 4, 4, 2), "f4"), 4, 4),
        (tv_tensors.Image(torch.zeros(2, 3, 4, 4)), None, 3),
        (tv_tensors.Video(torch.zeros(2, 3, 2, 4, 4)), None, 4),
        (tv_tensors.Video(torch.zeros(3, 2, 4, 4)), 3, 3),
    ],
)
def test_sample_axes_follow_input_type_and_sample_ndim(image, sample_ndim, expected_ndim):
    output, level = decoupled_noise(image, clip=False, sample_ndim=sample_ndim, return_level=True)
    assert type(output) is type(image)
    assert level.shape == image.shape[:-expected_ndim]
    assert_levels(compute_rms(output, expected_ndim), level)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "I;16", "I;16B", "F"])
def test_pil_image_gets_noise_and_preserves_metadata_and_alpha(mode):
    fill_value = {"F": 0.5, "I;16": 30000, "I;16B": 30000}.get(mode, 128)
    band_count = PIL.Image.getmodebands(mode)
    image = PIL.Image.new(
        mode, (30, 20), fill_value if band_count == 1 else (fill_value,) * band_count
    )
    image.info["dpi"] = (300, 300)
    value_range = (0, 65535) if mode.startswith("I") else None
    output, level = decoupled_noise(
        image, 0.05, "fixed", value_range=value_range, return_level=True
    )
    assert (output.mode, output.size, output.info, level.shape) == (
        mode,
        image.size,
        image.info,
        (),
    )
    noise = np.atleast_3d(np.asarray(output, float) - fill_value)
    if mode.endswith("A"):
        assert not noise[..., -1].any()
        noise = noise[..., :-1]
    range_max = {0.5: 1, 30000: 65535, 128: 255}[fill_value]
    assert_levels(compute_rms(noise) / range_max, 0.05, rtol=0.01)


def test_global_seed_makes_output_reproducible():
    def sample_sequence():
        torch.manual_seed(7)
        return torch.stack([decoupled_noise(torch.full((4, 4), 0.5)) for _ in range(2)])

    first = sample_sequence()
    assert torch.equal(first, sample_sequence())
    assert not torch.equal(first[0], first[1])


def test_explicit_seed_uses_all_64_bits_and_not_global_rng():
    image, state = torch.zeros(4, 4), torch.get_rng_state()
    seeds = [0, 1, 2**31, 2**32, 2**32 + 1, 2**47, 2**63, 2**64 - 1]
    fields = [decoupled_noise(image, clip=False, seed=seed) for seed in seeds]
    assert len(torch.stack(fields).unique(dim=0)) == len(seeds)
    assert torch.equal(fields[-1], decoupled_noise(image, clip=False, seed=np.uint64(seeds[-1])))
    assert torch.equal(state, torch.get_rng_state())
