"""Every noise type and option through every interface, beside that interface's Gaussian noise."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import v2

from harness.results import Results
from harness.timing import calls
from harness.timing.calls import SIGMA, BenchmarkCase, TimedCall
from harness.training.tables import format_markdown
from normaug import DecoupledNoise, decoupled_noise

SHAPES = [(3, 45, 61), (3, 523, 771)]
OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    **{name: {"noise_type": name} for name in ("shot", "speckle", "rician", "impulse")},
    "Poisson-Gaussian": {"noise_type": "shot", "read_noise": 0.5},
    "four types": {"noise_type": ("additive", "shot", "impulse", "speckle")},
    "monochrome": {"monochrome": True},
    "monochrome 0.4": {"monochrome": 0.4},
    "grain 2": {"grain": 2},
    "two channels": {"channels": (0, 2)},
    "own range": {"value_range": "own"},
    "mean": {"mean": 0.02},
}
_PEER_SUFFIX = "'s own"


def _make_call_pairs(image: Tensor, options: dict[str, Any]) -> dict[str, tuple[TimedCall, ...]]:
    """Return a normaug call with `options` and a Gaussian noise call, for each interface."""

    def bind_input(transforms: list[Any], *inputs: object, **targets: object) -> Any:
        return tuple(functools.partial(each, *inputs, **targets) for each in transforms)

    function = functools.partial(decoupled_noise, sigma=SIGMA, **options)
    transforms = [DecoupledNoise(SIGMA, **options), v2.GaussianNoise(sigma=SIGMA)]
    torch.compiler.reset()  # or the many variants would reach the recompilation limit
    pairs = {
        "torchvision": bind_input(transforms, image),
        "function": bind_input([function, v2.functional.gaussian_noise], image),
        # torchvision's noise is several times slower when compiled, so it stays eager.
        "torch.compile": bind_input([torch.compile(transforms[0]), transforms[1]], image),
    }
    if calls.get_albumentations_package():
        from albumentations import GaussNoise

        from normaug.albumentations import DecoupledNoise as AlbumentationsNoise

        transforms = [AlbumentationsNoise(SIGMA, **options), GaussNoise((SIGMA, SIGMA), p=1.0)]
        array = image.permute(1, 2, 0).contiguous().numpy()
        pairs["albumentations"] = bind_input(transforms, image=array)
    if "kornia" in calls.get_installed_libraries():
        from kornia.augmentation import RandomGaussianNoise

        from normaug.kornia import RandomDecoupledNoise

        transforms = [
            RandomDecoupledNoise(SIGMA, p=1.0, **options),
            RandomGaussianNoise(std=SIGMA, p=1.0),
        ]
        pairs["kornia"] = bind_input(transforms, image[None])
    if "monai" in calls.get_installed_libraries():
        from monai.data import MetaTensor
        from monai.transforms import RandGaussianNoise

        from normaug.monai import RandDecoupledNoise

        transforms = [RandDecoupledNoise(1, SIGMA, **options), RandGaussianNoise(1, std=SIGMA)]
        pairs["MONAI"] = bind_input(transforms, MetaTensor(image))
    return pairs


def generate_matrix_cases() -> Iterator[BenchmarkCase]:
    for shape in SHAPES:
        image = torch.rand(shape)
        for note, options in OPTIONS.items():
            timed_calls: dict[str, TimedCall] = {}
            for interface, (call, peer_call) in _make_call_pairs(image, options).items():
                timed_calls |= {interface: call, interface + _PEER_SUFFIX: peer_call}
            yield BenchmarkCase(calls.format_case_name(image, note), image.numel(), timed_calls)


def format_matrix_table(cases: list[Results]) -> str:
    """Format the speedup of each of `cases` through each interface."""
    interfaces = [name for name in cases[0]["ns"] if not name.endswith(_PEER_SUFFIX)]

    def format_speedup(times: Results, interface: str) -> str:
        return f"{times[interface + _PEER_SUFFIX]['min'] / times[interface]['min']:.1f}x"

    rows = [
        [case["name"], *(format_speedup(case["ns"], name) for name in interfaces)] for case in cases
    ]
    return format_markdown(["input", *interfaces], rows)
