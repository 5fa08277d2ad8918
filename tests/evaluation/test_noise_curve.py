"""Tests of `noise_curve`. Seeds are fixed, and statistical checks allow 5 standard errors."""

import copy
import functools
import math
import sys
import threading

import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from normaug import noise_curve, normalized
from normaug.evaluation import NoiseCurve

GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.rand(23, 3, 6, 6, generator=GENERATOR)
LABELS = torch.randint(4, (23,), generator=GENERATOR)
DATASET = TensorDataset(IMAGES, LABELS)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture
def model():
    return nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(108, 4))


def collect_model_inputs(loader, sigmas=(0.1,), **options):
    """Return the concatenated batches that `noise_curve` passes to the model for `loader`."""
    batches = []
    noise_curve(batches.append, loader, sigmas, score=lambda *_: 0, progress=False, **options)
    return torch.cat(batches)


def test_accuracy_matches_analytic_value_for_constant_images():
    labels = torch.arange(4000) % 2
    images = (0.48 + 0.04 * labels).view(-1, 1, 1, 1).expand(-1, 1, 4, 4)

    def classify_by_brightness(x):
        return torch.stack([1 - x, x], 1).mean((2, 3, 4))

    loader = DataLoader(TensorDataset(images, labels), 999)
    curve = noise_curve(classify_by_brightness, loader, [0, 0.05, 0.15])
    assert (curve.sigmas, curve.count, curve.scores[0]) == ((0, 0.05, 0.15), 4000, 1)
    for sigma, actual in zip(curve.sigmas[1:], curve.scores[1:], strict=True):
        expected = stats.norm.cdf(0.02 / (sigma / 4))
        assert actual == pytest.approx(
            expected, abs=5 * math.sqrt(expected * (1 - expected) / 4000)
        )


@pytest.mark.parametrize("shape", [(4,), (2, 2), (1, 2, 2), (2, 1, 1, 2)])
def test_noise_is_gaussian_for_any_sample_shape(shape):
    noise = collect_model_inputs([torch.zeros(5000, *shape)], clip=False).flatten(1) / 0.1
    energy = noise.square().sum(1)
    assert stats.kstest(energy, stats.chi2(4).cdf).pvalue > 1e-6
    assert stats.kstest(1.2 * energy, stats.chi2(4).cdf).pvalue < 1e-6


def test_additive_scores_match_release():
    curve = noise_curve(nn.Identity(), IMAGES.split(5), [0.1, 0.3], score=nn.L1Loss(), seed=3)
    assert curve.scores == pytest.approx((0.0732950710732004, 0.19165038673774057), rel=1e-6)


@pytest.mark.parametrize(
    ("options", "mean", "variance"),
    [
        ({"noise_type": "shot"}, 0.25, 0.25 * 0.3**2),
        ({"noise_type": "shot", "read_noise": 0.5}, 0.25, (0.25 + 0.5**2) * 0.3**2),
        ({"noise_type": "speckle"}, 0.25, (0.25 * 0.3) ** 2),
        ({"noise_type": "rician"}, *stats.rice(0.25 / 0.3, scale=0.3).stats()),
        ({"noise_type": "impulse"}, 0.295, 0.82 * 0.25**2 + 0.09 - 0.295**2),
    ],
)
def test_noise_type_has_expected_moments(options, mean, variance):
    # With two values per sample, a level that varied between samples would change the moments.
    images = torch.full((10000, 2), 0.25)
    noisy = collect_model_inputs([images], [0.3], clip=False, **options).flatten()
    for values, expected in [(noisy, mean), ((noisy - float(mean)).square(), variance)]:
        assert abs(values.mean() - float(expected)) < 5 * values.std() / math.sqrt(len(values))
    rebatched = collect_model_inputs(images[:9].split(4), [0.3], clip=False, **options)
    assert torch.equal(rebatched.flatten(), noisy[:18])


def test_shot_noise_has_gain_of_sigma_squared_in_every_sample():
    counts = collect_model_inputs([IMAGES], [0.5], noise_type="shot", clip=False) / 0.5**2
    torch.testing.assert_close(counts, counts.round())


