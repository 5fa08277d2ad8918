"""Converts each type of image to a tensor or array and back. Every interface calls this."""

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack  # these detect tracers and modes
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torchvision import tv_tensors

from normaug.core import call_parameters
from normaug.core.autograd import NoiseFunction
from normaug.core.axes import ARRAY_CHANNEL_AXIS, TENSOR_CHANNEL_AXIS, get_batch_ndim
from normaug.core.layout import (
    add_noise_to_array,
    add_noise_to_tensor,
    get_array_layout,
    get_tensor_layout,
)
from normaug.core.operator import call_operator
from normaug.core.options import Options, fill_defaults
from normaug.core.range_validation import select_rule
from normaug.core.value_range import check_magnitude, get_default_range, get_dtype_info
from normaug.kernels.interface import CallParameters, NoiseParameters, NoiseResult

AnyImage = Tensor | np.ndarray | PIL.Image.Image
ImageT = TypeVar("ImageT", bound=AnyImage)

# The modes whose values are intensities, with the channels that get noise, or None for all.
_PIL_CHANNELS = {"LA": (0,), "RGBA": (0, 1, 2), "RGBX": (0, 1, 2)} | dict.fromkeys(
    ("L", "RGB", "CMYK", "YCbCr", "F", "I", "I;16", "I;16L", "I;16B", "I;16N")
)


def dispatch_by_type(
    image: ImageT, options: Options, parameters: CallParameters
) -> NoiseResult[ImageT]:
    """Return a noisy `image` of the same type, and levels shaped like its batch axes."""
    handler: Callable[..., object]
    if type(image) is Tensor:  # the common types first
        handler = _handle_tensor
    elif type(image) is np.ndarray:
        handler = _handle_array
    elif isinstance(image, tv_tensors.TVTensor):
        handler = _handle_tv_tensor
    elif isinstance(image, Tensor):
        handler = _handle_tensor
    elif isinstance(image, np.ma.MaskedArray):
        handler = _handle_masked_array
    elif isinstance(image, np.ndarray):
        handler = _handle_nonstandard_array
    elif isinstance(image, PIL.Image.Image):
        handler = _handle_pil_image
    else:
        raise TypeError(
            f"image must be a tensor, a NumPy array or a PIL image, got {type(image).__name__}. "
            "Open a file with PIL.Image.open, and stack a list into a batch."
        )
    return handler(image, options, parameters)  # type: ignore[arg-type, return-value]  # they match


def validate_range(image: Tensor | np.ndarray, options: Options) -> None:
    """Validate the range of `image`, in a call that a framework's Bernoulli draw skips."""
    if image.dtype == np.uint8 or select_rule(options) is None:
        return
    layout = None
    if type(image) is Tensor and not image.requires_grad:
        layout = get_tensor_layout(image, options)
    elif type(image) is np.ndarray and image.dtype.isnative and image.flags.aligned:
        layout = get_array_layout(image, options)
    if layout is None or not layout.is_dense:  # the validator needs a dense copy
        dispatch_by_type(image, options, CallParameters(NoiseParameters(0.0, 0.0, 0.0), seed=0))
    elif layout.validator is not None:
        layout.validator.validate_samples(image)


def preload_kernel() -> None:
    """Load the CPU kernel for uint8 and float32, so that forked DataLoader workers inherit it."""
    if not is_compiling():
        _compile_common_kernels()


@functools.cache
def _compile_common_kernels() -> None:
    for dtype in (np.uint8, np.float32):
        add_noise_to_array(
            np.zeros((1, 1), dtype),
            Options(),
            CallParameters(NoiseParameters(0.1, 0.1, 1.0), seed=0),
        )


def make_zero_levels(image: AnyImage, options: Options) -> Tensor | np.ndarray:
    """Return the levels of an `image` that got no noise."""
    if isinstance(image, PIL.Image.Image):
        image, options = np.asarray(image), options.replace(channel_axis=None)
    elif isinstance(image, tv_tensors.Video):
        options = _fill_video_defaults(options)
    shape = _get_batch_axes_shape(image, options)
    if isinstance(image, Tensor):
        return torch.zeros(shape, dtype=torch.float32, device=image.device)
    return np.zeros(shape, np.float32)


def _get_batch_axes_shape(image: Tensor | np.ndarray, options: Options) -> tuple[int, ...]:
    return image.shape[: get_batch_ndim(options, image.shape)]


