"""torch.compile, on the CPU and on CUDA when it is present."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from normaug import DecoupledNoise, decoupled_noise, normalized
from normaug.adapters import shared_parameters
from normaug.core.operator_schema import encode_options
from normaug.core.options import Options

DEVICES = ["cpu", *[pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available()]


@pytest.fixture(params=DEVICES)
def device(request):
    torch.compiler.reset()
    return request.param


def compile_full_graph(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def test_one_graph_samples_new_noise_at_any_batch_size(device):
    noise = compile_full_graph(DecoupledNoise(0.1, "fixed", p=0.5, clip=False))
    outputs = [noise(torch.zeros(4, 3, 8, 8, device=device))]
    with torch.compiler.set_stance("fail_on_recompile"):
        outputs += [
            noise(torch.zeros(batch_size, 3, 8, 8, device=device)) for batch_size in (7, 7, 46)
        ]
    samples = torch.cat(outputs).flatten(1)
    noisy_samples = samples[samples.any(1)]
    assert 14 <= len(noisy_samples) <= 50  # false positive rate: 2e-6
    assert len(noisy_samples.unique(dim=0)) == len(noisy_samples)
    assert noisy_samples.square().mean(1).tolist() == pytest.approx(
        [0.01] * len(noisy_samples), rel=1e-4
    )


def test_inductor_gives_each_call_independent_noise_and_correct_gradient(device):
    noise = DecoupledNoise(0.3, "fixed")

    def apply_twice(image):
        return 2 * noise(image), decoupled_noise(image, 0.3, "fixed")

    function, fields = compile_full_graph(apply_twice, "inductor"), []
    for batch_size in (4, 7, 7):
        image = torch.zeros(batch_size, 3, 8, 8, device=device).to(
            memory_format=torch.channels_last
        )
        first, second = function(image.requires_grad_())
        (first + second).sum().backward()
        assert torch.equal(
            image.grad, 2.0 * ((first > 0) & (first < 2)) + ((second > 0) & (second < 1))
        )
        fields += [first[0] / 2, second[0]]
    assert len(torch.stack(fields).detach().unique(dim=0)) == 6


OPTION_SETS = [
    {"noise_type": ("shot", "speckle", "rician"), "read_noise": 0.2, "value_range": (0, 100)},
    {"noise_type": "impulse", "monochrome": 0.5, "sigma": 0.3, "value_range": (0, 100)},
    {"norm": (1.5, 3.0), "p": 0.9, "clip": True, "value_range": (0, 100), "sample_ndim": 4},
    {"channels": [0, 2], "monochrome": True, "value_range": "own", "mean": 0.05, "grain": 1.5},
    {"sigma": (0.1, 0.2), "norm": "chi", "value_range": (0, (90, 120)), "channel_axis": -4},
]


@pytest.mark.parametrize("options", OPTION_SETS)
def test_compiled_output_and_gradient_match_eager(device, options):
    def apply_noise(image, seed):
        return decoupled_noise(image, seed=seed, return_level=True, **options)

    image = 100 * torch.rand(3, 2, 3, 8, 8, device=device)
    results = []
    for function in (apply_noise, compile_full_graph(apply_noise)):
        leaf = image.clone().requires_grad_()
        output, level = function(leaf, 2**64 - 5)
        results.append((output, level, torch.autograd.grad(output.sum(), leaf)))
    torch.testing.assert_close(*results)
    assert (results[0][2][0] == 0).any()

    module = DecoupledNoise(**options, keys="scan", return_level=True)
    output, level = compile_full_graph(module)({"scan": image, "mask": image})
    assert level.shape == results[0][1].shape
    assert not torch.equal(output["scan"], output["mask"])


def test_uint8_with_per_sample_sigma_and_seed_matches_eager(device):
    def apply_noise(image, sigma, seed):
        return decoupled_noise(image, sigma, seed=seed, value_range=normalized(0.0, 0.01))

    image = torch.full((3, 3, 8, 8), 50, dtype=torch.uint8, device=device)
    arguments = image, torch.rand(3, 1, 1, 1, device=device), torch.arange(3, device=device)
    assert torch.equal(compile_full_graph(apply_noise)(*arguments), apply_noise(*arguments))


def test_sigma_and_p_update_without_recompilation(device):
    module = DecoupledNoise(0.1, "fixed", p=0.5, return_level=True, train_only=True)
    noise, batch = compile_full_graph(module), torch.zeros(1000, 1, 2, 2, device=device)
    for step in range(1, 12):  # exceeds the recompile limit of torch.compile
        module.sigma, module.p = step / 100, step / 12
        _, level = noise(batch)
        assert float(level.max()) == pytest.approx(step / 100, rel=1e-4)
        assert abs(level.count_nonzero() - 1000 * step / 12) < 85  # total false positive rate: 1e-6
    module.eval()
    assert not noise(batch)[0].any()


def test_transform_compiles_after_fork(device):
    module = DecoupledNoise(0.1, "fixed", clip=False)
    shared_parameters._allocate_buffers()  # simulate a fork by calling its two hooks
    shared_parameters._attach_to_parents()
    assert compile_full_graph(module)(torch.zeros(3, 8, 8, device=device)).any()


def test_compiled_transform_raises_on_undeclared_value_range():
    with pytest.raises(ValueError, match="value_range"):
        compile_full_graph(DecoupledNoise())(255 * torch.rand(3, 8, 8))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # emitted by opcheck
def test_operators_pass_opcheck(device):
    image = torch.rand(2, 3, 8, 8, device=device).mT.requires_grad_()
    noise_parameters = torch.tensor([0.1, 0.1, 1.0], device=device)
    seed = torch.tensor(1, device=device)
    arguments = (
        noise_parameters,
        seed,
        None,
        None,
        True,
        *encode_options(Options(norm=(1.5, 3.0))),
    )
    torch.library.opcheck(torch.ops.normaug.decoupled_noise, (image, *arguments))


def test_a_graph_traced_without_a_gradient_still_has_one(device):
    def add_speckle(image):
        return decoupled_noise(image, 0.2, "fixed", noise_type="speckle", clip=False, seed=1)

    image = torch.ones(2, 3, 8, 8, device=device)
    traced = make_fx(add_speckle)(image)
    noisy = traced(image.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(noisy.sum(), image)[0], noisy.detach())