def test_table_and_plot_name_noise_type(model):
    axes = Figure().subplots()
    for options, name in [
        ({}, "Gaussian"),
        ({"noise_type": "rician"}, "Rician"),
        ({"noise_type": "shot", "read_noise": 0.2}, "shot (read_noise=0.2)"),
    ]:
        curve = noise_curve(model, [(IMAGES, LABELS)], [0.1], **options)
        assert f"23 samples with {name} noise" in str(curve)
        assert curve.plot(Figure().subplots()).get_xlabel() == f"sigma of the {name} test noise"
        curve.plot(curve.plot(axes))
    assert axes.get_xlabel() == "sigma of the Gaussian / Rician / shot (read_noise=0.2) test noise"


def test_noise_is_independent_of_batching_and_depends_on_seed():
    expected = collect_model_inputs(DataLoader(DATASET, 23))
    order = torch.randperm(23)
    assert torch.equal(collect_model_inputs(DataLoader(DATASET, 1)), expected)
    assert torch.equal(
        collect_model_inputs(DataLoader(DATASET, 5, sampler=order.tolist())), expected[order]
    )
    assert torch.equal(collect_model_inputs(iter([IMAGES[7:]])), expected[7:])
    assert torch.equal(
        collect_model_inputs([IMAGES.to(memory_format=torch.channels_last)]), expected
    )
    assert torch.equal(collect_model_inputs([IMAGES], [0, 0.1]), torch.cat([IMAGES, expected]))
    assert (collect_model_inputs([IMAGES], seed=1) != expected).float().mean() > 0.9


def test_shuffled_loader_is_reproducible_and_global_generator_is_restored():
    loader = DataLoader(DATASET, 5, shuffle=True, drop_last=True)
    state = torch.get_rng_state()
    first = collect_model_inputs(loader)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(collect_model_inputs(loader), first)


@pytest.mark.parametrize(
    "make_batch",
    [
        lambda x, y: [tv_tensors.Image(x), y[:, None]],
        lambda x, y: (x.clone().requires_grad_(), y.float()),
        lambda x, y: {"label": y, "name": ["a"] * len(y), "image": x},
        lambda x, y: {"pixel_values": x, "labels": y},
    ],
)
def test_all_batch_formats_give_same_curve(model, make_batch):
    expected = noise_curve(model, DataLoader(DATASET, 5))
    assert expected.scores[0] == (model.eval()(IMAGES).argmax(1) == LABELS).sum().item() / 23
    assert noise_curve(model, [make_batch(IMAGES, LABELS)]) == expected
    assert noise_curve(model, [(LABELS, 0, IMAGES)], unpack=lambda row: row[::-2]) == expected
    assert noise_curve(lambda x: {"logits": model(x)}, [(IMAGES, LABELS)]) == expected


def test_segmentation_accuracy_is_per_pixel_and_nan_is_incorrect():
    masks = IMAGES.argmax(1)
    masks[:, :3] = (masks[:, :3] + 1) % 3
    assert noise_curve(nn.Identity(), [(IMAGES, masks)], [0]).scores == (0.5,)
    assert noise_curve(lambda x: x * math.nan, [(IMAGES, masks)], [0]).scores == (0,)


@pytest.mark.parametrize(
    "score",
    [
        nn.functional.mse_loss,
        nn.MSELoss(reduction="none"),
        lambda outputs, targets: (outputs - targets).square().mean((1, 2, 3)).tolist(),
    ],
)
def test_custom_score_weights_samples_equally(score):
    expected = float((collect_model_inputs([IMAGES], clip=False) - IMAGES).square().mean())
    loader = DataLoader(TensorDataset(IMAGES), 22)
    curve = noise_curve(nn.Identity(), loader, [0.1], score=score, clip=False)
    assert curve.scores == pytest.approx([expected], rel=1e-5)


def test_normalize_runs_after_noise_and_clipping():
    normalize, noisy = v2.Normalize(MEAN, STD, inplace=True), collect_model_inputs([IMAGES])
    assert (noisy.min(), noisy.max()) == (0, 1)
    actual = collect_model_inputs([IMAGES], [0, 0.1], normalize=normalize)
    assert torch.equal(actual, normalize(torch.cat([IMAGES, noisy])))


