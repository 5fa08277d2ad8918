"""Tests of the kornia augmentation, with kornia installed."""

import copy
import pickle

import pytest
import torch
from framework_cases import (
    ALL_OPTIONS,
    compute_levels,
    import_without_framework,
    make_random_image,
    parametrize_options,
    reimport_adapter,
)

K = pytest.importorskip("kornia.augmentation")

import normaug  # noqa: E402
from normaug.kornia import RandomDecoupledNoise  # noqa: E402


@parametrize_options({"clip": True})
@pytest.mark.parametrize("p", [1, 0.5])
def test_transform_matches_functional(options, p):
    batch, noise = (
        torch.from_numpy(make_random_image(12, 3, 8, 9)),
        RandomDecoupledNoise(p=p, **options),
    )
    params = noise.forward_parameters(batch.shape)
    apply_mask = params["batch_prob"].bool().view(-1, 1, 1, 1)
    assert apply_mask.any()
    assert apply_mask.all() == (p == 1)

    def compute_expected(**options):
        noisy = normaug.decoupled_noise(batch, **{"clip": False} | options, seed=params["seed"])
        return noisy.where(apply_mask, batch)

    assert torch.equal(noise(batch, params), compute_expected(**options))
    assert not torch.equal(noise(batch, params), compute_expected())


def test_each_image_has_independent_bernoulli_draw_and_level():
    noise = RandomDecoupledNoise()
    assert noise.p == 0.5
    noise.p = 0.3
    levels = compute_levels(noise(torch.zeros(500, 1, 4, 4)), 1)
    assert abs((levels > 0).sum() - 150) < 52  # false failure rate: 1e-6
    assert len(set(levels)) == (levels > 0).sum() + 1


@pytest.mark.parametrize("mean", [0, 0.1])
def test_skipped_image_is_not_clipped(mean):
    noise, batch = RandomDecoupledNoise(clip=True, mean=mean), torch.full((12, 1, 4, 4), 2.0)
    params = noise.forward_parameters(batch.shape)
    assert set(params["batch_prob"].tolist()) == {0, 1}
    assert torch.equal(noise(batch, params).amax((1, 2, 3)), 2 - params["batch_prob"])


def test_p_batch_zero_skips_whole_batch():
    noise = RandomDecoupledNoise(p=1)
    noise.p_batch = 0
    assert not noise(torch.zeros(2, 1, 4, 4)).any()


def test_transform_inputs_accepts_unbatched_image_and_parameter_overrides():
    noise, image = RandomDecoupledNoise(p=1), torch.zeros(3, 4, 4)
    params, other = (noise.forward_parameters((1, 3, 4, 4)) for _ in range(2))
    assert torch.equal(noise.transform_inputs(image, params, {}), noise(image, params))
    overridden = noise.transform_inputs(image[None], params, {}, seed=other["seed"])
    assert torch.equal(overridden, noise(image, other))


def test_default_is_input_units_without_clipping():
    batch = torch.full((2, 3, 8, 8), 250.0)
    assert compute_levels(RandomDecoupledNoise(20, "fixed", p=1)(batch) - 250, 1) == pytest.approx(
        20, 1e-4
    )


def test_input_is_channels_first_for_any_shape():
    output = RandomDecoupledNoise(p=1, monochrome=True)(torch.zeros(1, 12, 40, 2))
    assert output.any()
    assert torch.equal(output.amax(1), output.amin(1))


@pytest.mark.parametrize("shape", [(8, 8), (3, 8, 8), (2, 3, 8, 8), (0, 3, 8, 8)])
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_output_shape_and_dtype_match_kornia_gaussian_noise(shape, keepdim, dtype):
    image = torch.zeros(shape, dtype=dtype)
    actual, expected = (
        transform_class(keepdim=keepdim)(image)
        for transform_class in (RandomDecoupledNoise, K.RandomGaussianNoise)
    )
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def test_integer_input_raises():
    with pytest.raises(TypeError, match="uint8"):
        RandomDecoupledNoise()(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))


def test_torch_seed_determines_noise():
    def apply_with_seed(seed):
        torch.manual_seed(seed)
        return RandomDecoupledNoise(p=1)(torch.zeros(2, 1, 4, 4))

    assert torch.equal(apply_with_seed(7), apply_with_seed(7))
    assert not torch.equal(apply_with_seed(7), apply_with_seed(8))


