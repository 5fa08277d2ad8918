"""The speed benchmark's inputs, by group. Generators allocate each just before it is timed.

Group names and case names are keys in stored results.
"""

from collections.abc import Callable, Iterator

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision import tv_tensors

import normaug
from harness.timing import calls, interface_cases, noise_type_cases, option_matrix, tool_cases
from harness.timing.calls import BenchmarkCase
from normaug import DecoupledNoise

SHAPES = [(1, 28, 28), (3, 32, 32), (3, 224, 224), (3, 427, 641), (3, 1024, 1024), (3, 2160, 3840)]
IMAGE_SHAPE = (3, 300, 400)
NORMALIZED = normaug.normalized(0.45, 0.23)
DTYPES = (torch.uint8, torch.float32)

CaseIterator = Iterator[BenchmarkCase]


def make_image(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Tensor:
    gray_levels = torch.randint(256, shape, dtype=torch.uint8, device=device)
    return gray_levels.to(dtype).div_(255) if dtype.is_floating_point else gray_levels.to(dtype)


def make_array(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    return make_image(shape, dtype).movedim(-3, -1).contiguous().numpy()


def generate_tensor_cases() -> CaseIterator:
    for shape in SHAPES:
        yield from (calls.make_tensor_case(make_image(shape, dtype)) for dtype in DTYPES)


def generate_array_cases() -> CaseIterator:
    if not calls.get_albumentations_package():
        return
    for shape in SHAPES:
        yield from (calls.make_albumentations_case(make_array(shape, dtype)) for dtype in DTYPES)


def generate_framework_cases() -> CaseIterator:
    if "monai" in calls.get_installed_libraries():
        for shape in ((1, 128, 128, 128), (3, 224, 224), (3, 32, 32)):
            yield calls.make_monai_case(make_image(shape, torch.float32))
    if "kornia" in calls.get_installed_libraries():
        for shape in ((32, 3, 224, 224), (1, 3, 32, 32)):
            yield calls.make_kornia_case(make_image(shape, torch.float32))
    if not calls.get_albumentations_package():
        return
    for dtype in DTYPES:
        small, medium = make_array((3, 32, 32), dtype), make_array((3, 224, 224), dtype)
        yield calls.make_albumentations_case(small, "in Compose", compose=True)
        yield calls.make_albumentations_case(medium, "in Compose", compose=True)
        yield calls.make_albumentations_case(medium, "monochrome", monochrome=True)
        if calls.get_albumentations_package() == "albumentations":  # the other has no such option
            yield calls.make_albumentations_case(medium, "grain 2", grain=2)
            yield calls.make_albumentations_case(medium, "grain 4", grain=4)
        yield calls.make_albumentations_case(make_array((13, 256, 256), dtype))
        yield calls.make_albumentations_case(
            make_array((8, 3, 224, 224), dtype), "images", "images"
        )


def generate_other_cases() -> CaseIterator:
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        yield calls.make_tensor_case(make_image(IMAGE_SHAPE, dtype))
    for dtype in DTYPES:
        image, small = make_image(IMAGE_SHAPE, dtype), make_image((3, 32, 32), dtype)
        yield calls.make_tensor_case(image, "function", normaug.decoupled_noise)
        yield calls.make_tensor_case(small, "function", normaug.decoupled_noise)
        yield calls.make_tensor_case(tv_tensors.Image(image), "tv_tensors.Image")
        yield calls.make_tensor_case(tv_tensors.Image(small), "tv_tensors.Image")
        video = tv_tensors.Video(make_image((8, 3, 112, 112), dtype))
        yield calls.make_tensor_case(video, "tv_tensors.Video")
        yield calls.make_tensor_case(
            image.permute(1, 2, 0).contiguous().permute(2, 0, 1), "channels last"
        )
        yield calls.make_tensor_case(make_image((512, 3, 32, 32), dtype))
        yield calls.make_tensor_case(make_image((32, 3, 224, 224), dtype))
    image = make_image(IMAGE_SHAPE, torch.float32)
    yield calls.make_tensor_case(
        (image - 0.45) / 0.23, "normalised", DecoupledNoise(value_range=NORMALIZED)
    )
    yield calls.make_tensor_case(1.02 * image - 0.01, "overshooting")
    yield calls.make_tensor_case(make_image((200, 145, 145), torch.float32))
    yield calls.make_tensor_case(make_image((16, 512, 7, 7), torch.float32))
    yield calls.make_pil_case(PIL.Image.fromarray(make_array(IMAGE_SHAPE, torch.uint8)))


def generate_view_cases() -> CaseIterator:
    for shape in (IMAGE_SHAPE, (3, 1080, 1920)):
        for dtype in DTYPES:
            tensor, array = make_image(shape, dtype), make_array(shape, dtype)
            yield calls.make_view_case(tensor[:, 20:-30, 30:-50], "a crop")
            yield calls.make_view_case(array[..., ::-1], "BGR")
            yield calls.make_view_case(array[:, ::-1], "mirrored")
            yield calls.make_view_case(tensor.mT, "transposed")
            yield calls.make_view_case(np.rot90(array), "rot90")


def generate_option_cases() -> CaseIterator:
    by_channel = normaug.normalized((0.4, 0.3, 0.2), (0.2, 0.3, 0.4))  # each contains [0, 1]
    for shape in ((3, 224, 224), (32, 3, 224, 224)):
        for image in (make_image(shape, torch.float32), make_array(shape, torch.float32)):
            yield calls.make_option_case(image, "a range for each channel", value_range=by_channel)
    for shape in ((512, 3, 32, 32), (32, 3, 224, 224)):
        for dtype in DTYPES:
            seeds = torch.arange(shape[0])
            yield calls.make_option_case(make_image(shape, dtype), "a seed for each", seed=seeds)
    image = make_image(IMAGE_SHAPE, torch.float32)
    yield calls.make_option_case(image, "own range", value_range="own")
    yield calls.make_option_case(image, "two channels", channels=(0, 2))
    yield calls.make_option_case(image, "monochrome", monochrome=True)
    yield calls.make_option_case(image, "mean", mean=0.02)
    yield calls.make_option_case(image, "grain 2.5", grain=2.5)


def generate_scaling_cases(thread_count: int) -> CaseIterator:
    """Compare `thread_count` threads with one thread, on inputs of up to ten 4K frames."""
    for shape in ((256, 3, 224, 224), (3, 2160, 3840), (3, 6831, 12143)):
        yield from (
            calls.make_threading_case(make_image(shape, dtype), thread_count) for dtype in DTYPES
        )


def generate_gpu_cases(device: torch.device) -> CaseIterator:
    large = (256, 3, 224, 224)
    for dtype in (*DTYPES, torch.bfloat16):
        for shape in (large, (512, 3, 32, 32)):
            yield calls.make_tensor_case(make_image(shape, dtype, device))
    for shape in ((32, 3, 224, 224), (128, 3, 299, 299), (1, 3, 2160, 3840)):
        yield calls.make_tensor_case(make_image(shape, torch.float32, device))
    batch = make_image(large, torch.float32, device)
    yield calls.make_tensor_case(batch.to(memory_format=torch.channels_last), "channels last")
    yield interface_cases.make_gradient_case(batch)
    for name in noise_type_cases.TORCH_FORMULAS:
        yield noise_type_cases.make_noise_type_case(name, batch)


CPU_GROUPS: dict[str, Callable[[], CaseIterator]] = {
    "torchvision": generate_tensor_cases,
    "albumentations": generate_array_cases,
    "hosts": generate_framework_cases,
    "other": generate_other_cases,
    "views": generate_view_cases,
    "options": generate_option_cases,
    "types": noise_type_cases.generate_noise_type_cases,
    "interfaces": interface_cases.generate_interface_cases,
    "matrix": option_matrix.generate_matrix_cases,
    "tools": tool_cases.generate_tool_cases,
}
