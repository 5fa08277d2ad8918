"""Tests of the albumentations transform. CI also runs them on AlbumentationsX."""

import copy
import json
import pickle
from pathlib import Path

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
    reimport_adapter,
)
from torch.utils.data import default_collate

A = pytest.importorskip("albumentations")

import normaug  # noqa: E402
from normaug.albumentations import DecoupledNoise  # noqa: E402
from normaug.core.options import NAMES  # noqa: E402

IS_ALBUMENTATIONSX = hasattr(A.BasicTransform, "sample_parameters")
STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
FRAMEWORK = "albumentationsx" if IS_ALBUMENTATIONSX else "albumentations"

ALL_ARGUMENTS = {**ALL_OPTIONS, "p": 0.9, "level_key": "level"}
STORED_ARGUMENTS = {
    "sigma": 0.2,
    "norm": (1.5, 3.0),
    "p": 0.9,
    "clip": True,
    "value_range": (-1.0, 1.0),
    "channels": (0, 2),
    "monochrome": True,
}


def make_zeros(*shape):
    return np.zeros(shape, np.float32)


def make_pipeline(*arguments, compose_class=A.Compose, **options):
    composed = compose_class([DecoupledNoise(*arguments, clip=False, **options)])
    composed.set_random_seed(0)
    return composed


def get_arguments(transform, names):
    return {name: getattr(transform, name) for name in names}


def get_last_seed(transform):
    params = transform.get_applied_params()
    return params.get("params", params)["noise_seed"] % 2**64


def test_option_cases_cover_all_options():
    assert set(NAMES) - set(ALL_OPTIONS) == {"sample_ndim", "channel_axis"}  # fixed by the target


@parametrize_options({"clip": False})
@pytest.mark.parametrize(("target", "shape"), [("image", (8, 9, 3)), ("images", (2, 8, 9, 3))])
def test_transform_matches_functional(options, target, shape):
    data, noise = make_random_image(*shape), DecoupledNoise(**options)
    noise.set_random_seed(0)
    output = noise(**{target: data}, force_apply=True)[target]
    common_options = {"seed": get_last_seed(noise), "sample_ndim": len(shape)}
    assert np.array_equal(output, normaug.decoupled_noise(data, **options, **common_options))
    assert not np.array_equal(output, normaug.decoupled_noise(data, **common_options))


class CountingSubclass(DecoupledNoise):
    """Uses the framework's dispatch, since only the base class takes the fast path."""

    call_count = 0

    def apply(self, img, **params):
        self.call_count += 1
        return super().apply(img, **params)


@pytest.mark.parametrize("p", [0, 0.5, 1])
@pytest.mark.parametrize("force_apply", [False, True])
@pytest.mark.parametrize("grain", [1, (2, 2, 2)])
def test_fast_path_matches_framework_dispatch(p, force_apply, grain):
    data = {"image": np.asfortranarray(make_random_image(8, 9, 3)), "mask": make_zeros(8, 9)}
    base_transform, subclass = DecoupledNoise(p=p, grain=grain), CountingSubclass(p=p, grain=grain)

    def record_calls(noise):
        noise.set_random_seed(0)
        for _ in range(12):
            output = noise(**data, force_apply=force_apply)
            assert output["mask"] is data["mask"]
            config = noise.get_applied_config() if IS_ALBUMENTATIONSX else {}
            config = {name: value for name, value in config.items() if value is not None}
            yield (
                output["image"].tobytes(),
                output["image"].strides,
                noise.get_applied_params(),
                config,
            )

    expected = list(record_calls(subclass))
    assert list(record_calls(base_transform)) == expected
    assert subclass.call_count == sum(bool(params) for _, _, params, _ in expected)


def test_transform_used_twice_records_only_applied_calls():
    transform = DecoupledNoise(0.1, "fixed", p=0.5, clip=False)
    noise = A.Compose([transform, transform], save_applied_params=True, seed=0)
    for _ in range(20):
        output = noise(image=make_zeros(32, 32, 3))
        assert len(output["applied_transforms"]) == np.round(
            compute_levels(output["image"]) ** 2 / 0.01
        )


