"""`noise_curve`, the distributions and previews, beside the torch code that each replaces."""

import functools
from collections.abc import Iterator

import PIL.Image
import torch
from torch import Tensor
from torch.distributions import Independent, Normal
from torchvision.transforms import v2
from torchvision.utils import make_grid

import normaug
from harness.timing.calls import SIGMA, BenchmarkCase, TimedCall, format_case_name
from normaug.distributions import max_entropy
from normaug.evaluation.sweep import DEFAULT_SIGMAS
from normaug.preview import DEFAULT_COUNT, DEFAULT_NORMS, DEFAULT_SIZE

_BATCH_COUNT = 4


def _make_case(values: Tensor, note: str, call: TimedCall, torch_call: TimedCall) -> BenchmarkCase:
    timed_calls = {"normaug": call, "torch": torch_call}
    return BenchmarkCase(format_case_name(values, note), values.numel(), timed_calls)


def _make_curve_case(shape: tuple[int, ...]) -> BenchmarkCase:
    """Use a model that takes almost no time, so that the evaluation itself is timed."""
    images, labels = torch.rand(shape), torch.randint(3, shape[:1])
    loader = list(zip(images.chunk(_BATCH_COUNT), labels.chunk(_BATCH_COUNT), strict=True))

    def predict_logits(batch: Tensor) -> Tensor:
        return batch[:, :, 0, 0]

    def count_correct() -> list[int]:
        return [
            sum(
                int(
                    (predict_logits(v2.functional.gaussian_noise(x, 0, sigma)).argmax(1) == y).sum()
                )
                for x, y in loader
            )
            for sigma in DEFAULT_SIGMAS[1:]  # sigma 0 needs no noise
        ]

    call = functools.partial(normaug.noise_curve, predict_logits, loader, progress=False)
    return _make_case(images, "noise_curve", call, count_correct)


def _generate_distribution_cases(count: int, dimension: int) -> Iterator[BenchmarkCase]:
    distributions = [
        max_entropy(dimension, SIGMA),
        Independent(Normal(torch.zeros(dimension), SIGMA), 1),
    ]
    values = distributions[0].sample((count,))
    for method, argument in (("sample", (count,)), ("log_prob", values)):
        timed_calls = [functools.partial(getattr(each, method), argument) for each in distributions]
        yield _make_case(values, method, *timed_calls)


def _make_preview_case(height: int, width: int) -> BenchmarkCase:
    """Compare with a grid of as many noisy thumbnails, which has no captions."""
    pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8)
    image = PIL.Image.fromarray(pixels.numpy())

    def render_grid() -> object:
        resized = v2.functional.resize(image, None, max_size=DEFAULT_SIZE)
        thumbnail = v2.functional.pil_to_tensor(resized).contiguous()
        copies = thumbnail.expand(len(DEFAULT_NORMS) * DEFAULT_COUNT, -1, -1, -1)
        return v2.functional.to_pil_image(make_grid(v2.functional.gaussian_noise(copies)))

    call = functools.partial(normaug.sorted_samples, image)
    return _make_case(pixels, "sorted_samples", call, render_grid)


def generate_tool_cases() -> Iterator[BenchmarkCase]:
    yield _make_curve_case((200, 3, 28, 36))
    yield _make_curve_case((24, 3, 250, 300))
    yield from _generate_distribution_cases(64, 100)
    yield from _generate_distribution_cases(50, 60_000)
    yield _make_preview_case(200, 300)
    yield _make_preview_case(3000, 4000)
