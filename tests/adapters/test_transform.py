"""Tests of `normaug.DecoupledNoise` as a torchvision transform and an `nn.Module`."""

import copy
import inspect
import pickle

import PIL.Image
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from normaug import DecoupledNoise, decoupled_noise
from normaug.core import layout
from normaug.core import options as core_options
from normaug.kernels.interface import CallParameters

ALL_ARGUMENTS = {
    "sigma": 0.2,
    "norm": (1.5, 3.0),
    "p": 0.9,
    "clip": True,
    "value_range": (-1.0, 1.0),
    "channels": (0, 2),
    "monochrome": 0.5,
    "sample_ndim": 4,
    "mean": 0.05,
    "grain": 2.0,
    "channel_axis": -3,
    "noise_type": ("additive", "shot"),
    "read_noise": 0.2,
    "keys": (0,),
    "train_only": True,
    "return_level": True,
}


@pytest.fixture
def noise():
    return DecoupledNoise(0.05, "fixed")


def make_gray_image(*shape):
    return torch.full(shape, 0.5)


def compute_level(image):
    return float((torch.as_tensor(image) - 0.5).square().mean().sqrt())


def test_transform_runs_before_or_after_to_tensor_in_v1_pipeline(noise):
    pil_image = PIL.Image.new("RGB", (32, 32), (128, 128, 128))
    for transform_list in ([noise, transforms.ToTensor()], [transforms.ToTensor(), noise]):
        assert compute_level(transforms.Compose(transform_list)(pil_image)) == pytest.approx(
            0.05, rel=0.01
        )


@pytest.mark.parametrize(
    "make_container", [v2.Compose, lambda transform_list: nn.Sequential(*transform_list).eval()]
)
def test_transform_runs_in_compose_and_sequential(noise, make_container):
    assert compute_level(make_container([noise])(make_gray_image(2, 3, 8, 8))) == pytest.approx(
        0.05, rel=1e-4
    )


def test_transform_runs_in_kornia_container(noise):
    augmentation = pytest.importorskip("kornia.augmentation")
    pipeline = augmentation.AugmentationSequential(
        augmentation.RandomHorizontalFlip(), noise, data_keys=["input", "mask"]
    )
    image, mask = pipeline(make_gray_image(2, 3, 8, 8), torch.ones(2, 1, 8, 8))
    assert compute_level(image) == pytest.approx(0.05, rel=1e-4)
    assert (mask == 1).all()


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # from inside make_dual
def test_forward_mode_gradient_raises(noise):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        noise(forward_ad.make_dual(make_gray_image(3, 8, 8), make_gray_image(3, 8, 8)))


def test_sigma_in_uint8_units_raises():
    with pytest.raises(ValueError, match="25 / 255"):
        DecoupledNoise(25)(torch.zeros(3, 8, 8, dtype=torch.uint8))


def test_sigma_assignment_takes_effect(noise):
    noise.sigma = 0.01
    assert compute_level(noise(make_gray_image(3, 8, 8))) == pytest.approx(0.01, rel=1e-4)


def test_tensor_subclass_is_preserved(noise):
    class Scan(torch.Tensor):
        pass

    assert type(noise(make_gray_image(3, 8, 8).as_subclass(Scan))) is Scan


def test_fallback_kernel_does_not_synchronize():
    # Meta tensors have no values, so a device synchronization would raise.
    noise = DecoupledNoise(p=0.5, channels=[0, 2])
    output = noise(torch.empty(4, 3, 8, 8, dtype=torch.uint8, device="meta"))
    assert (output.device.type, output.shape, output.dtype) == ("meta", (4, 3, 8, 8), torch.uint8)


def test_repr_lists_main_and_non_default_arguments():
    assert repr(DecoupledNoise()) == "DecoupledNoise(sigma=0.1, norm='max_entropy', p=1.0)"
    arguments = ", ".join(f"{name}={value!r}" for name, value in ALL_ARGUMENTS.items())
    assert repr(DecoupledNoise(**ALL_ARGUMENTS)) == f"DecoupledNoise({arguments})"


@pytest.mark.parametrize(
    "restore", [copy.copy, copy.deepcopy, lambda noise: pickle.loads(pickle.dumps(noise))]
)
def test_copy_preserves_arguments_independently_of_original(restore):
    original, outputs = DecoupledNoise(**ALL_ARGUMENTS), []
    restored = restore(original)
    for noise in (original, restored):
        torch.manual_seed(7)
        outputs.append(noise(make_gray_image(4, 2, 3, 4, 4)))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)
    original.sigma, original.p, original.mean = 0.01, 0.02, 0.03
    assert {name: getattr(restored, name) for name in ALL_ARGUMENTS} == ALL_ARGUMENTS
    assert restored.state_dict() == {}


OPTION_CASES = [
    {"sigma": 0.3},
    {"sigma": (0.2, 0.4), "norm": "chi"},
    {"norm": "gamma_distance"},
    {"p": 0.5},
    {"clip": False},
    {"value_range": (-2, 2)},
    {"channels": (1,)},
    {"monochrome": True},
    {"sample_ndim": 4},
    {"mean": 0.1},
    {"grain": 2},
    {"channel_axis": -4},
    {"read_noise": 0.5, "noise_type": "shot"},
]