def test_attribute_assignment_takes_effect():
    noise = DecoupledNoise(clip=False, p=0)
    noise.sigma, noise.norm, noise.p, noise.level_key = 0.3, "fixed", 1, "level"
    output = noise(image=make_zeros(8, 8, 3))
    assert [compute_levels(output["image"]), output["level"]] == pytest.approx([0.3, 0.3], rel=1e-4)


def test_invalid_attribute_assignment_raises():
    noise = DecoupledNoise()
    for name, value in [("p", 2), ("grain", 0.5), ("level_key", "mask"), ("level_key", True)]:
        with pytest.raises(ValueError, match=f"^{name} must"):
            setattr(noise, name, value)


@pytest.mark.parametrize("channel_axis", [(), (1,), (3,)])
@pytest.mark.parametrize(
    ("target", "shape", "batch_ndim"),
    [
        ("image", (8, 8), 0),
        ("images", (4, 8, 8), 0),
        ("volume", (4, 8, 8), 0),
        ("volumes", (4, 2, 8, 8), 1),
    ],
)
def test_each_sample_has_one_norm(target, shape, batch_ndim, channel_axis):
    data = make_zeros(*shape, *channel_axis)
    fixed = make_pipeline(0.1, "fixed")(**{target: data})[target]
    assert (fixed.shape, fixed.dtype) == (data.shape, data.dtype)
    assert compute_levels(fixed, batch_ndim) == pytest.approx(0.1, rel=1e-4)
    assert compute_levels(fixed, batch_ndim + 1) != pytest.approx(0.1, rel=1e-3)
    assert len(np.unique(fixed, axis=0)) == len(fixed)

    output = make_pipeline(level_key="level")(**{target: data})
    assert (output["level"].shape, output["level"].dtype) == (shape[:batch_ndim], np.float32)
    assert output["level"] == pytest.approx(compute_levels(output[target], batch_ndim), rel=1e-4)
    assert len(np.unique(output["level"])) == output["level"].size


def test_video_frames_have_same_level_and_bernoulli_draw():
    noise = make_pipeline(p=0.5)
    frame_levels = np.array(
        [compute_levels(noise(images=make_zeros(16, 32, 32, 3))["images"], 1) for _ in range(30)]
    )
    assert 0 < np.count_nonzero(frame_levels[:, 0]) < 30
    # The tolerance is 8 standard deviations.
    assert frame_levels.min(1) == pytest.approx(frame_levels.max(1), rel=0.15)


def test_list_of_images_is_treated_as_video():
    noise = DecoupledNoise(0.1, "fixed", clip=False)
    output = noise(images=[make_zeros(8, 8, 3)] * 2)["images"]
    assert isinstance(output, list)
    assert compute_levels(output) == pytest.approx(0.1, rel=1e-4)
    assert not np.array_equal(*output)


def test_list_of_mismatched_images_raises():
    noise = DecoupledNoise(clip=False)
    for other in (make_zeros(4, 4, 3), np.zeros((8, 8, 3), np.uint8)):
        with pytest.raises(ValueError, match="one dtype and shape"):
            noise(images=[make_zeros(8, 8, 3), other])


@pytest.mark.parametrize("grain", [4, (4, 4, 4)])
@pytest.mark.parametrize(("target", "spans_depth"), [("images", False), ("volume", True)])
def test_grain_correlates_volume_depth_but_not_video_frames(grain, target, spans_depth):
    noise = make_pipeline(grain=grain)(**{target: make_zeros(24, 24, 24, 3)})[target]
    is_smooth = [compute_neighbor_correlation(noise, axis) > 0.5 for axis in range(4)]
    assert is_smooth == [spans_depth, True, True, False]


def test_explicit_channel_axis_overrides_array_shape():
    output = make_pipeline(monochrome=True, channel_axis=-1)(image=make_zeros(2, 40, 12))["image"]
    assert output.any()
    assert np.ptp(output, axis=-1).max() == 0


