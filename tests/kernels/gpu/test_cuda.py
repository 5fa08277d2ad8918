"""Tests that require a CUDA device. Tests that use the `kernel` fixture also run on it."""

import contextlib

import pytest
import torch

from normaug import DecoupledNoise, decoupled_noise, normalized
from normaug.core import range_validation
from normaug.core.value_range import get_dtype_info
from normaug.kernels import gpu

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

OPTIONS = [
    {},
    {"p": 0.5, "channels": [0, 2], "monochrome": True},
    {"value_range": normalized((0.5, 0.4, 0.3), 0.25), "mean": 0.1},
    {"value_range": "own", "grain": 2},
]


@pytest.fixture(params=["triton", "torch"])
def _select_kernel(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(gpu, "load_kernel", lambda device, dtype: None)
    else:
        assert gpu.load_kernel(torch.device("cuda", 0), get_dtype_info(torch.float32)) is not None


@pytest.fixture(autouse=True)
def _reset_validation_schedule():
    range_validation._get_call_counter.cache_clear()


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def compute_rms(noise):
    return float(noise.double().square().mean().sqrt())


@pytest.mark.usefixtures("_select_kernel")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("options", OPTIONS)
def test_calls_do_not_synchronize(options):
    image, sigma = torch.rand(8, 3, 128, 128, device="cuda"), torch.rand(8, device="cuda")
    noise = DecoupledNoise(**options)  # never moved to the device

    def call_both_apis():
        return noise(image), *decoupled_noise(image, sigma, seed=1, return_level=True, **options)

    for _ in range(range_validation.INITIAL_CALL_COUNT):
        call_both_apis()
    with forbid_synchronization():
        assert all(output.is_cuda for output in call_both_apis())


@pytest.mark.usefixtures("_select_kernel")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("seed_location", ["cuda", "cpu", "pinned"])
def test_per_sample_seeds_determine_noise_without_synchronizing(seed_location):
    batch, seeds = torch.rand(4, 3, 99, 99, device="cuda"), torch.tensor([5, 6, 7, 2**40])
    expected = [decoupled_noise(batch[index], seed=int(seeds[index])) for index in range(4)]
    seeds = seeds.pin_memory() if seed_location == "pinned" else seeds.to(seed_location)
    with forbid_synchronization():
        output = decoupled_noise(batch, seed=seeds)
    seeds.zero_()  # the caller may overwrite `seeds` immediately
    torch.testing.assert_close(output, torch.stack(expected), rtol=0, atol=2e-7)


def test_seeded_output_is_bitwise_equal_at_any_alignment():
    batch = torch.rand(1 + 4 * 3 * 299 * 299, device="cuda")[1:].view(4, 3, 299, 299)
    first = decoupled_noise(batch, seed=1)
    assert all(torch.equal(first, decoupled_noise(batch.clone(), seed=1)) for _ in range(20))
    assert torch.equal(first, decoupled_noise(batch, seed=1, clip=False).clamp(0, 1))


def capture_graph(function, warm_up=True):
    """Capture `function` in a CUDA graph. Return it and the output that replays overwrite."""
    if warm_up:
        with torch.cuda.stream(torch.cuda.Stream()):
            function()
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def is_resampled_on_replay(graph, output):
    graph.replay()
    first = output.detach().clone()
    graph.replay()
    return not torch.equal(first, output)


@pytest.mark.usefixtures("_select_kernel")
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("image_size", [16, 128])
def test_graph_replay_resamples_noise(image_size, options):
    image, noise = (
        torch.rand(32, 3, image_size, image_size, device="cuda"),
        DecoupledNoise(**options),
    )
    assert is_resampled_on_replay(*capture_graph(lambda: noise(image)))


@pytest.mark.usefixtures("_select_kernel")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_graph_replay_gradient_matches_resampled_noise(dtype):
    image = torch.zeros(4, 3, 64, 64, dtype=dtype, device="cuda")

    def compute_output_and_gradient():
        leaf = image.detach().requires_grad_()
        output = decoupled_noise(leaf, 0.1, "fixed")
        return output, torch.autograd.grad(output.sum(), leaf)[0]

    graph, (output, gradient) = capture_graph(compute_output_and_gradient)
    assert is_resampled_on_replay(graph, output)
    assert torch.equal(gradient, (output > 0).to(dtype))


def test_first_call_works_during_graph_capture(monkeypatch):
    monkeypatch.setattr(gpu, "_kernel_cache", {})
    image = torch.zeros(4, 3, 64, 64, device="cuda")
    graph, output = capture_graph(
        lambda: decoupled_noise(image, 0.1, "fixed", clip=False), warm_up=False
    )
    assert is_resampled_on_replay(graph, output)
    assert compute_rms(output) == pytest.approx(0.1, rel=1e-4)
    assert gpu.load_kernel(image.device, get_dtype_info(image.dtype)) is not None


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_cpu_seed_tensor_raises_during_graph_capture():
    image = torch.zeros(4, 3, 8, 8, device="cuda")
    with pytest.raises(ValueError, match="CUDA graph"):
        capture_graph(lambda: decoupled_noise(image, seed=torch.arange(4)))


@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_invalid_range_raises_in_the_same_call(mode):
    noise = DecoupledNoise()
    if mode != "eager":
        noise = torch.compile(noise, mode=mode, fullgraph=True)
    with pytest.raises(ValueError, match=r"value_range=\(0, 255\)"):
        noise(255 * torch.rand(4, 3, 32, 32, device="cuda"))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_reduce_overhead_accepts_seeds_and_sigmas_on_the_cpu():
    image = torch.rand(4, 3, 64, 64, device="cuda")
    compiled = torch.compile(decoupled_noise, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):  # warm-up, capture, then replays
        seeds, sigmas = torch.randint(2**62, (4,)), 0.2 * torch.rand(4)
        expected = decoupled_noise(image, sigmas, seed=seeds)
        assert torch.equal(compiled(image, sigmas, seed=seeds), expected)


def test_noise_tensor_is_not_allocated():
    image, noise = torch.rand(64, 3, 224, 224, device="cuda"), DecoupledNoise()
    noise(image)
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    noise(image)
    assert torch.cuda.max_memory_allocated() - baseline_bytes < 1.5 * image.nbytes


def test_launch_uses_current_stream_and_input_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    decoupled_noise(torch.zeros(3, 256, 256, device=device), 0.1, "fixed", clip=False)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        image = torch.ones(3, 256, 256, device=device)
        torch.cuda._sleep(100_000_000)  # a launch on another stream would run before `zero_`
        output = decoupled_noise(image.zero_(), 0.1, "fixed", clip=False)
    stream.synchronize()
    assert output.device == device
    assert compute_rms(output) == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("shape", [(3, 1, 2**15, 2**15), (3, 2**15, 2**15)])
def test_offsets_beyond_int32_do_not_overflow(shape):
    if torch.cuda.mem_get_info()[0] < 8e9:
        pytest.skip("requires 8 GB of free GPU memory")
    output = decoupled_noise(torch.full(shape, 128, dtype=torch.uint8, device="cuda"), 0.1, "fixed")
    first, *_, last = (row.float() - 128 for row in output.view(-1, 2**20)[[0, -1]])
    assert compute_rms(last) == pytest.approx(25.5, rel=0.01)
    assert abs(float((first * last).mean())) < 5
