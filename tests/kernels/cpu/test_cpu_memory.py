"""Addresses, output allocation and memory use of the CPU kernel."""

import tracemalloc

import numpy as np
import pytest
import torch

from normaug import decoupled_noise
from normaug.kernels.cpu import grain, launch
from normaug.kernels.cpu.compiler import memory


def test_get_address_matches_ctypes_data():
    for array in (np.zeros(9), np.zeros((4, 5))[::-1, 2:], np.frombuffer(b"read only", np.uint8)):
        assert memory.get_address(array) == array.ctypes.data


def test_huge_page_output_behaves_like_torch_allocation():
    image = torch.rand(2, 3, 600, 600, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    out = decoupled_noise(image, seed=1)
    assert (out.stride(), out.data_ptr() % 64, out._is_view()) == (image.stride(), 0, False)
    assert torch.equal(out[0], decoupled_noise(image[0], seed=1))


def measure_memory(run_workload):
    """Return the retained and peak bytes of `run_workload`, including kernel scratch memory."""
    run_workload()  # warm-up, to exclude compilation
    launch._get_launcher.cache_clear()
    tracemalloc.start()
    run_workload()
    measured = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return measured


@pytest.mark.parametrize("options", [{}, {"monochrome": True}, {"noise_type": "rician"}])
def test_images_of_all_sizes_share_one_kernel_configuration(options):
    images = [torch.rand(3, height, width) for height, width in [(5, 6), (130, 97), (40, 52)]]
    launch._get_launcher.cache_clear()
    outputs = [decoupled_noise(image, seed=1, **options) for image in images]
    assert launch._get_launcher.cache_info().misses == 1
    for image, output in zip(images, outputs, strict=True):
        launch._get_launcher.cache_clear()
        assert torch.equal(decoupled_noise(image, seed=1, **options), output)


@pytest.mark.parametrize(
    ("call_count", "options"), [(1100, {}), (30, {"monochrome": True, "channel_axis": -1})]
)
def test_retained_memory_is_bounded_for_many_input_shapes(call_count, options):
    def run_workload():
        for extra in range(call_count):
            decoupled_noise(np.zeros((1, 2, 16000 + extra), "f4"), **options)

    retained_bytes, _ = measure_memory(run_workload)
    assert retained_bytes < 6e6


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (np.zeros((1, 1, 5_000_000), np.uint8), {}),
        (np.zeros((1_000_000, 1), np.uint8), {"sigma": torch.zeros(1_000_000), "sample_ndim": 1}),
        (np.zeros((1000, 1000, 3), np.uint8)[::-1, 5:, ::-1], {}),
    ],
)
def test_peak_memory_is_close_to_output_size(image, options):
    _, peak_bytes = measure_memory(lambda: decoupled_noise(image, **options))
    assert image.nbytes < peak_bytes < image.nbytes + 300_000


@pytest.mark.parametrize("noise_type", ["shot", "speckle", "rician", "impulse"])
def test_noise_types_need_no_memory_beyond_the_output(noise_type):
    image = np.full((1000, 1000, 3), 128, np.uint8)
    _, peak_bytes = measure_memory(lambda: decoupled_noise(image, noise_type=noise_type))
    assert image.nbytes < peak_bytes < image.nbytes + 300_000


def test_grain_on_a_large_image_stores_only_its_low_resolution_noise():
    image = np.zeros((2000, 2000, 3), np.uint8)
    _, peak_bytes = measure_memory(lambda: decoupled_noise(image, grain=2))
    assert peak_bytes < 2.2 * image.nbytes


@pytest.mark.parametrize("noise_type", ["additive", "rician"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 400, 301), {"grain": 2}),
        ((700, 201, 3), {"grain": (1, 3), "channel_axis": -1}),
        ((1, 20_001, 5), {"grain": (1.5, 1)}),
        ((3, 2, 600, 70), {"grain": 2.5, "sample_ndim": 4}),
        ((2, 70, 50, 51), {"grain": 2, "channel_axis": -4}),
        ((2, 900, 9, 11), {"grain": (1, 2, 2), "channel_axis": -4}),
    ],
)
def test_grain_does_not_depend_on_the_band_size(monkeypatch, noise_type, shape, options):
    image, options = torch.full(shape, 0.5), options | {"noise_type": noise_type, "seed": 1}
    expected = decoupled_noise(image, **options)
    monkeypatch.setattr(grain, "_MAX_RETAINED_SIZE", 0)
    monkeypatch.setattr(grain, "_BAND_SIZE", 1)
    launch._get_launcher.cache_clear()
    actual = decoupled_noise(image, **options)
    launch._get_launcher.cache_clear()
    assert torch.equal(actual, expected)
