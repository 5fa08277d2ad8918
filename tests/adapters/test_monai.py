"""Tests of the MONAI transforms, with MONAI installed."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from framework_cases import (
    ALL_OPTIONS,
    compute_levels,
    compute_neighbor_correlation,
    import_without_framework,
    make_random_image,
    parametrize_options,
)

monai = pytest.importorskip("monai")

from monai.data import CacheDataset, MetaTensor  # noqa: E402
from monai.transforms import Compose, Flipd, Invertd, Lambdad  # noqa: E402

import normaug  # noqa: E402
from normaug.monai import RandDecoupledNoise, RandDecoupledNoised  # noqa: E402


class ArrayForm:
    make_transform = RandDecoupledNoise

    @staticmethod
    def apply_transform(transform, image):
        return transform(image)


class DictionaryForm:
    @staticmethod
    def make_transform(*arguments, **options):
        return RandDecoupledNoised("image", *arguments, **options)

    @staticmethod
    def apply_transform(transform, image):
        return transform({"image": image})["image"]


@pytest.fixture(params=[ArrayForm, DictionaryForm])
def form(request):
    return request.param


def collect_outputs(form, transform, call_count=3):
    return np.stack(
        [form.apply_transform(transform, torch.zeros(3, 4, 4)) for _ in range(call_count)]
    )


@parametrize_options({"clip": True})
@pytest.mark.parametrize("shape", [(3, 8, 9), (3, 4, 8, 9)])
def test_transform_matches_functional(form, options, shape):
    image, noise = make_random_image(*shape), form.make_transform(1, **options).set_random_state(1)
    output = form.apply_transform(noise, image)
    common_options = {"seed": noise._seed % 2**64, "channel_axis": -len(shape), "clip": False}
    assert np.array_equal(output, normaug.decoupled_noise(image, **common_options | options))
    assert not np.array_equal(output, normaug.decoupled_noise(image, **common_options))


@pytest.mark.parametrize("shape", [(1, 50), (2, 8, 8), (2, 8, 8, 8), (2, 4, 4, 4, 4)])
def test_image_has_one_level_across_all_axes(form, shape):
    noise = form.apply_transform(
        form.make_transform(1, 0.1, "fixed").set_random_state(0), torch.zeros(shape)
    )
    assert compute_levels(noise) == pytest.approx(0.1, rel=1e-4)
    assert compute_levels(noise, 2) != pytest.approx(0.1, rel=1e-2)


def test_grain_correlates_every_spatial_axis():
    noise = RandDecoupledNoise(1, grain=4).set_random_state(0)(torch.zeros(3, 24, 24, 24))
    assert [compute_neighbor_correlation(noise, axis) > 0.5 for axis in range(4)] == [0, 1, 1, 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.float16, np.float64])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("prob", [0, 1])
def test_sigma_is_in_input_units_and_output_is_float32(form, dtype, convert, prob):
    image = convert(np.full((1, 8, 8, 8), 250, dtype))
    output = form.apply_transform(form.make_transform(prob, 20, "fixed"), image)
    assert (type(output), output.dtype) == (MetaTensor, torch.float32)
    assert compute_levels(output - 250) == pytest.approx(20 * prob, rel=1e-4)
    assert np.all(np.asarray(image) == 250)


def test_noise_is_applied_with_probability_prob(form):
    assert form.make_transform().prob == 0.1
    noise = form.make_transform().set_random_state(0)
    noise.prob = 0.3
    applied_count = np.count_nonzero(compute_levels(collect_outputs(form, noise, 500), 1))
    assert abs(applied_count - 150) < 52  # false failure rate: 1e-6


def test_noise_depends_only_on_monai_random_state(form):
    before = torch.get_rng_state()
    first, repeated, other = (
        collect_outputs(form, Compose([form.make_transform(1)]).set_random_state(seed))
        for seed in (7, 7, 8)
    )
    assert np.array_equal(first, repeated)
    assert len(np.unique(np.concatenate([first, other]), axis=0)) == 6
    assert torch.equal(before, torch.get_rng_state())


def test_randomize_false_repeats_last_noise():
    noise, image = RandDecoupledNoise(1), torch.zeros(1, 4, 4)
    with pytest.raises(RuntimeError, match=r"randomize\(\)"):
        noise(image, randomize=False)
    assert torch.equal(noise(image), noise(image, randomize=False))


def test_cache_dataset_resamples_noise():
    loaded_sizes = []
    load = Lambdad("image", lambda size: loaded_sizes.append(size) or torch.zeros(1, size, size))
    transform = Compose([load, RandDecoupledNoised("image", 1)])
    dataset = CacheDataset([{"image": 4}], transform, progress=False)
    assert not torch.equal(dataset[0]["image"], dataset[0]["image"])
    assert loaded_sizes == [4]


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_metadata_is_copied(form, dtype):
    affine = torch.diag(torch.tensor([2.0, 3.0, 4.0, 1.0], dtype=torch.float64))
    image = MetaTensor(torch.zeros(1, 4, 4, 4, dtype=dtype), affine, {"patient": "a"})
    output = form.apply_transform(form.make_transform(1), image)
    assert torch.equal(output.affine, affine)
    assert output.meta["patient"] == "a"
    output.meta["patient"] = "b"
    output.push_applied_operation({"class": "Later"})
    assert (image.meta["patient"], image.applied_operations) == ("a", [])


@pytest.mark.filterwarnings("ignore:.lazy. is set to True")  # MONAI inverts eagerly
@pytest.mark.parametrize("lazy", [False, True])
def test_earlier_transforms_stay_invertible(lazy):
    image = torch.from_numpy(make_random_image(1, 4, 5, 6))
    transform = Compose(
        [Flipd("image", 0), RandDecoupledNoised("image", 1, 0.01, "fixed")], lazy=lazy
    )
    restored = Invertd("image", transform, "image")(transform({"image": image}))["image"]
    assert compute_levels(restored - image) == pytest.approx(0.01, rel=1e-3)


def test_output_is_base_tensor_when_metadata_tracking_is_disabled(form):
    monai.data.set_track_meta(False)
    try:
        assert (
            type(form.apply_transform(form.make_transform(1), MetaTensor(torch.zeros(1, 4, 4))))
            is torch.Tensor
        )
    finally:
        monai.data.set_track_meta(True)


def test_gradient_is_identity(form):
    image = torch.rand(1, 4, 4, requires_grad=True)
    form.apply_transform(form.make_transform(1), image).sum().backward()
    assert torch.equal(image.grad, torch.ones(1, 4, 4))


def test_selected_keys_get_same_noise_and_others_are_unchanged():
    data = {name: torch.zeros(1, 4, 4) for name in ("t1", "t2", "label")}
    noise = RandDecoupledNoised(["t1", "t2"], 0.5).set_random_state(0)
    results = [noise(data) for _ in range(12)]
    assert {bool(output["t1"].any()) for output in results} == {False, True}
    assert all(torch.equal(output["t1"], output["t2"]) for output in results)
    assert all(output["label"] is data["label"] for output in results)
    assert not data["t1"].any()


@pytest.mark.parametrize("prob", [0, 1])
def test_missing_key_raises_unless_allowed(prob):
    data = {"t1": torch.zeros(1, 4, 4)}
    with pytest.raises(KeyError, match="t2"):
        RandDecoupledNoised(["t2", "t1"], prob)(data)
    output = RandDecoupledNoised(["t2", "t1"], prob, allow_missing_keys=True)(data)
    assert (list(output), bool(output["t1"].any())) == (["t1"], prob)


@pytest.mark.parametrize("restore", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_preserves_arguments_and_random_state(form, restore):
    original = form.make_transform(0.9, **ALL_OPTIONS).set_random_state(0)
    restored = restore(original)
    assert {name: getattr(restored, name) for name in ALL_OPTIONS} == ALL_OPTIONS
    assert restored.prob == 0.9
    assert np.array_equal(collect_outputs(form, restored), collect_outputs(form, original))


def test_bundle_config_instantiates_transform():
    config = {"_target_": "normaug.monai.RandDecoupledNoise", "prob": 1, "sigma": [2, 2]}
    noise = monai.bundle.ConfigParser({"noise": config | {"norm": "fixed"}}).noise
    assert compute_levels(noise(torch.zeros(1, 4, 4))) == pytest.approx(2, rel=1e-4)


def test_invalid_prob_raises(form):
    with pytest.raises(ValueError, match=r"^prob must"):
        form.make_transform(prob=2)
    with pytest.raises(ValueError, match=r"^prob must"):
        form.make_transform().prob = -1


def test_unloaded_image_raises(form):
    with pytest.raises(TypeError, match="LoadImage"):
        form.apply_transform(form.make_transform(), "scan.nii.gz")


def test_missing_framework_raises_with_install_hint():
    with pytest.raises(ModuleNotFoundError, match="pip install monai"):
        import_without_framework("monai")


def test_masked_values_are_unchanged_and_excluded_from_range(form):
    values = np.linspace(100, 500, 512).reshape(1, 8, 8, 8)
    values[0, 0, 0, 1] = -9999
    transform = form.make_transform(1, 0.05, "fixed", value_range="own")
    noise = form.apply_transform(transform, np.ma.masked_equal(values, -9999)).numpy() - values
    assert noise[0, 0, 0, 1] == 0
    assert compute_levels(noise) == pytest.approx(20, rel=0.03)


@pytest.mark.parametrize("prob", [0, 1])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, MetaTensor])
def test_complex_values_raise(form, convert, prob):
    with pytest.raises(TypeError, match=r"real values.*complex64"):
        form.apply_transform(form.make_transform(prob), convert(np.ones((1, 4, 4), np.complex64)))


@pytest.mark.parametrize("prob", [0, 1])
@pytest.mark.parametrize("dtype", [">i2", ">u2", ">f4", ">f8"])
def test_big_endian_and_flipped_arrays_match_native_ones(form, dtype, prob):
    image = np.arange(32).reshape(2, 4, 4).astype(dtype)[:, ::-1]
    actual, expected = (
        form.apply_transform(form.make_transform(prob).set_random_state(0), values)
        for values in (image, image.astype(np.float32))
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("shape", [(2, 8, 8), (2, 4, 4, 4)])
def test_collated_batch_gets_level_and_bernoulli_draw_per_image(form, shape):
    batch = monai.data.list_data_collate([MetaTensor(torch.zeros(shape))] * 200)
    output = form.apply_transform(form.make_transform(0.5, channels=[1]).set_random_state(0), batch)
    assert output.is_batch
    assert not output[:, 0].any()
    noise_levels = compute_levels(output, 1)
    noise_levels = noise_levels[noise_levels > 0]
    assert abs(len(noise_levels) - 100) < 36  # false failure rate: 1e-6
    assert noise_levels.max() > 3 * noise_levels.min()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_range_is_validated_in_skipped_calls(form, convert):
    image = make_random_image(3, 8, 8)
    for values in (image * 2 - 1, (image * 2 - 1)[:, ::2]):
        with pytest.raises(ValueError, match="value_range"):
            form.apply_transform(form.make_transform(1e-9, clip="auto"), convert(values))
    assert np.array_equal(
        form.apply_transform(form.make_transform(1e-9, clip="auto"), convert(image)), image
    )


class SlowDictionaryTransform(RandDecoupledNoised):
    def randomize(self, data=None):
        super().randomize(data)
        time.sleep(0.001)  # lets another thread run between the draw and its use


def test_threads_apply_one_draw_per_call():
    transform = SlowDictionaryTransform(["t1", "t2"], 0.5).set_random_state(0)
    data = dict.fromkeys(["t1", "t2"], torch.zeros(1, 16, 16))
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(transform, [data] * 200))
    assert all(torch.equal(result["t1"], result["t2"]) for result in results)
    fields = [result["t1"].numpy() for result in results if result["t1"].any()]
    assert len(np.unique(fields, axis=0)) == len(fields) > 60  # false failure rate: 1e-6


@pytest.mark.parametrize("loader_class", [torch.utils.data.DataLoader, monai.data.DataLoader])
def test_noise_differs_between_workers_and_epochs_and_follows_torch_seed(loader_class):
    transform = Compose([RandDecoupledNoise(1)]).set_random_state(0)
    dataset = monai.data.Dataset([torch.zeros(1, 4, 4)] * 8, transform)

    def load_two_epochs():
        torch.manual_seed(0)
        loader = loader_class(dataset, num_workers=2, multiprocessing_context="fork")
        return np.concatenate([*loader, *loader])

    fields = load_two_epochs()
    assert len(np.unique(fields, axis=0)) == 16
    assert np.array_equal(fields, load_two_epochs())
