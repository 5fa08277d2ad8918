"""Cases that a loop on one tensor omits: gradients, new shapes, containers and compilation."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from harness.timing import calls
from harness.timing.calls import SIGMA, AnyTransform, BenchmarkCase, TimedCall
from normaug import DecoupledNoise


def _make_case(
    image: Tensor, note: str, make_call: Callable[[AnyTransform], TimedCall]
) -> BenchmarkCase:
    """Time `make_call` of each library's transform. `image` gives the name and the size."""
    transforms = {"normaug": DecoupledNoise(SIGMA), "torchvision": v2.GaussianNoise(sigma=SIGMA)}
    timed_calls = {name: make_call(transform) for name, transform in transforms.items()}
    return BenchmarkCase(calls.format_case_name(image, note), image.numel(), timed_calls)


def make_gradient_case(batch: Tensor) -> BenchmarkCase:
    leaf, gradient = batch.detach().requires_grad_(), torch.ones_like(batch)

    def run_both_passes(transform: Callable[..., Any]) -> object:
        return torch.autograd.grad(transform(leaf), leaf, gradient)

    return _make_case(
        batch, "forward and backward", lambda f: functools.partial(run_both_passes, f)
    )


def _make_varying_shape_case(height: int, width: int) -> BenchmarkCase:
    """Cycle through 961 shapes around (`height`, `width`), which is more than any cache holds."""
    values = torch.rand(3 * (height + 15) * (width + 15))
    shapes = [(3, height + dy, width + dx) for dy in range(-15, 16) for dx in range(-15, 16)]
    images = [values[: torch.Size(shape).numel()].view(shape) for shape in shapes]
    shuffled = [images[index] for index in torch.randperm(len(images))]

    def make_call(transform: AnyTransform) -> TimedCall:
        stream = itertools.cycle(shuffled)
        return lambda: transform(next(stream))

    return _make_case(torch.empty(3, height, width), "a new shape on each call", make_call)


def _make_container_case(image: Tensor, note: str, sample: object) -> BenchmarkCase:
    return _make_case(image, note, lambda transform: functools.partial(transform, sample))


def generate_interface_cases() -> Iterator[BenchmarkCase]:
    batch = torch.rand(8, 3, 160, 160)
    yield make_gradient_case(batch)
    yield _make_varying_shape_case(115, 135)
    yield _make_varying_shape_case(600, 800)
    image = torch.rand(3, 48, 48)
    boxes = tv_tensors.BoundingBoxes(torch.rand(4, 4), format="XYXY", canvas_size=(48, 48))
    target = {"boxes": boxes, "labels": torch.arange(4)}
    yield _make_container_case(image, "in a detection sample", (tv_tensors.Image(image), target))
    yield _make_container_case(image, "in a mapping", {"image": image, "label": 3})
    transforms = {
        "normaug": torch.compile(DecoupledNoise(SIGMA)),
        "torchvision": v2.GaussianNoise(sigma=SIGMA),  # it is several times slower when compiled
    }
    yield calls.make_case(batch, "torch.compile", transforms)