def test_uint8_dtype_is_preserved():
    noisy = collect_model_inputs(
        [torch.full((20, 3, 32, 32), 128, dtype=torch.uint8)], channels=[1]
    )
    assert noisy.dtype == torch.uint8
    assert noisy.float().std((0, 2, 3)).tolist() == pytest.approx([0, 25.5, 0], rel=0.025)


def test_normalized_images_require_value_range_or_clip_false(model):
    normalize = v2.Normalize(MEAN, STD)
    batch = normalize(IMAGES), LABELS
    with pytest.raises(ValueError, match="clip=False"):
        noise_curve(model, [batch], [0])
    assert "input units" in str(noise_curve(model, [batch], clip=False))
    assert "input units" not in str(noise_curve(model, [batch], value_range=normalized(MEAN, STD)))

    volumes = normalize(torch.full((20, 4, 3, 16, 16), 0.5)).transpose(1, 2)
    noise = (
        collect_model_inputs([volumes], value_range=normalized(MEAN, STD), channel_axis=-4)
        - volumes
    )
    assert noise.std((0, 2, 3, 4)).tolist() == pytest.approx([0.1 / std for std in STD], rel=0.025)


@pytest.mark.parametrize(("mean", "std"), [(MEAN, STD), ([0.5], [0.5]), ([0.13], [0.31])])
@pytest.mark.parametrize("scale", [1, 255])
def test_normalizing_twice_raises(mean, std, scale):
    normalize = v2.Normalize([scale * x for x in mean], [scale * x for x in std])
    batches = [normalize(scale * IMAGES**8)]
    range_min, range_max = normalized(mean, std)
    for value_range in ((range_min, range_max), (min(range_min), max(range_max)), "own"):
        with pytest.raises(ValueError, match="appear normalized already"):
            collect_model_inputs(batches, normalize=normalize, value_range=value_range)


@pytest.mark.parametrize("clip", ["auto", True, False])
def test_normalizing_twice_raises_without_value_range(clip):
    normalize = v2.Normalize(MEAN, STD)
    with pytest.raises(ValueError, match="appear normalized already"):
        collect_model_inputs([normalize(IMAGES)], normalize=normalize, clip=clip)


@pytest.mark.parametrize(
    ("value_range", "normalize"),
    [
        ((0, 255), v2.Normalize([127.5], [58])),
        ((0, 1.6), v2.Normalize(MEAN, STD)),
        ((-1024, 3071), v2.Normalize([40], [400])),
        ((-160, 240), v2.Normalize([-20], [100])),
        ((-1, 1), lambda x: v2.Normalize(MEAN, STD)((x + 1) / 2)),
    ],
)
def test_normalize_is_valid_with_range_of_unnormalized_data(value_range, normalize):
    batches = [value_range[0] + (value_range[1] - value_range[0]) * IMAGES]
    expected = normalize(collect_model_inputs(batches, value_range=value_range))
    assert torch.equal(
        collect_model_inputs(batches, value_range=value_range, normalize=normalize), expected
    )


def test_few_outliers_are_not_detected_as_normalization(model):
    images = IMAGES.clone()
    images[:, 0, 0, 0] = -3
    assert noise_curve(model, [(images, LABELS)], normalize=v2.Normalize(MEAN, STD)).has_range


class StatefulModule(nn.Module):
    """Updates a buffer on every call, and overrides `train` with a side effect."""

    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))
        self.register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)
        self.is_merged = False

    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        assert self.is_merged
        assert not torch.is_grad_enabled()
        self.call_count += 1
        return x


@pytest.mark.parametrize("score_raises", [False, True])
def test_model_modes_and_buffers_are_restored(model, score_raises):
    stateful_module, frozen = StatefulModule(), model[0]
    model = nn.Sequential(stateful_module, frozen, nn.Sequential(frozen), *model[1:])
    frozen.eval()
    before = copy.deepcopy(model)
    if score_raises:
        with pytest.raises(ZeroDivisionError):
            noise_curve(model, [(IMAGES, LABELS)], score=lambda *_: 1 / 0)
    else:
        noise_curve(model, [(IMAGES, LABELS)])
    assert [module.training for module in model.modules()] == [
        module.training for module in before.modules()
    ]
    assert not stateful_module.is_merged
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


