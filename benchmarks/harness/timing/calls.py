"""Builds the calls to time for one input, using each library's fastest standard usage."""

import functools
import importlib.util
import os
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision.transforms import v2

from normaug import DecoupledNoise, decoupled_noise

os.environ |= {"NO_ALBUMENTATIONS_UPDATE": "1", "ALBUMENTATIONS_NO_TELEMETRY": "1"}

SIGMA = 0.1

TimedCall = Callable[[], object]
AnyTransform = Callable[..., object]


class BenchmarkCase(NamedTuple):
    name: str
    value_count: int
    # keyed by library; "copy" is the lower bound, "baseline" a normaug reference call
    calls: dict[str, TimedCall]


@functools.cache
def get_albumentations_package() -> str | None:
    """Return the distribution that provides `albumentations` (it or AlbumentationsX), or None."""
    if importlib.util.find_spec("albumentations") is None:
        return None
    return metadata.packages_distributions()["albumentations"][0].lower()


@functools.cache
def get_installed_libraries() -> list[str]:
    others = [name for name in ("kornia", "monai") if importlib.util.find_spec(name)]
    return [name for name in (get_albumentations_package(), *others) if name]


def format_case_name(image: Tensor | np.ndarray, note: str = "") -> str:
    dtype = str(image.dtype).removeprefix("torch.")
    return f"{'×'.join(map(str, image.shape))} {dtype}{note and ', '}{note}"


def make_case(
    image: Tensor | np.ndarray, note: str, transforms: Mapping[str, AnyTransform]
) -> BenchmarkCase:
    calls: dict[str, TimedCall] = {
        name: functools.partial(transform, image) for name, transform in transforms.items()
    }
    return BenchmarkCase(format_case_name(image, note), int(np.prod(image.shape)), calls)


def make_tensor_case(
    image: Tensor, note: str = "", normaug_transform: AnyTransform | None = None
) -> BenchmarkCase:
    noise = v2.GaussianNoise(sigma=SIGMA)
    transforms = {
        "normaug": normaug_transform or DecoupledNoise(SIGMA),
        "copy": torch.clone,
        # On the CPU, GaussianNoise is several times slower on non-contiguous input than this copy.
        "torchvision": noise
        if image.is_cuda or image.is_contiguous()
        else lambda x: noise(x.contiguous()),
    }
    if image.is_cuda:
        torch.compiler.reset()  # compile a separate kernel for each input
        transforms["compiled"] = torch.compile(_add_gaussian_noise, dynamic=False)
    elif "kornia" in get_installed_libraries() and image.is_floating_point() and image.ndim <= 4:
        from kornia.augmentation import RandomGaussianNoise

        transforms["kornia"] = RandomGaussianNoise(std=SIGMA, p=1.0)
    return make_case(image, note, transforms)


def _add_gaussian_noise(image: Tensor) -> Tensor:
    if image.is_floating_point():
        return image + SIGMA * torch.randn_like(image)
    noise = 255 * SIGMA * torch.randn_like(image, dtype=torch.float32)
    return (image + noise).round().clamp(0, 255).to(image.dtype)


def make_pil_case(image: PIL.Image.Image) -> BenchmarkCase:
    """No other library accepts PIL images, so time torchvision with a tensor round trip."""
    steps = [v2.PILToTensor(), Tensor.contiguous, v2.GaussianNoise(sigma=SIGMA), v2.ToPILImage()]
    transforms = {"normaug": DecoupledNoise(SIGMA), "torchvision": v2.Compose(steps)}
    calls: dict[str, TimedCall] = {
        name: functools.partial(transform, image) for name, transform in transforms.items()
    }
    name = f"{image.width}×{image.height} PIL {image.mode}"
    return BenchmarkCase(name, np.asarray(image).size, calls | {"copy": image.copy})


def make_albumentations_case(
    image: np.ndarray,
    note: str = "",
    target: str = "image",
    compose: bool = False,
    monochrome: bool = False,
    grain: int = 1,
) -> BenchmarkCase:
    import albumentations

    from normaug.albumentations import DecoupledNoise

    framework_options: dict[str, object] = {"per_channel": not monochrome}
    if grain > 1:
        framework_options["noise_scale_factor"] = 1 / grain
    transforms: dict[str, Any] = {
        "normaug": DecoupledNoise(SIGMA, monochrome=monochrome, grain=grain),
        str(get_albumentations_package()): albumentations.GaussNoise(
            std_range=(SIGMA, SIGMA), p=1.0, **framework_options
        ),
    }
    if compose:
        transforms = {
            name: albumentations.Compose([transform]) for name, transform in transforms.items()
        }
    calls: dict[str, TimedCall] = {
        name: functools.partial(transform, **{target: image})
        for name, transform in transforms.items()
    }
    return BenchmarkCase(format_case_name(image, note), image.size, calls | {"copy": image.copy})


def make_monai_case(image: Tensor) -> BenchmarkCase:
    from monai.data import MetaTensor
    from monai.transforms import RandGaussianNoise

    from normaug.monai import RandDecoupledNoise

    normaug_transform, library_transform = (
        RandDecoupledNoise(1, SIGMA),
        RandGaussianNoise(1, std=SIGMA),
    )
    return make_case(
        MetaTensor(image), "MONAI", {"normaug": normaug_transform, "monai": library_transform}
    )


def make_kornia_case(image: Tensor) -> BenchmarkCase:
    from kornia.augmentation import RandomGaussianNoise

    from normaug.kornia import RandomDecoupledNoise

    normaug_transform, library_transform = (
        RandomDecoupledNoise(SIGMA, p=1.0),
        RandomGaussianNoise(std=SIGMA, p=1.0),
    )
    return make_case(image, "kornia", {"normaug": normaug_transform, "kornia": library_transform})


def make_view_case(view: Tensor | np.ndarray, note: str) -> BenchmarkCase:
    """Compare normaug on the strided `view` with normaug on a contiguous copy."""
    noise = DecoupledNoise(SIGMA)
    contiguous = view.contiguous() if isinstance(view, Tensor) else view.copy()
    case = make_case(view, note, {"normaug": noise})
    case.calls["baseline"] = functools.partial(noise, contiguous)
    return case


def make_option_case(image: Tensor | np.ndarray, note: str, **options: Any) -> BenchmarkCase:
    """Compare normaug with `options` against normaug with default options, on `image`."""
    if "seed" in options:  # only the functional API accepts seed=
        normaug_transform: AnyTransform = functools.partial(decoupled_noise, **options)
        return make_case(image, note, {"normaug": normaug_transform, "baseline": decoupled_noise})
    return make_case(
        image, note, {"normaug": DecoupledNoise(**options), "baseline": DecoupledNoise()}
    )


def make_threading_case(image: Tensor, thread_count: int) -> BenchmarkCase:
    noise = DecoupledNoise(SIGMA)

    def run_with_threads(count: int, image: Tensor) -> None:
        torch.set_num_threads(count)
        noise(image)
        torch.set_num_threads(1)

    counts = {"normaug": thread_count, "on one thread": 1}
    return make_case(
        image, "", {name: functools.partial(run_with_threads, n) for name, n in counts.items()}
    )