def test_tensor_is_channels_first():
    output = DecoupledNoise(channels=(1,), clip=False)(image=torch.zeros(3, 8, 8))["image"]
    assert [bool(channel.any()) for channel in output] == [False, True, False]


@pytest.mark.skipif(IS_ALBUMENTATIONSX, reason="requires a channel axis in tensors")
def test_grayscale_tensor_keeps_type_and_shape():
    output = DecoupledNoise(grain=4, clip=False)(image=torch.zeros(32, 32))["image"]
    assert (type(output), output.shape) == (torch.Tensor, (32, 32))
    assert min(compute_neighbor_correlation(output, axis) for axis in (0, 1)) > 0.5


def test_each_volume_has_independent_bernoulli_draw():
    noise = make_pipeline(p=0.25)
    for _ in range(5):
        output = noise(volumes=make_zeros(200, 2, 4, 4, 1))
        assert list(output) == ["volumes"]
        # False failure rate: 1e-6.
        assert 20 <= np.count_nonzero(compute_levels(output["volumes"], 1)) <= 82


def test_noise_is_applied_with_probability_p_and_level_is_always_returned():
    noise = make_pipeline(p=0.3, level_key="level")
    batch = default_collate([noise(image=make_zeros(4, 4, 3)) for _ in range(500)])
    assert batch["level"].dtype == torch.float32
    assert batch["level"].numpy() == pytest.approx(compute_levels(batch["image"], 1), rel=1e-4)
    assert abs(batch["level"].count_nonzero() - 150) < 52  # false failure rate: 1e-6


