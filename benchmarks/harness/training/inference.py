"""Tiled inference with a trained denoiser on an image of any size."""

import itertools
import statistics
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from harness.training.data.conversion import compute_shared_scale
from harness.training.loop import read_checkpoint
from harness.training.networks import Denoiser
from normaug.image_files.conversion import get_color_bands, to_image
from normaug.image_files.decoding import decode_file
from normaug.image_files.scale import Scale, sample_values
from normaug.image_files.writing import encode_image, write_atomically

TILE_SIZE = 384  # a multiple of 4, so tiles align with the network's downsampling grid
# RGB to luminance and two chroma channels. The rows are orthogonal with equal norms, so white noise
# stays white and has the same variance in all three channels.
_RGB_TO_OPPONENT = (
    functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])) / 3**0.5
)
_OPPONENT_OFFSET = torch.tensor([0, 0.5, 0.5]).view(3, 1, 1)


def load_denoiser(checkpoint: Path) -> Denoiser:
    saved = read_checkpoint(checkpoint)
    try:
        return Denoiser.from_weights(saved["network"]).eval()
    except (KeyError, ValueError, RuntimeError) as error:
        raise ValueError(f"{str(checkpoint)!r} is not a denoiser's checkpoint") from error


def read_input_image(path: Path) -> PIL.Image.Image:
    """Read `path` as 8 bits at its original brightness; `read_image` brightens dark files."""
    decoded = decode_file(path)
    values, scales = decoded.values, []
    if values.dtype != np.uint8:
        sample = sample_values(get_color_bands(values))
        if values.dtype.kind in "ui" and decoded.bit_depth <= 16 and sample.min() >= 0:
            is_signed = values.dtype.kind == "i" and decoded.bit_depth == 8 * values.itemsize
            scales = [Scale(0, 2 ** (decoded.bit_depth - is_signed) - 1)]
        elif values.dtype.kind == "f" and np.mean((sample < -0.5) | (sample > 1.5)) < 0.01:
            scales = [Scale(0, 1)]
        else:  # the dtype implies no value range
            scales = [compute_shared_scale([sample])]
    if decoded.page_count > 1:
        print(f"Reading page {decoded.page_index + 1} of {decoded.page_count}")
    image = to_image(values, scales)
    image.info["icc_profile"] = decoded.icc_profile
    return image


def check_output_path(output_path: Path, input_path: Path, image: PIL.Image.Image) -> None:
    """Raise ValueError before inference if `image` cannot be saved to `output_path`."""
    if output_path.exists() and output_path.samefile(input_path):
        raise ValueError(f"{str(output_path)!r} is the input file; choose another -o")
    if not output_path.parent.is_dir():
        raise ValueError(f"cannot write {str(output_path)!r}: its directory does not exist")
    _encode_with_profile(image.crop((0, 0, 1, 1)), output_path)


def save_image(image: PIL.Image.Image, output_path: Path) -> None:
    write_atomically(output_path, _encode_with_profile(image, output_path))


def _encode_with_profile(image: PIL.Image.Image, output_path: Path) -> bytes:
    return encode_image(image, output_path, quality=95, icc_profile=image.info.get("icc_profile"))


def denoise_image(network: Denoiser, image: PIL.Image.Image) -> PIL.Image.Image:
    """Denoise `image`, of mode L, LA, RGB or RGBA, with `network`. Alpha is unchanged."""
    pixels = np.atleast_3d(np.array(image))
    color_channels = torch.from_numpy(pixels).permute(2, 0, 1)[: 1 if image.mode[0] == "L" else 3]
    color_channels[:] = denoise_pixels(network, color_channels)
    result = PIL.Image.fromarray(pixels[..., 0] if image.mode == "L" else pixels)
    result.info["icc_profile"] = _get_icc_profile(image)
    return result


@torch.no_grad()
def denoise_pixels(network: Denoiser, pixels: Tensor) -> Tensor:
    """Denoise the grayscale or RGB uint8 `pixels` (C, H, W) with `network`, tile by tile."""
    is_grayscale = all(torch.equal(channel, pixels[0]) for channel in pixels)
    noisy = pixels[:1] if is_grayscale else pixels
    output = torch.empty_like(pixels)
    _, height, width = noisy.shape
    tile_origins = list(itertools.product(range(0, height, TILE_SIZE), range(0, width, TILE_SIZE)))
    for top, left in tqdm(tile_origins, "tiles", leave=False, delay=1):
        # A margin of the receptive radius makes each tile equal to the untiled result.
        top_margin, left_margin = (
            min(top, network.receptive_radius),
            min(left, network.receptive_radius),
        )
        bottom, right = top + TILE_SIZE, left + TILE_SIZE
        tile = noisy[
            :,
            top - top_margin : bottom + network.receptive_radius,
            left - left_margin : right + network.receptive_radius,
        ]
        restored = _denoise_tile(network, tile / 255)
        if not restored.isfinite().all():
            raise ValueError(
                "the checkpoint's network returns NaN or infinity, so its training diverged; "
                "train again with a lower --lr, or choose another --checkpoint"
            )
        inner = restored[
            :, top_margin : top_margin + TILE_SIZE, left_margin : left_margin + TILE_SIZE
        ]
        output[:, top:bottom, left:right] = (255 * inner).round().clamp(0, 255)
    return output


def _get_icc_profile(image: PIL.Image.Image) -> bytes | None:
    """Return the ICC profile of `image`, or None if it is for another mode, such as CMYK."""
    profile = image.info.get("icc_profile") or b""
    color_space = profile[16:20]
    return profile if color_space == (b"GRAY" if image.mode[0] == "L" else b"RGB ") else None


def _denoise_tile(network: Denoiser, tile: Tensor) -> Tensor:
    """Denoise `tile` (C, H, W), whose channel count may differ from that of `network`."""

    def run_network(images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padded = functional.pad(images, (0, -width % 4, 0, -height % 4), mode="replicate")
        return network(padded.to(network.head.weight.device))[..., :height, :width].cpu()

    if len(tile) == network.channel_count:
        return run_network(tile[None])[0]
    if network.channel_count == 1:
        # Most detail is in the luminance, so this outperforms denoising R, G and B separately.
        planes = _mix_channels(_RGB_TO_OPPONENT, tile) + _OPPONENT_OFFSET
        return _mix_channels(
            _RGB_TO_OPPONENT.inverse(), run_network(planes[:, None])[:, 0] - _OPPONENT_OFFSET
        )
    # An RGB network treats noise that is identical across channels as detail. Adding chroma noise
    # of the same sigma decorrelates the channels and leaves the luminance unchanged.
    generator = torch.Generator().manual_seed(0)
    chroma_noise = _estimate_noise_sigma(tile[0]) * torch.randn(
        2, *tile.shape[1:], generator=generator
    )
    rgb_tile = _mix_channels(_RGB_TO_OPPONENT.inverse(), torch.cat([tile, chroma_noise]))
    return run_network(rgb_tile[None])[0].mean(0, keepdim=True)


def _mix_channels(matrix: Tensor, channels: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # bfloat16 cannot represent all 256 gray levels
        return torch.einsum("ij,jhw->ihw", matrix, channels)


def _estimate_noise_sigma(gray: Tensor) -> float:
    """Estimate the white-noise sigma of `gray` from its median absolute diagonal difference."""
    detail = gray.diff(dim=0).diff(dim=1) / 2
    median_of_normal = statistics.NormalDist().inv_cdf(0.75)  # median of |N(0, 1)|
    return float(detail.abs().median()) / median_of_normal if detail.numel() else 0.0
