"""Files written by 0.1.0 (`*-1.*`) and 0.2.0 (`*-2.*`) load and reproduce their outputs.

The remaining 0.1.0 files are tested with their modules. CI also runs this on AlbumentationsX.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import stored_cases
import torch
from stored_cases import make_image
from torch import distributions, nn

from normaug import DecoupledNoise
from normaug.distributions import Decoupled, GeneralizedGamma, chi, gamma_distance, max_entropy

STORED_DIRECTORY = Path(__file__).parent / "stored"
EXPECTED_OUTPUTS = json.loads((STORED_DIRECTORY / "outputs-2.json").read_text())


def load_pickle(name):
    return pickle.loads((STORED_DIRECTORY / f"{name}.pickle").read_bytes())


def assert_has_arguments(transform, arguments):
    assert {name: getattr(transform, name) for name in arguments} == arguments


def assert_same_image(actual, expected):
    """Compare with a tolerance: float rounding varies by CPU, and may change a uint8 by 1."""
    actual = np.asarray(actual).ravel()
    if actual.dtype == np.uint8:
        assert np.abs(actual - np.array(expected)).sum() <= 1
    else:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6)


FORMAT_1_ARGUMENTS = {
    "sigma": 0.2,
    "norm": (1.5, 3.0),
    "p": 0.9,
    "clip": True,
    "value_range": (-1, 1),
}
FORMAT_1_ARGUMENTS |= {"channels": (0, 2), "monochrome": True, "sample_ndim": 4}


@pytest.mark.parametrize(
    ("version", "arguments"), [(1, FORMAT_1_ARGUMENTS), (2, stored_cases.TORCH_ARGUMENTS)]
)
def test_torch_transform_pickle_matches_new_transform(version, arguments):
    restored, rebuilt = load_pickle(f"transform-{version}"), DecoupledNoise(**arguments)
    assert_has_arguments(restored, arguments)
    assert repr(restored) == repr(rebuilt)
    video, outputs = torch.zeros(4, 2, 3, 4, 4), []
    for transform in (restored, rebuilt):
        torch.manual_seed(7)
        if version == 1:
            outputs.append(transform(video))
        else:
            outputs.append(transform({"left": video, "right": video})[0]["right"])
    assert outputs[0].any()
    assert torch.equal(*outputs)


@pytest.mark.parametrize(("version", "options"), [(1, {}), (2, {"grain": 2, "train_only": True})])
def test_model_pickle_and_state_dict_load(version, options):
    pickled = torch.load(STORED_DIRECTORY / f"model-{version}.pth", weights_only=False)
    noise = DecoupledNoise(0.05, "fixed", clip=False, **options)
    rebuilt = nn.Sequential(noise, nn.Conv2d(3, 2, 1))
    rebuilt.load_state_dict(torch.load(STORED_DIRECTORY / f"state-dict-{version}.pth"))
    assert repr(pickled) == repr(rebuilt)
    for model in (pickled, rebuilt):  # each has weights of 0.25 and biases of 0.5
        output = model.train()(torch.zeros(3, 200, 200)).detach()
        assert float(output.mean()) == pytest.approx(0.5, abs=0.002)
        assert float(output.std()) == pytest.approx(0.05 * 0.25 * 3**0.5, rel=0.05)


def test_pickle_names_no_private_module():
    assert b"normaug.core" not in pickle.dumps(DecoupledNoise())
    assert b"normaug.kernels" not in pickle.dumps(DecoupledNoise())


@pytest.fixture
def albumentations():
    """Return the installed package and the prefix of the files that it wrote."""
    package = pytest.importorskip("albumentations")
    pytest.importorskip("normaug.albumentations")
    is_albumentationsx = hasattr(package.BasicTransform, "sample_parameters")
    return package, "albumentationsx" if is_albumentationsx else "albumentations"


@pytest.mark.parametrize("file_format", ["pickle", "json", "yaml"])
def test_albumentations_pipeline_reproduces_output(albumentations, file_format):
    package, prefix = albumentations
    if file_format == "pickle":
        pipeline = load_pickle(f"{prefix}-pipeline-2")
    else:
        path = STORED_DIRECTORY / f"{prefix}-pipeline-2.{file_format}"
        pipeline = package.load(path, data_format=file_format)
    # 2.0.8 does not save the seed, and AlbumentationsX binds its stream to the seeding thread.
    if file_format != "pickle" or prefix == "albumentationsx":
        pipeline.set_random_seed(7)
    assert_has_arguments(pipeline[0], stored_cases.ALBUMENTATIONS_ARGUMENTS)
    assert_same_image(pipeline(image=make_image((4, 5, 3)))["image"], EXPECTED_OUTPUTS[prefix])


@pytest.mark.parametrize("index", range(9))
def test_albumentations_replay_reproduces_output(albumentations, index):
    package, prefix = albumentations
    case = json.loads((STORED_DIRECTORY / f"{prefix}-replays-2.json").read_text())[index]
    data = {case["target"]: make_image(case["shape"], case["dtype"])}
    output = package.ReplayCompose.replay(case["replay"], **data)[case["target"]]
    assert_same_image(output.ravel()[:: case["step"]], case["output"])


def test_monai_array_pickle_keeps_last_draw_and_random_state():
    pytest.importorskip("monai")
    transform, image = load_pickle("monai-array-2"), make_image((3, 4, 5))
    assert_has_arguments(transform, stored_cases.MONAI_ARGUMENTS)
    assert_same_image(transform(image, randomize=False), EXPECTED_OUTPUTS["monai-array-repeated"])
    assert_same_image(transform(image), EXPECTED_OUTPUTS["monai-array"])


def test_monai_dictionary_pickle_keeps_random_state():
    pytest.importorskip("monai")
    transform = load_pickle("monai-dictionary-2")
    assert_has_arguments(transform, stored_cases.MONAI_DICTIONARY_ARGUMENTS)
    assert_same_image(
        transform({"t1": make_image((3, 4, 5))})["t1"], EXPECTED_OUTPUTS["monai-dictionary"]
    )


def test_kornia_pickle_keeps_last_parameters():
    pytest.importorskip("kornia")
    transform, batch = load_pickle("kornia-2"), torch.from_numpy(make_image((2, 3, 4, 5)))
    assert_has_arguments(transform, stored_cases.KORNIA_ARGUMENTS)
    assert_same_image(transform(batch, params=transform._params), EXPECTED_OUTPUTS["kornia"])


def test_kornia_parameters_reproduce_output():
    pytest.importorskip("kornia")
    parameters = torch.load(STORED_DIRECTORY / "kornia-params-2.pth", weights_only=False)
    batch = torch.from_numpy(make_image((6, 3, 3, 4)))
    output = load_pickle("kornia-pipeline-2")(batch, params=parameters)
    assert_same_image(output, EXPECTED_OUTPUTS["kornia-params"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("generalized-gamma", GeneralizedGamma(torch.tensor([2.5, 4.0]), 0.7, 1.5)),
        ("max-entropy", max_entropy(100, torch.tensor(0.5)).expand((2,))),
        ("log-normal", Decoupled(distributions.LogNormal(0.0, 0.5), 3)),
        ("chi", chi(12, 0.2)),
        ("gamma-distance", gamma_distance(12, 0.2)),
    ],
)
def test_distribution_pickle_matches_new_distribution(name, expected):
    def compute_statistics(distribution):
        torch.manual_seed(0)
        samples = distribution.expand((3, 2)).rsample()
        divergence = distributions.kl_divergence(distribution, expected)
        moments = distribution.entropy(), distribution.variance
        return samples, distribution.log_prob(samples), divergence, *moments

    restored = load_pickle(f"distribution-{name}-2")
    torch.testing.assert_close(compute_statistics(restored), compute_statistics(expected))


def test_noise_curve_pickle_preserves_fields():
    curve = load_pickle("noise-curve-2")
    assert (curve.sigmas, curve.scores) == ((0, 0.1, 0.5), (1, 0.75, 0.625))
    assert (curve.score_name, curve.count, curve.has_range) == ("accuracy", 8, True)
    assert "0.625" in repr(curve)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm": (1e-7, 2.0)}, "norm="),
        ({"sigma": torch.tensor([0.1, 0.2])}, "sigma must"),
        ({"_parameters": {"sigma": nn.Parameter(torch.tensor(0.1))}}, "sigma requires"),
        ({"sigma": -1, "p": 2}, "sigma must"),
    ],
)
def test_pickle_with_invalid_argument_loads_and_raises_when_called(changes, message):
    # 0.1.0 pickled its `__dict__`, and did not validate an assignment.
    state = load_pickle("transform-1").__getstate__() | changes
    if "_parameters" in changes:
        del state["sigma"]
    transform = DecoupledNoise.__new__(DecoupledNoise)
    transform.__setstate__(state)
    transform = pickle.loads(pickle.dumps(transform))
    assert transform.channels == (0, 2)
    assert "monochrome=True" in repr(transform)
    video = torch.zeros(2, 3, 4, 4)
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        transform(video)
    transform.sigma, transform.norm, transform.p = 0.1, "chi", 1
    assert transform(video).any()
