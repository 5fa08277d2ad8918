"""Invalid input raises an error that names the argument and the fix."""

import math

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import tv_tensors

import normaug
from normaug import decoupled_noise

INVALID_ARGUMENTS = [
    ({"sigma": -0.1}, r"sigma .* not negative, got -0.1\. Use"),
    ({"sigma": math.nan}, "sigma must be finite"),
    ({"sigma": math.inf}, "sigma must be finite"),
    ({"sigma": (0.1, 0.2)}, "sigma=.* already varies the level.* norm='chi'.* sigma=0.153"),
    ({"sigma": (0.2, 0.1), "norm": "chi"}, "sigma=.* low <= high"),
    ({"sigma": (-0.1, 0.1), "norm": "chi"}, "sigma must be finite"),
    ({"sigma": (0.1, 0.2, 0.3)}, "sigma must be one number, or a pair"),
    ({"sigma": "0.1"}, "sigma must be one number"),
    ({"p": 1.5}, r"p must be a probability in \[0, 1\], got 1.5\. Use"),
    ({"p": -0.1}, "p must be"),
    ({"p": math.nan}, "p must be"),
    (
        {"norm": "gaussian"},
        "norm .* got 'gaussian'. Use one of max_entropy.* 'chi' is Gaussian noise",
    ),
    ({"norm": (1, 2, 3)}, "norm must name a distribution"),
    ({"norm": (0.5, -1)}, "norm=.* finite variance. Use"),
    ({"norm": (1, 0)}, "finite variance"),
    ({"norm": (0, 2)}, "finite variance"),
    ({"norm": (1e-320, 1)}, "norm=.* too extreme"),
    ({"norm": (1e300, 1)}, "too extreme"),
    ({"norm": (1, 1e-300)}, "too extreme"),
    ({"norm": (1e-9, 1)}, "norm=.* one sample in a million"),
    ({"norm": (1, 0.01)}, "one sample in a million"),
    ({"mean": (0.1, 0.2)}, "mean must be one finite number.*normalized"),
    ({"mean": math.nan}, "mean must be"),
    ({"grain": 0.5}, "grain must be .* 1 or more, got 0.5. Use"),
    ({"grain": math.inf}, "grain must be"),
    ({"value_range": "auto"}, "value_range must be .* 'own'"),
    ({"value_range": ((0, 0), (1, 1, 1))}, "value_range must be .* every channel"),
    ({"value_range": ((0, 2), (1, 1))}, "min < max"),
    ({"clip": (0, 1)}, "clip must be .* value_range"),
    ({"value_range": (255, 0)}, r"value_range .* min < max, got \(255, 0\)\. Use"),
    ({"value_range": 255}, "value_range must be two"),
    ({"value_range": (0, math.inf)}, "value_range must be two finite"),
    ({"channels": []}, "channels must be .* Use"),
    ({"channels": 3}, "channels must be a sequence"),
    ({"channels": [True, False]}, "channels must be"),
    ({"monochrome": "no"}, "monochrome must be True or False"),
    ({"monochrome": 40}, r"monochrome must be .* probability in \[0, 1\], got 40\. Use"),
    ({"noise_type": "poisson"}, "noise_type must be one of additive, shot.* 'shot' for Poisson"),
    ({"noise_type": ()}, "noise_type must be"),
    ({"noise_type": ("shot", None)}, "noise_type must be"),
    ({"read_noise": 0.1}, "read_noise=0.1 .* Pass noise_type='shot'"),
    ({"read_noise": -1, "noise_type": "shot"}, "read_noise must be .* 0 or more"),
    ({"var_limit": (10, 50)}, "var_limit"),
    ({"sigam": 0.1}, "sigam"),
]


def make_albumentations_transform(**arguments):
    return pytest.importorskip("normaug.albumentations").DecoupledNoise(**arguments)


def call_function(**arguments):
    return decoupled_noise(torch.zeros(3, 4, 4), **arguments)