class Classifier(nn.Module):
    """Reads its own mode before it calls a submodule."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, images):
        return self.layers(nn.functional.dropout(images, training=self.training))

    def predict_logits(self, images):
        return self.forward(images)


class Ensemble:
    def __init__(self, *models):
        self.models = models

    def __call__(self, images):
        return sum(model(images) for model in self.models)


class UnregisteredWrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.forward = Ensemble(model)


def compile_and_warm_up(function):
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    with torch.no_grad():
        compiled(IMAGES)
    return compiled


WRAPPERS = {
    "lambda": lambda model: lambda x: model(x),
    "forward in a lambda": lambda model: lambda x: model.forward(x),
    "in-place input": lambda model: lambda x: model.predict_logits(x.mul_(2).clone() / 2),
    "bound method": lambda model: model.predict_logits,
    "partial": lambda model: functools.partial(Classifier.predict_logits, model),
    "callable object": Ensemble,
    "unregistered submodule": UnregisteredWrapper,
    "compiled module": compile_and_warm_up,
    "wrapped compiled module": lambda model: Ensemble(compile_and_warm_up(model)),
    "compiled lambda": lambda model: compile_and_warm_up(lambda x: model(x)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrapped_model_runs_in_eval_mode_and_is_restored(model, wrap):
    torch.compiler.reset()
    model = Classifier(model)
    wrapped = wrap(model)
    original = copy.deepcopy(model)
    options = {"sigmas": [0, 0.3], "score": lambda outputs, _: outputs.square().mean()}
    expected = noise_curve(original, DataLoader(DATASET, 12), **options).scores
    assert noise_curve(wrapped, DataLoader(DATASET, 12), **options).scores == pytest.approx(
        expected
    )
    with pytest.raises(RuntimeError):  # in the last layer, on the second batch
        noise_curve(wrapped, [(IMAGES, LABELS), (IMAGES[..., :3], LABELS)])
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("module_type", [nn.BatchNorm2d, nn.Dropout])
def test_forward_of_module_without_submodules_runs_in_eval_mode(module_type):
    module = module_type(3 if module_type is nn.BatchNorm2d else 0.5)
    original = copy.deepcopy(module)
    options = {"loader": [IMAGES], "sigmas": [0, 0.1], "score": nn.MSELoss()}
    assert noise_curve(lambda x: module.forward(x), **options) == noise_curve(original, **options)
    with pytest.raises(ZeroDivisionError):
        noise_curve(lambda x: (module.forward(x), 1 / 0), **options)
    assert module.training
    torch.testing.assert_close(module.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert sys.getprofile() is None


def test_active_profiler_is_preserved(model):
    function_names = set()

    def record_function(frame, *_):
        function_names.add(frame.f_code.co_name)

    sys.setprofile(record_function)
    try:
        noise_curve(lambda x: model(x), [(IMAGES, LABELS)], [0])
        assert sys.getprofile() is record_function
    finally:
        sys.setprofile(None)
    assert "forward" in function_names


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_module_compiles_once_for_several_curves(model, in_place):
    torch.compiler.reset()
    graphs, model = [], Classifier(model)
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    if in_place:
        model.compile(**options)
    else:
        model = torch.compile(model, **options)
    for _ in range(2):
        noise_curve(model, [(IMAGES, LABELS)], [0.1])
    assert len(graphs) == 1


def test_modules_outside_the_model_call_keep_their_mode(model):
    other, batch_counts = nn.BatchNorm2d(3), []

    def call_model(images):
        thread = threading.Thread(target=other, args=(images,))
        thread.start()
        thread.join()
        batch_counts.append(int(other.num_batches_tracked))
        return model(images)

    noise_curve(call_model, [IMAGES], [0, 0.1], score=lambda _, images: other(images).mean())
    assert batch_counts == [1, 3]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_wrapped_module_with_fixed_mode_is_scored(model):
    batches = [(IMAGES, LABELS)]
    expected = noise_curve(model.eval(), batches, [0])
    modules = [torch.export.export(model, (IMAGES,)).module()]
    if hasattr(torch.jit, "freeze"):  # the newest torch has removed it
        modules.append(torch.jit.freeze(torch.jit.script(model)))
    for module in modules:
        assert noise_curve(module, batches, [0]) == expected
        assert noise_curve(Ensemble(module), batches, [0]) == expected


def test_legend_shows_labels_that_start_with_underscore():
    curve, axes = NoiseCurve((0, 0.1), (1, 0.5), "accuracy", 10), Figure().subplots()
    for label in ("_base", None, "tuned", "__best"):
        curve.plot(axes, label=label)
    assert [text.get_text() for text in axes.get_legend().texts] == ["_base", "tuned", "__best"]


def test_images_and_targets_move_to_model_device():
    devices = []

    def record_devices(outputs, targets):
        devices.extend([outputs.device.type, targets.device.type])
        return 0

    noise_curve(nn.Linear(6, 2, device="meta"), [(IMAGES, LABELS)], [0.1], score=record_devices)
    noise_curve(torch.neg, [(IMAGES, LABELS)], [0.1], score=record_devices, device="meta")
    assert devices == ["meta"] * 4


def test_progress_flag_controls_progress_bar(model, capsys):
    noise_curve(model, [(IMAGES, LABELS)], progress=False)
    assert not capsys.readouterr().err
    noise_curve(model, DataLoader(DATASET, 5))
    assert "0/5" in capsys.readouterr().err


def test_table_and_plot_show_scores(model):
    curve = noise_curve(model, DataLoader(DATASET, 5), torch.tensor([0.25, 0]))
    assert f"|  0.25 | {curve.scores[0]:8.4g} |" in str(curve)
    axes = curve.plot(Figure().subplots(), label="linear")
    assert axes.lines[0].get_xydata().tolist() == [[0, curve.scores[1]], [0.25, curve.scores[0]]]
    assert (axes.get_ylabel(), axes.get_legend().texts[0].get_text()) == ("accuracy", "linear")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sigmas": []}, "sigmas must be"),
        ({"sigmas": [0.1, -0.1]}, "not negative"),
        ({"sigmas": [25]}, "25 / 255"),
        ({"seed": -1}, "seed must be"),
        ({"loader": []}, "no samples"),
        ({"loader": DATASET}, "DataLoader"),
        ({"loader": [(IMAGES * 255, LABELS)]}, "value_range"),
        ({"loader": [(list(IMAGES), LABELS)]}, "one tensor"),
        ({"loader": [(IMAGES, LABELS, LABELS)]}, "unpack="),
        ({"loader": [{"scan": IMAGES, "label": LABELS}]}, "key for the images.*unpack="),
        ({"loader": [{"image": IMAGES, "label": LABELS, "mask": IMAGES}]}, "key for the targets"),
        ({"loader": [IMAGES]}, "score="),
        ({"loader": [(IMAGES, LABELS + 1)]}, r"4 classes and the labels \[1, 2, 3, 4\]"),
        ({"loader": [(IMAGES, LABELS / 2)]}, "integer labels"),
        ({"loader": [(IMAGES, nn.functional.one_hot(LABELS))]}, r"\(23, 4\) and \(23, 4\)"),
        ({"model": lambda x: x.mean((1, 2, 3))[:, None]}, "2 classes and the labels"),
        ({"model": lambda x: LABELS}, "int64 outputs"),
        ({"loader": [(IMAGES, LABELS + 252)]}, "pass it as ignore_index"),
        ({"loader": [(IMAGES, LABELS * 0)], "ignore_index": 0}, "every label equals ignore_index"),
        ({"ignore_index": [255]}, "ignore_index must be one integer"),
        ({"ignore_index": 255, "score": torch.eq}, "only to the default accuracy"),
        ({"score": "accuracy"}, "score must be a function"),
        ({"noise_type": "poisson"}, "noise_type must be one of"),
        ({"noise_type": ("shot", "speckle")}, "a curve for each type"),
        ({"read_noise": 0.2}, "noise_type='shot'"),
        ({"score": lambda outputs, _: outputs.mean(0)}, "each of the batch's 23 samples"),
    ],
)
def test_invalid_argument_raises(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        noise_curve(**{"model": model, "loader": [(IMAGES, LABELS)]} | arguments)
