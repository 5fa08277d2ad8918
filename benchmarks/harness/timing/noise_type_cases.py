"""Cases for the noise types other than additive, beside each library's counterpart."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torchvision.io import decode_image
from torchvision.transforms.v2 import functional

from harness.timing import calls
from harness.timing.calls import SIGMA, BenchmarkCase, TimedCall
from harness.training import data
from normaug import DecoupledNoise, decoupled_noise

GAIN = SIGMA**2
READ_NOISE = 0.2
DARK_EXPOSURE = 0.05  # 5 photons at the maximum, so the Poisson sampler takes its slower branch


def _add_impulse_noise(image: Tensor) -> Tensor:
    uniform = torch.rand_like(image)
    return image.masked_fill(uniform < GAIN, 0).masked_fill_(uniform > 1 - GAIN, 1)


# What one would write in torch, in place where that is possible. deepinv uses these formulas.
TORCH_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "shot": lambda x: torch.poisson(x / GAIN).mul_(GAIN),
    "Poisson-Gaussian": lambda x: (
        torch.poisson(x / GAIN).mul_(GAIN).add_(torch.randn_like(x), alpha=READ_NOISE * SIGMA)
    ),
    "rician": lambda x: torch.hypot(
        x.add(torch.randn_like(x), alpha=SIGMA), torch.randn_like(x).mul_(SIGMA)
    ),
    "speckle": lambda x: x.addcmul(x, torch.randn_like(x), value=SIGMA),
    "impulse": _add_impulse_noise,
}


def _apply_formula(formula: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
    if image.is_floating_point():
        return formula(image).clamp_(0, 1)
    return formula(image / 255).clamp_(0, 1).mul_(255).round_().to(image.dtype)


def _make_framework_calls(name: str, image: Tensor) -> dict[str, TimedCall]:
    """Return the installed frameworks' transforms for the type `name`, at a matched strength."""
    libraries, amount = calls.get_installed_libraries(), (2 * GAIN, 2 * GAIN)
    framework_calls: dict[str, TimedCall] = {}
    if package := calls.get_albumentations_package():
        import albumentations

        half_width = 3**0.5 * SIGMA
        transforms = {
            "shot": albumentations.ShotNoise((GAIN, GAIN), p=1),
            "speckle": albumentations.MultiplicativeNoise(
                (1 - half_width, 1 + half_width), per_channel=True, elementwise=True, p=1
            ),
            "impulse": albumentations.SaltAndPepper(amount, p=1),
        }
        if name in transforms:
            array = image.movedim(0, -1).contiguous().numpy()
            framework_calls[package] = functools.partial(transforms[name], image=array)
    if name == "impulse" and "kornia" in libraries and image.is_floating_point():
        from kornia.augmentation import RandomSaltAndPepperNoise

        framework_calls["kornia"] = functools.partial(RandomSaltAndPepperNoise(amount, p=1), image)
    if name == "rician" and "monai" in libraries:
        from monai.transforms import RandRicianNoise

        rician = RandRicianNoise(1, std=SIGMA, sample_std=False)
        framework_calls["monai"] = functools.partial(rician, image)
    return framework_calls


def make_noise_type_case(name: str, image: Tensor, note: str = "") -> BenchmarkCase:
    """Compare the type `name` of `TORCH_FORMULAS` on `image`."""
    if name == "Poisson-Gaussian":
        noise = DecoupledNoise(SIGMA, "fixed", noise_type="shot", read_noise=READ_NOISE)
    else:
        noise = DecoupledNoise(SIGMA, "fixed", noise_type=name)
    transforms: dict[str, calls.AnyTransform] = {
        "normaug": noise,
        "torch": functools.partial(_apply_formula, TORCH_FORMULAS[name]),
    }
    case = calls.make_case(image, name + note, transforms)
    if image.is_cpu:
        case.calls.update(_make_framework_calls(name, image))
    return case


def _make_sigma_map_case(image: Tensor, note: str) -> BenchmarkCase:
    sigma = SIGMA * torch.rand(image.shape)
    transforms: dict[str, calls.AnyTransform] = {
        "normaug": functools.partial(decoupled_noise, sigma=sigma, norm="fixed"),
        "torch": functools.partial(_apply_formula, lambda x: x.addcmul(sigma, torch.randn_like(x))),
    }
    return calls.make_case(image, "a sigma for each value" + note, transforms)


def generate_noise_type_cases() -> Iterator[BenchmarkCase]:
    photograph = decode_image(str(data.get_bundled_files(["astronaut.png"])[0]), "RGB")
    for side in (224, 1024):
        bright = functional.resize(photograph, [side, side]).contiguous()
        for note, pixels in (("", bright), (", dark", (DARK_EXPOSURE * bright).round().byte())):
            for image in (pixels, pixels / 255):
                yield from (make_noise_type_case(name, image, note) for name in TORCH_FORMULAS)
                yield _make_sigma_map_case(image, note)