@pytest.mark.parametrize(
    "interface", [normaug.DecoupledNoise, make_albumentations_transform, call_function]
)
@pytest.mark.parametrize(("arguments", "message"), INVALID_ARGUMENTS)
def test_invalid_argument_raises_with_its_name_and_fix(interface, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        interface(**arguments)


UINT8_IMAGE, BATCH = torch.zeros(3, 4, 4, dtype=torch.uint8), torch.zeros(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("image", "arguments", "message"),
    [
        (UINT8_IMAGE, {"sigma": 25}, "sigma=25 / 255"),
        (UINT8_IMAGE[None], {"sigma": np.array([25])}, "sigma=25 / 255"),
        (
            UINT8_IMAGE.clone().requires_grad_(False),
            {"value_range": (300, 400)},
            "value_range=.* uint8",
        ),
        (UINT8_IMAGE.short(), {}, "value_range has no default for int16.* Pass"),
        (UINT8_IMAGE.bool(), {}, "image .* bool. Convert"),
        (np.zeros((4, 4), complex), {}, "image .* complex128. Convert"),
        (BATCH, {"sigma": torch.ones(3)}, r"sigma .* got shape \(3,\).*\(2,\)"),
        (BATCH, {"sigma": torch.ones(4, 4)}, "one value per sample.* use 4 axes"),
        (BATCH, {"sigma": torch.ones(2, 2, 4, 4)}, "sigma has shape .* does not broadcast"),
        (BATCH, {"sigma": -torch.ones(1, 1, 4, 4)}, "sigma must be finite and not negative"),
        (BATCH.expand(2, -1, -1, -1, -1), {"sigma": torch.ones(2)}, "one value per sample"),
        (BATCH, {"seed": torch.arange(3)}, "seed must have one value per sample"),
        (BATCH, {"seed": torch.ones(2)}, "seed must hold integers"),
        (BATCH, {"seed": np.ones(2)}, "seed must hold integers"),
        (BATCH, {"sigma": 25}, "sigma=25 / 255.* clip=False"),
        (BATCH, {"sigma": 25, "clip": True}, "sigma=25 / 255"),
        (BATCH, {"sigma": (5, 25), "norm": "chi"}, "sigma=25 / 255"),
        (BATCH, {"sigma": torch.tensor([0.1, 25])}, "sigma=25 / 255"),
        (BATCH, {"sigma": 25, "value_range": (0, 4095)}, "sigma=25 / 4095"),
        (BATCH, {"mean": -10}, "mean=-10 / 255"),
        (BATCH.clone().requires_grad_(), {"sigma": 25}, "sigma=25 / 255"),
        (UINT8_IMAGE, {"sigma": 25, "clip": False}, "sigma=25 / 255"),
        (np.ma.zeros((4, 4), np.uint8), {"sigma": 25, "clip": False}, "sigma=25 / 255"),
        (np.ma.zeros((4, 4), np.uint8), {"sigma": np.array(25), "clip": False}, "sigma=25 / 255"),
        (np.ma.zeros((4, 4), np.uint8), {"mean": 25, "clip": False}, "mean=25 / 255"),
        (UINT8_IMAGE, {"value_range": (0, 1)}, "range for floats, but the image is uint8"),
        (UINT8_IMAGE, {"value_range": normaug.normalized(0.45, 0.22)}, "range for floats"),
        (np.zeros((4, 4), np.uint16), {}, r"no default for uint16.*\(0, 4095\)"),
        (PIL.Image.new("I;16", (4, 4)), {}, "no default for uint16"),
        (np.zeros((3, 64, 64)), {"channels": (0, 1, 2)}, "channel_axis=-3"),
        (np.zeros((2, 13, 64, 80)), {"monochrome": True}, "channel_axis=-3"),
        (np.zeros((3, 64, 64)), {"grain": 2}, "channel_axis=-3"),
        (np.zeros((3, 8, 8)), {"value_range": (0, (1, 2, 3))}, "channel_axis=-3"),
        (torch.zeros(64, 64, 3), {"monochrome": True}, "channel_axis=-1"),
        (torch.zeros(2, 16, 16, 16), {"channels": [0], "sample_ndim": 4}, "channel_axis=-4"),
        (BATCH, {"channel_axis": 1}, "channel_axis must be a negative"),
        (BATCH, {"channel_axis": -4, "sample_ndim": 3}, "channel_axis=-4 lies outside"),
        (BATCH, {"channel_axis": -5}, "at least 5 axes"),
        (BATCH, {"value_range": ((0, 0), (1, 2))}, "for 2 channels, but the image has 3"),
        (BATCH, {"grain": 2, "sample_ndim": 1}, "grain=2.0 does not fit.* vectors"),
        (BATCH, {"grain": (2, 2, 2)}, "channel_axis=-4"),
        (BATCH, {"sigma": torch.tensor([0.1, -1])}, "sigma must be finite and not negative"),
        (BATCH, {"sigma": np.array([0.1, math.nan])}, "sigma must be finite"),
        (BATCH, {"sigma": torch.ones(2, requires_grad=True)}, "sigma.detach"),
        (BATCH, {"channels": [3]}, "channels=.* out of range.* from 0 to 2"),
        (BATCH, {"channels": [0, -3]}, "twice"),
        (BATCH, {"monochrome": True, "sample_ndim": 1}, "need a channel axis"),
        (BATCH, {"sample_ndim": 5}, "at least 5 axes"),
        (BATCH, {"sample_ndim": 0}, "sample_ndim must be"),
        (BATCH, {"seed": -1}, "seed must be"),
        (BATCH, {"seed": 2**64}, "seed must be"),
        (torch.zeros(5), {}, "sample_ndim=1"),
        ([[0.0]], {}, "image must be a tensor"),
        (PIL.Image.new("P", (4, 4)), {}, r"mode P.*convert\('RGB'\)"),
        (PIL.Image.new("1", (4, 4)), {}, r"mode 1.*convert\('L'\)"),
        (PIL.Image.new("LAB", (4, 4)), {}, "mode LAB.*convert"),
    ],
)
def test_argument_that_conflicts_with_the_image_raises(image, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decoupled_noise(image, **arguments)


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 3, 0, 4), (2, 0, 4, 4), (0, 0)])
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_empty_image_returns_zero_levels(shape, zeros):
    output, level = decoupled_noise(zeros(shape), return_level=True)
    assert (output.shape, level.shape) == (shape, shape[:-3])
    assert not level.any()