def test_skipped_volumes_each_have_zero_level():
    output = make_pipeline(p=0, level_key="level")(volumes=make_zeros(3, 2, 4, 4, 1))
    assert output["level"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("p", [0, 1])
def test_level_has_shape_of_first_target(p):
    noise = make_pipeline(p=p, level_key="level")
    noise.add_targets({"scan": "volume"})
    output = noise(
        scan=make_zeros(2, 4, 4, 1),
        volumes=make_zeros(3, 2, 4, 4, 1),
        volume=make_zeros(2, 4, 4, 1),
    )
    assert output["level"].shape == ()
    output = noise(volumes=make_zeros(3, 2, 4, 4, 1), volume=make_zeros(2, 4, 4, 1))
    assert output["level"].shape == (3,)


def test_initial_level_is_kept_when_container_skips_transform():
    choice = A.OneOf([DecoupledNoise(clip=False, level_key="level"), A.NoOp()], p=1)
    noise = A.Compose([choice], strict=True, seed=0)
    batch = default_collate(
        [noise(image=make_zeros(4, 4, 3), level=np.float32(0)) for _ in range(30)]
    )
    assert 0 < batch["level"].count_nonzero() < 30
    assert batch["level"].numpy() == pytest.approx(compute_levels(batch["image"], 1), rel=1e-4)


def test_one_of_uses_p_as_weight():
    noise = A.Compose([A.OneOf([DecoupledNoise(p=0.1, clip=False)], p=1)], seed=0)
    assert compute_levels(noise(volumes=make_zeros(16, 2, 4, 4, 3))["volumes"], 1).all()


def test_force_apply_overrides_p():
    assert DecoupledNoise(p=0, clip=False)(image=make_zeros(4, 4, 3), force_apply=True)[
        "image"
    ].any()


def test_additional_images_get_same_noise_and_labels_are_unchanged():
    noise = A.Compose(
        [DecoupledNoise(0.1, "fixed"), A.NoOp()],  # Compose warns if no transform handles boxes
        bbox_params=A.BboxParams("pascal_voc", label_fields=["labels"]),
        additional_targets={"right": "image"},
    )
    image, mask = np.full((8, 8, 3), 128, np.uint8), np.ones((8, 8), np.uint8)
    right = np.asfortranarray(image)
    output = noise(image=image, right=right, mask=mask, bboxes=[[0, 0, 4, 4]], labels=[1])
    assert output["image"].std() > 20
    assert np.array_equal(output["image"], output["right"])
    assert np.array_equal(output["mask"], mask)
    assert np.allclose(output["bboxes"], [[0, 0, 4, 4]])


def collect_outputs(noise, call_count=3):
    return np.stack([noise(image=make_zeros(4, 4, 3))["image"] for _ in range(call_count)])


def test_pipeline_seed_determines_noise():
    first, repeated, other = (
        collect_outputs(A.Compose([DecoupledNoise(clip=False)], seed=seed)) for seed in (7, 7, 8)
    )
    assert np.array_equal(first, repeated)
    assert len(np.unique(np.concatenate([first, other]), axis=0)) == 6


def make_duplicate_pipeline(nest_transforms=list, **options):
    transforms = [DecoupledNoise(0.1, "fixed", clip=False, **options) for _ in range(2)]
    return A.Compose(nest_transforms(transforms), seed=7)


@pytest.mark.parametrize(
    "nest_transforms",
    [
        list,
        lambda transforms: [transforms[0], transforms[0]],
        lambda transforms: [A.Compose([transform], seed=7) for transform in transforms],
        lambda transforms: [A.Sequential(transforms[:1], p=1), A.OneOf(transforms[1:], p=1)],
    ],
    ids=["siblings", "same instance", "nested", "in containers"],
)
def test_identical_transforms_add_independent_noise(nest_transforms):
    noisy = make_duplicate_pipeline(nest_transforms)(image=make_zeros(64, 64, 3))["image"]
    assert compute_levels(noisy) == pytest.approx(0.1414, rel=0.03)  # 6 standard deviations


def test_identical_transforms_make_independent_bernoulli_draws():
    skipped_count = np.count_nonzero(
        compute_levels(collect_outputs(make_duplicate_pipeline(p=0.5), 400), 1) == 0
    )
    assert abs(skipped_count - 100) < 44  # false failure rate: 1e-6; 200 if correlated


def test_different_sigmas_decorrelate_transforms_outside_compose():
    noise = A.Sequential(
        [DecoupledNoise(sigma, "fixed", clip=False) for sigma in (0.1, 0.1001)], p=1
    )
    noise.set_random_seed(7)
    assert compute_levels(noise(image=make_zeros(64, 64, 3))["image"]) == pytest.approx(
        0.1414, rel=0.03
    )


def reload_pipeline(original):
    restored = A.from_dict(A.to_dict(original))
    restored.set_random_seed(7)  # 2.0.8 does not save it
    return restored


@pytest.mark.parametrize(
    "recreate",
    [
        lambda original: make_duplicate_pipeline(),
        lambda original: A.Compose(list(original), seed=7),
        lambda original: pickle.loads(pickle.dumps(original)),
        copy.deepcopy,
        reload_pipeline,
    ],
    ids=["rebuilt", "same transforms", "unpickled", "copied", "reloaded"],
)
def test_pipeline_of_identical_transforms_is_reproducible(recreate):
    assert np.array_equal(
        collect_outputs(recreate(make_duplicate_pipeline())),
        collect_outputs(make_duplicate_pipeline()),
    )


@pytest.mark.parametrize(
    ("target", "shape"),
    [("image", (64, 64, 3)), ("images", (4, 8, 8, 3)), ("volumes", (8, 2, 8, 8, 3))],
)
def test_replay_is_compact_and_exact_for_applied_and_skipped_calls(target, shape):
    data = {target: make_zeros(*shape)}
    noise = A.ReplayCompose([DecoupledNoise(**ALL_ARGUMENTS | {"p": 0.5})])
    noise.set_random_seed(0)
    results = [noise(**data) for _ in range(12)]
    assert {bool(level) for output in results for level in output["level"].flat} == {False, True}
    for output in results:
        record = json.dumps(output["replay"])
        assert len(record) < 1500
        repeated = A.ReplayCompose.replay(json.loads(record), **data)
        assert np.array_equal(repeated[target], output[target])
        assert np.array_equal(repeated["level"], output["level"])


def test_results_with_applied_params_collate():
    noise = A.Compose([DecoupledNoise()], save_applied_params=True, seed=0)
    batch = default_collate([noise(image=make_zeros(4, 4, 3)) for _ in range(32)])
    [(names, params)] = batch["applied_transforms"]
    assert names[0].endswith("DecoupledNoise")
    assert params.get("noise_seed", params.get("sigma")).shape == (32,)


def assert_has_arguments(restored, arguments):
    assert get_arguments(restored[0], arguments) == arguments
    outputs = []
    for noise in (restored, A.Compose([DecoupledNoise(**arguments)])):
        noise.set_random_seed(7)
        outputs.append(collect_outputs(noise))
    assert outputs[0].any()
    assert np.array_equal(*outputs)


@pytest.mark.parametrize("file_format", ["json", "yaml"])
@pytest.mark.parametrize(
    "arguments", [ALL_ARGUMENTS, STORED_ARGUMENTS, {"grain": (1.0, 2.0), "channels": None}]
)
def test_save_and_load_preserve_all_arguments(tmp_path, file_format, arguments):
    path = tmp_path / f"pipeline.{file_format}"
    A.save(A.Compose([DecoupledNoise(**arguments)]), path, data_format=file_format)
    assert_has_arguments(A.load(path, data_format=file_format), arguments)


class FirstChannelNoise(DecoupledNoise):
    def __init__(self, channels=(0,), **arguments):
        super().__init__(channels=channels, **arguments)


def test_serialization_preserves_none_that_overrides_subclass_default():
    assert A.from_dict(A.to_dict(FirstChannelNoise(channels=None))).channels is None


def test_pickle_preserves_all_arguments():
    original = A.Compose([DecoupledNoise(**ALL_ARGUMENTS)])
    assert_has_arguments(pickle.loads(pickle.dumps(original)), ALL_ARGUMENTS)


def test_format_1_pipeline_loads():
    stored = json.loads((STORED_DIRECTORY / "pipeline-1.json").read_text())
    assert_has_arguments(A.from_dict(stored), STORED_ARGUMENTS)


def test_format_1_pickle_loads():
    restored = pickle.loads((STORED_DIRECTORY / f"{FRAMEWORK}-pipeline-1.pickle").read_bytes())
    expected = {**STORED_ARGUMENTS, "mean": 0, "grain": 1, "level_key": None}
    assert get_arguments(restored[0], expected) == expected
    restored[0].p = 0  # two transforms remain, each with a fixed level of 0.1
    assert compute_levels(restored(image=make_zeros(64, 64, 3))["image"]) == pytest.approx(
        0.1414, rel=0.03
    )


@pytest.mark.parametrize(
    "case", json.loads((STORED_DIRECTORY / f"{FRAMEWORK}-replays-1.json").read_text())
)
def test_format_1_replay_reproduces_bernoulli_draws_and_levels(case):
    target, data = case["target"], make_zeros(*case["shape"])
    output = A.ReplayCompose.replay(
        case["replay"], **{target: list(data) if case["as_list"] else data}
    )
    actual = compute_levels(output[target], batch_ndim=0 if target == "image" else 1)
    assert actual.ravel() == pytest.approx(case["levels"], abs=1e-6)


def test_strict_flag_is_accepted():
    noise = A.Compose([DecoupledNoise(strict=True, level_key="level"), A.NoOp()], strict=True)
    assert noise[0].strict
    assert noise(image=make_zeros(4, 4, 3))["level"] > 0


def test_unknown_argument_raises():
    with pytest.raises(TypeError, match="var_limit"):
        DecoupledNoise(var_limit=(10, 50))


def test_sigma_in_uint8_units_raises():
    with pytest.raises(ValueError, match="25 / 255"):
        DecoupledNoise(25)(image=np.zeros((8, 8, 3), np.uint8))


def test_torchvision_transform_in_compose_raises_with_import_hint():
    with pytest.raises(AttributeError, match=r"from normaug\.albumentations import"):
        A.Compose([normaug.DecoupledNoise()])


@pytest.mark.parametrize("version", ["1.3.1", "1.4.24", "2.0.7", "2.4.0", "2.4.2"])
def test_unsupported_version_raises_on_import(monkeypatch, version):
    monkeypatch.setattr(A, "__version__", version)
    with pytest.raises(ImportError, match=rf"supports albumentations 2\.0\.8.* found {version}"):
        reimport_adapter("albumentations")


def test_missing_framework_raises_with_install_hint():
    with pytest.raises(ModuleNotFoundError, match="pip install albumentations"):
        import_without_framework("albumentations")


@pytest.mark.parametrize("level_key", [None, "level"])  # with and without the fast path
def test_channels_first_array_requires_channel_axis(level_key):
    channels_first, options = (
        np.zeros((3, 64, 64), np.float32),
        {"channels": [1], "level_key": level_key},
    )
    with pytest.raises(ValueError, match="channel_axis=-3"):
        A.Compose([DecoupledNoise(**options)])(image=channels_first)
    output = A.Compose([DecoupledNoise(channel_axis=-3, **options)])(image=channels_first)["image"]
    assert output.any(axis=(1, 2)).tolist() == [False, True, False]


def test_transforms_stay_independent_when_pipelines_share_them():
    transforms = [DecoupledNoise(0.1, "fixed", clip=False) for _ in range(4)]
    selections = [(0, 1), (1,), (2,), (3,), (2, 0), (3, 0), (1, 0), (3, 2, 1), (0, 1, 2, 3)]
    pipelines = []
    for indices in selections:
        pipelines.append(A.Compose([transforms[index] for index in indices], seed=0))
        for composed in pipelines:
            composed.set_random_seed(0)
            level = compute_levels(composed(image=make_zeros(64, 64, 3))["image"])
            assert level == pytest.approx(0.1 * len(composed) ** 0.5, rel=0.03)  # 6 std. deviations


@pytest.mark.parametrize(("target", "shape"), [("image", (8, 8, 3)), ("images", (2, 8, 8, 3))])
@pytest.mark.parametrize("convert", [np.ma.asarray, list])
def test_masked_array_is_respected_or_raises(target, shape, convert):
    values = np.linspace(100, 500, np.prod(shape), dtype=np.float32).reshape(shape)
    values.flat[1] = -9999
    image = np.ma.masked_equal(values, -9999)
    data = {target: convert(image) if target == "images" else image}
    transform = DecoupledNoise(0.05, "fixed", clip=False, value_range="own")
    if not IS_ALBUMENTATIONSX:
        for transform.p in (0, 1):
            with pytest.raises(TypeError, match="masked array"):
                transform(**data)
        return
    noise = np.asarray(transform(**data)[target]) - values
    assert noise.flat[1] == 0
    assert compute_levels(noise) == pytest.approx(20, rel=0.03)


@pytest.mark.parametrize("level_key", [None, "level"])  # with and without the fast path
@pytest.mark.parametrize(
    ("target", "shape"),
    [("image", (8, 8, 3)), ("image", (8, 8)), ("images", (2, 8, 8, 3)), ("volume", (2, 8, 8, 1))],
)
def test_range_is_validated_in_skipped_calls(target, shape, level_key):
    def apply_transform(image, **options):
        transform = DecoupledNoise(p=1e-9, level_key=level_key, **options)
        return A.Compose([transform], seed=0)(**{target: image})[target]

    image = make_random_image(*shape)
    for invalid in (image * 2 - 1, (image * 255)[::-1]):
        with pytest.raises(ValueError, match="value_range"):
            apply_transform(invalid)
        assert np.array_equal(apply_transform(invalid, clip=False), invalid)
    assert np.array_equal(apply_transform(image), image)