@pytest.mark.parametrize(
    "make_transform",
    [
        lambda: RandomDecoupledNoise(same_on_batch=True),
        lambda: K.AugmentationSequential(RandomDecoupledNoise(), same_on_batch=True),
    ],
)
def test_same_on_batch_uses_one_bernoulli_draw_and_noise_field(make_transform):
    noise = make_transform()
    results = torch.stack([noise(torch.zeros(4, 1, 4, 4)) for _ in range(12)])
    assert {bool(output.any()) for output in results} == {False, True}
    assert torch.equal(results.amax(1), results.amin(1))


def test_container_replays_and_inverts_without_changing_labels():
    augment = K.AugmentationSequential(
        RandomDecoupledNoise(0.1, "fixed"),
        K.RandomHorizontalFlip(p=1),
        data_keys=["input", "mask", "bbox_xyxy_index", "keypoints"],
    )
    boxes, points = torch.tensor([[[1.0, 2, 4, 6]]] * 12), torch.tensor([[[1.0, 2]]] * 12)
    batch, *labels = torch.rand(12, 3, 8, 8), torch.rand(12, 1, 8, 8).round(), boxes, points
    params = augment.forward_parameters(batch.shape)
    output = augment(batch, *labels, params=params)
    assert torch.equal(augment(batch, *labels, params=params)[0], output[0])

    restored, *restored_labels = augment.inverse(*output, params=params)
    assert all(map(torch.equal, restored_labels, labels))
    assert set(compute_levels(restored - batch, 1).round(4)) == {0, 0.1}  # inverse keeps the noise


@pytest.mark.parametrize("same_on_frame", [False, True])
@pytest.mark.parametrize("data_format", ["BTCHW", "BCTHW"])
def test_video_sequential_respects_same_on_frame(same_on_frame, data_format):
    augment = K.VideoSequential(
        RandomDecoupledNoise(p=1), data_format=data_format, same_on_frame=same_on_frame
    )
    videos = augment(torch.zeros(2, 3, 3, 4, 4)).movedim(data_format.index("T"), 1)
    assert [len(video.unique(dim=0)) for video in videos] == [1 if same_on_frame else 3] * 2
    assert not torch.equal(*videos)


def test_gradient_is_identity_for_selected_and_skipped_images():
    batch = torch.rand(12, 1, 4, 4, requires_grad=True)
    RandomDecoupledNoise()(batch).sum().backward()
    assert torch.equal(batch.grad, torch.ones_like(batch))


def test_transform_compiles_to_one_graph():
    noise = RandomDecoupledNoise(0.1, "fixed", grain=2)
    compiled = torch.compile(noise, fullgraph=True, backend="aot_eager")
    first, second = (compiled(torch.zeros(12, 1, 4, 4)) for _ in range(2))
    assert set(compute_levels(first, 1).round(4)) == {0, 0.1}
    assert not torch.equal(first, second)


@pytest.mark.parametrize("restore", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_preserves_all_arguments(restore):
    arguments = {**ALL_OPTIONS, "p": 0.9, "same_on_batch": True, "keepdim": True}
    original, batch = RandomDecoupledNoise(**arguments), torch.zeros(2, 3, 8, 8)
    params = original.forward_parameters(batch.shape)
    noisy = original(batch, params)
    restored = restore(original)
    assert {name: getattr(restored, name) for name in arguments} == arguments
    assert torch.equal(restored(batch, params), noisy)
    assert not restored.state_dict()


def test_repr_lists_main_and_non_default_arguments():
    assert repr(RandomDecoupledNoise(grain=2)) == (
        "RandomDecoupledNoise(sigma=0.1, norm='max_entropy', same_on_batch=False, p=0.5, grain=2.0)"
    )


def test_unsupported_version_raises_on_import(monkeypatch):
    monkeypatch.setattr("kornia.__version__", "0.8.2")
    with pytest.raises(ImportError, match=r"supports kornia 0\.9.* found 0\.8\.2"):
        reimport_adapter("kornia")


def test_missing_framework_raises_with_install_hint():
    with pytest.raises(ModuleNotFoundError, match="pip install kornia"):
        import_without_framework("kornia")