def test_mask_is_returned_unchanged():
    mask = tv_tensors.Mask(torch.zeros(4, 4, dtype=torch.int64))
    assert decoupled_noise(mask) is mask


@pytest.mark.parametrize("shape", [(145, 145, 13), (2, 2, 3), (1, 64, 4)])
def test_unambiguous_channel_axis_is_accepted(shape):
    output = decoupled_noise(np.zeros(shape, "f4"), monochrome=True, clip=False)
    assert output.any()
    assert np.array_equal(output[..., 0], output[..., -1])


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [
        ((0.5, 0.5), (0.2, 0.2, 0.2), "as many of each"),
        (0.5, 0, "std > 0"),
        ((), (), "finite numbers"),
        ((123.7, 116.3, 103.5), 58, "Divide mean and std"),
    ],
)
def test_normalized_rejects_invalid_statistics(mean, std, message):
    with pytest.raises(ValueError, match=message):
        normaug.normalized(mean, std)


def test_normalized_accepts_tensors_and_numpy_scalars():
    mean = torch.tensor([0.5, 0.25]).view(2, 1, 1)
    assert normaug.normalized(mean, np.float32(0.25)) == ((-2, -1), (2, 3))


def test_the_error_for_a_large_sigma_tensor_is_short():
    with pytest.raises(TypeError, match="per sample or value") as error:
        normaug.DecoupledNoise(torch.rand(3, 32, 32))
    assert len(str(error.value)) < 300


def test_cached_options_follow_mutable_arguments_and_keep_types_apart():
    image, mean = torch.zeros(3, 4, 4), torch.tensor(0.25)
    assert decoupled_noise(image, 0, mean=mean).mean() == 0.25
    assert decoupled_noise(image, 0, mean=mean.fill_(0.5)).mean() == 0.5
    decoupled_noise(image, sample_ndim=1)
    with pytest.raises(ValueError, match="sample_ndim"):
        decoupled_noise(image, sample_ndim=True)
