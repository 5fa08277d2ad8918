"""Tests specific to the Triton backend. Without a GPU, they run in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from measures import assert_levels, compute_rms, have_same_bits

triton = pytest.importorskip("triton")

import triton.language as tl
import triton_interpreter
from machine_code import MachineCode

from normaug import normalized
from normaug.core.layout import get_tensor_layout
from normaug.core.options import Options
from normaug.core.value_range import get_dtype_info
from normaug.kernels import (
    gpu,
    reference,
)
from normaug.kernels.gpu import (
    arguments,
    blocks,
    kernels,
    launch,
    reductions,
    rng,
)
from normaug.kernels.interface import CallParameters, NoiseParameters, NoiseResult

HAS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_CUDA else "cpu")
DTYPES = ["uint8", "int8", "uint16", "int16", "float16", "bfloat16", "float32"]
FLOAT32 = get_dtype_info(torch.float32)
PER_CHANNEL_RANGE = normalized((0.1, 0.0, 0.2), (0.8, 1.0, 0.7))
ORIGINAL_GET_ROWS_PER_PROGRAM = launch.get_rows_per_program

pytestmark = [pytest.mark.cuda] * HAS_CUDA


@pytest.fixture(autouse=True)
def _reset_backend(monkeypatch):
    monkeypatch.setattr(gpu, "_kernel_cache", {})
    monkeypatch.setattr(launch, "_failed_keys", set())
    launch.plan_launches.cache_clear()
    if not HAS_CUDA:
        monkeypatch.setattr(gpu, "_is_capturing", lambda device: False)
        triton_interpreter.tune_for_interpreter(monkeypatch)
    with np.errstate(all="ignore"):  # the interpreter computes with NumPy
        yield
    launch.plan_launches.cache_clear()


def make_plan(image, **options):
    return get_tensor_layout(image, Options(**options)).plan


def run_backend(kernel, image, parameters=None, **options):
    parameters = parameters or CallParameters(NoiseParameters(0.2, 0.2, 1.0), seed=3)
    parameters = parameters._replace(return_levels=True)
    return kernel.add_noise(image.to(DEVICE), make_plan(image, **options), parameters)


def test_kernels_compile_within_instruction_budget():
    script = Path(__file__).parents[3] / "tools/build_triton.py"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "| default | 256×3×224×224 | float32 | 2 |" in process.stdout


def test_instruction_count_follows_branches_and_loops():
    listing = [
        "@P0 BRA 0x40",
        "MUFU.COS R0, R1",
        "@P1 BRA 0x10",  # a loop of two instructions
        "BRA 0x50",
        "@P2 LDG.E.128 R4, desc[UR4][R2.64]",
        "EXIT",
        "BRA 0x60",
    ]
    code = MachineCode({16 * index: text for index, text in enumerate(listing)}, 0, 0)
    assert (
        code.count_min_instructions(5),
        code.count_max_instructions(5),
        code.count_max_instructions(5, allow_sampling=False),
    ) == (3, 13, 3)


@triton.jit
def _philox_kernel(seed, words):
    a, b, c, d = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    result = rng.compute_philox(tl.load(seed), a, b, c, d)
    for index in tl.static_range(4):
        tl.store(words + index, result[index])


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # Random123's test vectors
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0xFFFFFFFF] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0_A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_matches_reference_vectors(key, counter, expected):
    words = torch.tensor(counter, device=DEVICE)
    _philox_kernel[(1,)](torch.tensor(key, device=DEVICE), words)
    assert words.tolist() == expected


@triton.jit
def _row_sum_kernel(terms, sums):
    row = tl.program_id(0)
    tl.store(
        sums + row,
        reductions.sum_deterministically(tl.load(terms + 1024 * row + tl.arange(0, 1024))),
    )


@pytest.mark.parametrize("scale", [1e-28, 1.0, 1e4])
def test_deterministic_sum_is_order_independent(scale):
    terms = scale * torch.randn(1024).square()
    shuffled = torch.stack([terms[torch.randperm(1024)] for _ in range(20)]).to(DEVICE)
    sums = torch.zeros(20, device=DEVICE)
    _row_sum_kernel[(20,)](shuffled, sums)
    assert len(sums.unique()) == 1
    assert float(sums[0]) == pytest.approx(float(terms.double().sum()), rel=1e-6, abs=0)


@triton.jit
def _block_offsets_kernel(output, indices, random_parameters, layout, SPEC: tl.constexpr):
    block = blocks.locate_block(
        tl.load(indices), tl.load(indices + 1), random_parameters, layout, SPEC
    )
    offsets = blocks.make_offsets(SPEC)
    memory_offsets = blocks.compute_pointers(0, block, 0, layout, SPEC)
    tl.store(output + offsets, tl.where(blocks.compute_mask(block, offsets), memory_offsets, -1))


@pytest.mark.parametrize("shape", [(9, 3, 2**14 + 1, 2**14), (2, 3, 2**16 + 1, 2**16 + 1)])
@pytest.mark.parametrize("channels", [None, (0, 2)])
def test_last_block_ends_at_last_element_with_int64_offsets(shape, channels):
    image = torch.empty(shape, device="meta")
    plan = make_plan(image, channels=channels)
    specialization, config = arguments.build_config(plan, plan.compute_sample_size(image.numel()))
    indices = torch.tensor(
        [len(image) - 1, config.layout.block_count - 1], dtype=torch.int32, device=DEVICE
    )
    random_parameters = arguments.make_random_parameters(
        CallParameters(NoiseParameters(0.1, 0.1, 1.0)), indices[0]
    )
    output = torch.zeros(specialization.BLOCK_SIZE, dtype=torch.int64, device=DEVICE)
    _block_offsets_kernel[(1,)](output, indices, random_parameters, config.layout, specialization)
    offsets = output[output != -1].tolist()
    assert offsets
    assert offsets == list(range(image.numel() - len(offsets), image.numel()))


OPTIONS = [
    {},
    {"clip": True, "mean": -0.1},
    {"value_range": PER_CHANNEL_RANGE},
    {"value_range": PER_CHANNEL_RANGE, "channels": (1, 2), "monochrome": True, "mean": 0.1},
    {"value_range": "own", "channels": (0, 2)},
    {"value_range": "own", "monochrome": True},
]


def make_edge_case_batch(shape, layout):
    """Return 3 samples: in range, with overshoots and non-finite values, and with outliers."""
    batch = torch.rand(3, *shape)
    batch[1, ..., 0, :4] = torch.tensor([1.2, -0.2, torch.nan, -torch.inf])
    batch[2, ..., -1, -20:, :] += 2
    return batch if layout == "planar" else batch.movedim(-3, -1).contiguous().movedim(-1, -3)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("layout", ["planar", "interleaved"])
@pytest.mark.parametrize("shape", [(2, 3, 9, 11), (2, 3, 61, 45)])
def test_output_matches_reference_kernel_for_same_direction(shape, layout, options):
    """With `grain`, both backends get the direction from `reference.sample_direction`."""
    batch = make_edge_case_batch(shape, layout)
    options = options | {"norm": "fixed", "grain": 1.5, "sample_ndim": 4}
    actual, expected = (run_backend(kernel, batch, **options) for kernel in (launch, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6, equal_nan=True)


@pytest.mark.skipif(HAS_CUDA, reason="rows per program differ only in the interpreter")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 61, 71), OPTIONS[0]),
        ((3, 61, 71), OPTIONS[2]),
        ((3, 91, 93), OPTIONS[3]),
        ((3, 61, 71), OPTIONS[4]),
        ((3, 30, 9), OPTIONS[4]),
    ],
)
def test_output_is_independent_of_rows_per_program(monkeypatch, shape, options):
    batch = make_edge_case_batch(shape, "planar")
    many_rows = run_backend(launch, batch, **options)
    monkeypatch.setattr(launch, "get_rows_per_program", ORIGINAL_GET_ROWS_PER_PROGRAM)
    launch.plan_launches.cache_clear()
    one_row = run_backend(launch, batch, **options)
    assert all(map(have_same_bits, many_rows, one_row))


@pytest.mark.skipif(HAS_CUDA, reason="recording counters requires the interpreter")
def test_philox_counters_are_unique(monkeypatch):
    counters, compute_philox = [], rng.compute_philox

    def record_counters(seed, *counter):
        words = [word.handle.data if isinstance(word, tl.tensor) else word for word in counter]
        words = [getattr(word, "value", word) for word in words]
        counters.extend(set(np.broadcast(*words)))  # clamped row indices repeat the last row
        return compute_philox(seed, *counter)

    monkeypatch.setattr(rng, "compute_philox", record_counters)
    run_backend(launch, torch.zeros(2, 1, 2, 4096), clip=False)
    assert len(set(counters)) == len(counters) > 4096
    assert all(last_word != 0 for *_, last_word in counters)  # torch's generator uses 0


@pytest.mark.parametrize("size", [4096, 4097, 2 * 4096 - 1, 2 * 4096 - 13])
def test_norm_is_exact_at_every_alignment(size):
    noise, levels = run_backend(launch, torch.zeros(17, 1, 1, size), clip=False)
    assert_levels(compute_rms(noise.cpu()), levels.cpu(), rtol=2e-6)
    assert noise.all()


def test_norm_is_exact_when_block_energies_span_several_chunks():
    noise, levels = run_backend(launch, torch.zeros(2, 1, 70, 4096), clip=False)
    assert_levels(compute_rms(noise.cpu()), levels.cpu(), rtol=1e-5)


def test_single_block_output_does_not_depend_on_return_levels():
    image = torch.rand(4, 3, 8, 8, device=DEVICE)
    parameters = CallParameters(NoiseParameters(0.2, 0.2, 1.0), seed=3)
    output = launch.add_noise(image, make_plan(image), parameters).values
    assert torch.equal(output, run_backend(launch, image, parameters).values)


def test_tensor_and_scalar_noise_parameters_give_equal_output():
    image, strength = torch.rand(40, 1, 4, 4), NoiseParameters(0.1, 0.3, 0.6)
    expected, actual = (
        run_backend(launch, image, CallParameters(argument, seed=1), norm="chi")
        for argument in (strength, torch.tensor(strength, device=DEVICE))
    )
    assert all(map(torch.equal, expected, actual))


@pytest.mark.parametrize(
    ("dtype", "channel_count", "options", "expected"),
    [
        *[(dtype, 3, {"value_range": (0, 100)}, True) for dtype in DTYPES],
        *[("float32", 3, options | {"grain": 2}, True) for options in OPTIONS],
        ("float32", 200, {"monochrome": True}, True),
        ("float32", 200, {"channels": range(32), "value_range": (0, range(1, 201))}, True),
        ("float32", 200, {"channels": range(33)}, False),
        ("float32", 33, {"value_range": (0, range(1, 34))}, False),
        ("float64", 3, {}, False),
        ("int32", 3, {"value_range": (0, 100)}, False),
    ],
)
def test_supports_checks_dtype_and_channel_entry_count(dtype, channel_count, options, expected):
    image = torch.empty(channel_count, 8, 8, dtype=getattr(torch, dtype))
    assert launch.supports_plan(make_plan(image, channel_axis=-3, **options)) == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_self_test_passes_without_changing_torch_rng_state(dtype):
    state = torch.get_rng_state()
    assert gpu.load_kernel(DEVICE, get_dtype_info(getattr(torch, dtype))) is launch
    assert torch.equal(state, torch.get_rng_state())


CORRUPTIONS = {
    "level": lambda clean, noisy, levels: (clean + 1.1 * (noisy - clean), 1.1 * levels),
    "norm": lambda clean, noisy, levels: (clean + 0.98 * (noisy - clean), levels),
    "direction": lambda clean, noisy, levels: (clean - (noisy - clean).abs(), levels),
    "range": lambda clean, noisy, levels: (noisy + 0.01, levels),
}


@pytest.mark.parametrize("fault", CORRUPTIONS)
def test_self_test_fails_on_incorrect_output(monkeypatch, fault):
    original_launch = launch.launch_kernels

    def launch_with_corruption(samples, plan, parameters):
        is_corrupted = plan.dtype is FLOAT32
        result = original_launch(samples, plan, parameters)
        return NoiseResult(*CORRUPTIONS[fault](samples, *result)) if is_corrupted else result

    monkeypatch.setattr(launch, "launch_kernels", launch_with_corruption)
    with pytest.warns(RuntimeWarning, match=f"float32.*falling back.*incorrect {fault}\\."):
        assert gpu.load_kernel(DEVICE, FLOAT32) is None
    assert gpu.load_kernel(DEVICE, FLOAT32) is None  # cached, so no second warning
    assert gpu.load_kernel(DEVICE, get_dtype_info(torch.uint8)) is launch


class FailingKernel:
    def __getitem__(self, grid):
        raise RuntimeError("ptxas failed")


def test_self_test_fails_on_compilation_error(monkeypatch):
    monkeypatch.setattr(kernels, "block_energy_kernel", FailingKernel())
    with pytest.warns(RuntimeWarning, match="ptxas failed"):
        assert gpu.load_kernel(DEVICE, FLOAT32) is None


def test_compilation_error_makes_all_plans_fall_back_to_reference(monkeypatch):
    monkeypatch.setattr(kernels, "min_max_kernel", FailingKernel())
    image = torch.rand(2, 3, 8, 8)
    with pytest.warns(RuntimeWarning, match="ptxas failed"):
        first = run_backend(launch, image, value_range="own")
    assert torch.equal(first.values, run_backend(reference, image, value_range="own").values)
    assert torch.equal(run_backend(launch, image).values, run_backend(reference, image).values)


def test_load_kernel_returns_none_silently_without_triton(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert gpu.load_kernel(DEVICE, FLOAT32) is None


def test_self_test_is_deferred_during_graph_capture(monkeypatch):
    capturing = iter([True, False, True])
    monkeypatch.setattr(gpu, "_is_capturing", lambda device: next(capturing))
    assert [gpu.load_kernel(DEVICE, FLOAT32) for _ in range(3)] == [None, launch, launch]


def test_out_of_memory_is_not_cached_as_self_test_failure(monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(launch, "launch_kernels", raise_out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            gpu.load_kernel(DEVICE, FLOAT32)
    assert gpu.load_kernel(DEVICE, FLOAT32) is launch