@pytest.mark.parametrize("options", OPTION_CASES, ids=str)
def test_transform_matches_functional(options):
    batch, assigned_transform = torch.rand(8, 3, 4, 4, 4), DecoupledNoise()
    for name, value in reversed(options.items()):
        setattr(assigned_transform, name, value)
    outputs = []
    for call in (
        *(DecoupledNoise(), DecoupledNoise(**options), assigned_transform),
        lambda image: decoupled_noise(image, **options),
    ):
        torch.manual_seed(1)
        outputs.append(call(batch))
    assert [torch.equal(output, outputs[-1]) for output in outputs] == [False, True, True, True]


def test_signatures_and_cases_cover_all_options():
    options = {"sigma", "p", *core_options.NAMES}
    assert options == {name for case in OPTION_CASES for name in case}
    assert options <= inspect.signature(decoupled_noise).parameters.keys()
    assert inspect.signature(DecoupledNoise).parameters.keys() == ALL_ARGUMENTS.keys() >= options


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sigma", -1),
        ("p", 2),
        ("norm", "max_entropy"),
        ("grain", 0),
        ("keys", ()),
        ("train_only", 1),
    ],
)
def test_invalid_assignment_raises_and_changes_nothing(name, value):
    noise = DecoupledNoise((0.1, 0.2), "chi")
    before = repr(noise)
    with pytest.raises((TypeError, ValueError), match=name):
        setattr(noise, name, value)
    assert repr(noise) == before


def test_train_only_disables_noise_in_eval_mode():
    model, image = (
        nn.Sequential(DecoupledNoise(0.05, "fixed", train_only=True)),
        make_gray_image(2, 3, 8, 8),
    )
    assert compute_level(model(image)) == pytest.approx(0.05, rel=1e-4)
    assert model.eval()(image) is image
    model[0].return_level = True
    for sample, shape in ((image, (2,)), (tv_tensors.Video(image), ()), (image.numpy(), (2,))):
        output, levels = model(sample)
        assert output is sample
        assert (levels.shape, bool(levels.any())) == (shape, False)
    model[0].channel_axis = -4
    assert model(PIL.Image.new("RGB", (4, 4)))[1] == 0


def test_return_level_matches_measured_level():
    noise, image = DecoupledNoise(0.05, return_level=True), make_gray_image(3, 8, 8)
    (output, label), level = noise(image, 7)
    assert (compute_level(output), label) == (pytest.approx(float(level), rel=1e-3), 7)
    noise.keys = ("right", "left")
    output, levels = noise({"left": image, "right": image})
    assert [compute_level(output["right"]), compute_level(output["left"])] == pytest.approx(
        list(map(float, levels)), rel=1e-3
    )


@pytest.mark.parametrize("extra_inputs", [(), (7,)])
def test_subclass_can_override_torchvision_hooks(extra_inputs):
    class RescalingNoise(DecoupledNoise):
        def check_inputs(self, flat_inputs):
            self.input_count = len(flat_inputs)

        def make_params(self, flat_inputs):
            return {"factor": 1 / flat_inputs[0].max()}

        def transform(self, inpt, params):
            return super().transform(inpt * params["factor"] / 2, params)

    noise = RescalingNoise(0.05, "fixed")
    output = noise(8 * make_gray_image(3, 8, 8), *extra_inputs)
    assert compute_level(output[0] if extra_inputs else output) == pytest.approx(0.05, rel=1e-4)
    assert noise.input_count == 1


def test_hasattr_is_false_for_missing_attributes(noise):
    assert not hasattr(noise, "available_keys")
    assert not hasattr(noise, "anything")


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("dtype", "image_size"), [(torch.float32, 8), (torch.bfloat16, 8), (torch.float32, 600)]
)
def test_output_supports_in_place_operations(memory_format, dtype, image_size):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), DecoupledNoise(), nn.ReLU(inplace=True)).to(dtype)
    nn.init.ones_(model[0].bias)
    model(
        torch.rand(1, 3, image_size, image_size, dtype=dtype).to(memory_format=memory_format)
    ).sum().backward()
    assert model[0].weight.grad.any()


def test_tensor_parameters_on_other_device_do_not_synchronize(monkeypatch):
    monkeypatch.setattr(torch, "_assert_async", None)  # which some devices lack
    image, seed = torch.empty(4, 3, 8, 8, device="meta"), torch.empty((), device="meta").long()
    parameters = CallParameters(
        torch.empty(3, device="meta"), seed, torch.ones(4), return_levels=True
    )
    assert layout.add_noise_to_tensor(
        image, core_options.Options(grain=2), parameters
    ).levels.is_meta


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_same_noise(reentrant):
    noise = DecoupledNoise(0.5, "fixed", clip=False)
    for _ in range(12):
        image = torch.zeros(3, 4, 4, requires_grad=True)
        output = checkpoint(lambda x: noise(x).exp(), image, use_reentrant=reentrant)
        output.sum().backward()
        torch.testing.assert_close(image.grad, output)


def test_negative_bit_is_respected(noise):
    image = torch.complex(make_gray_image(3, 8, 8), -make_gray_image(3, 8, 8)).conj().imag
    assert image.is_neg()
    assert compute_level(noise(image)) == pytest.approx(0.05, rel=1e-4)


def test_make_fx_records_noise(noise):
    traced = make_fx(lambda image: noise(image))(torch.zeros(3, 8, 8))
    assert compute_level(traced(make_gray_image(3, 8, 8))) == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize("image", [make_gray_image(3, 8, 8), make_gray_image(3, 8, 8).mT])
def test_tensor_without_storage_raises(noise, image):
    with pytest.raises((TypeError, RuntimeError), match=r"torch\.func|storage"):
        torch.func.functionalize(lambda image: noise(image))(image)