def _handle_tensor(
    image: Tensor, options: Options, parameters: CallParameters
) -> NoiseResult[Tensor]:
    # The operator costs more than a small image's noise, so only tracers and subclasses use it.
    if is_compiling() or _is_tracing() or type(image) is not Tensor or _len_torch_dispatch_stack():
        result = call_operator(image, options, parameters)
    elif forward_ad._current_level >= 0 and forward_ad.unpack_dual(image).tangent is not None:
        raise NotImplementedError("the noise has no forward-mode gradient; use backward().")
    elif image.requires_grad and torch.is_grad_enabled():
        result = NoiseResult(*NoiseFunction.apply(image, options, parameters))
    else:
        result = add_noise_to_tensor(image, options, parameters)
    if not parameters.return_levels:
        return result
    levels = torch.as_tensor(result.levels, device=image.device)
    return NoiseResult(result.values, levels.reshape(_get_batch_axes_shape(image, options)))


def _fill_video_defaults(options: Options) -> Options:
    ndim = options.sample_ndim or 4
    axis = TENSOR_CHANNEL_AXIS if ndim >= 3 else None
    return fill_defaults(options, sample_ndim=ndim, channel_axis=axis)


def _handle_tv_tensor(
    image: tv_tensors.TVTensor, options: Options, parameters: CallParameters
) -> NoiseResult[Tensor]:
    if isinstance(image, tv_tensors.Video):
        options = _fill_video_defaults(options)
    elif not isinstance(image, tv_tensors.Image):  # a mask, boxes or keypoints
        return NoiseResult(image, torch.zeros((), device=image.device))
    values, levels = _handle_tensor(image.as_subclass(Tensor), options, parameters)
    if type(image) is tv_tensors.Image and not is_compiling():  # `wrap` takes twice as long
        return NoiseResult(values.as_subclass(tv_tensors.Image), levels)
    return NoiseResult(tv_tensors.wrap(values, like=image), levels)


def _handle_array(
    image: np.ndarray, options: Options, parameters: CallParameters
) -> NoiseResult[np.ndarray]:
    if not (image.dtype.isnative and image.flags.aligned):
        return _handle_nonstandard_array(image, options, parameters)
    result = add_noise_to_array(image, options, parameters)
    if not parameters.return_levels:
        return result
    return NoiseResult(
        result.values, np.asarray(result.levels).reshape(_get_batch_axes_shape(image, options))
    )


def _handle_nonstandard_array(
    image: np.ndarray, options: Options, parameters: CallParameters
) -> NoiseResult[np.ndarray]:
    """Handle an array subclass, a non-native byte order, or unaligned values."""
    native = np.require(image, image.dtype.newbyteorder("="), ["ALIGNED", "ENSUREARRAY"])
    values, levels = _handle_array(native, options, parameters)
    output = np.empty_like(image)
    np.copyto(output, values)
    return NoiseResult(output, levels)


def _handle_masked_array(
    image: np.ma.MaskedArray, options: Options, parameters: CallParameters
) -> NoiseResult[np.ndarray]:
    """Pass masked values through as NaN, which gets no noise and is in no range."""
    dtype_info = get_dtype_info(image.dtype)
    is_masked, clean = np.ma.getmaskarray(image), image.data
    if dtype_info.is_integer:
        # Floats would pass these checks under clip=False.
        call_parameters.check_sigma_magnitude(parameters, options, image.dtype)
        check_magnitude("mean", options.mean, options, image.dtype)
        clean = clean.astype(np.float64 if dtype_info.needs_float64 else np.float32)
        options = options.replace(value_range=options.value_range or get_default_range(dtype_info))
    values, levels = dispatch_by_type(np.where(is_masked, np.nan, clean), options, parameters)
    if dtype_info.is_integer:
        values = np.rint(values).clip(dtype_info.min_value, dtype_info.max_value)
    output = image.copy("K")
    is_changed = ~is_masked & (values != clean)  # floats may not hold a skipped value exactly
    output.data[is_changed] = values[is_changed]
    return NoiseResult(output, levels)


def _handle_pil_image(
    image: PIL.Image.Image, options: Options, parameters: CallParameters
) -> NoiseResult[PIL.Image.Image]:
    if image.mode not in _PIL_CHANNELS:
        target = "RGBA" if image.has_transparency_data else "L" if image.mode == "1" else "RGB"
        raise ValueError(
            f"image has PIL mode {image.mode}, whose values are not intensities. "
            f"Convert it first: image.convert({target!r})."
        )
    pixels = np.asarray(image)
    has_channels = pixels.ndim == 3 and (options.sample_ndim or 3) >= 3
    if options.channel_axis is not None:  # it applies only to tensors and arrays
        options = options.replace(channel_axis=None)
    options = fill_defaults(
        options,
        channels=_PIL_CHANNELS[image.mode],
        channel_axis=ARRAY_CHANNEL_AXIS if has_channels else None,
    )
    values, levels = _handle_array(pixels, options, parameters)
    output = PIL.Image.frombytes(image.mode, image.size, values.data)
    output.info = image.info.copy()
    return NoiseResult(output, levels)
