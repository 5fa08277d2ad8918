"""Image quality metrics for images (C, H, W) in [0, 1]."""

import numpy as np
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import Tensor

SSIM_WINDOW = 11  # scikit-image's window size for a Gaussian with sigma 1.5


def compute_psnr(image: Tensor, clean: Tensor) -> float:
    """Return the PSNR of `image` against `clean` in dB, capped at 100 so that means are finite."""
    with np.errstate(divide="ignore"):
        return min(float(peak_signal_noise_ratio(clean.numpy(), image.numpy(), data_range=1)), 100)


def compute_ssim(image: Tensor, clean: Tensor) -> float:
    """Return the SSIM (Wang et al. 2004) of `image` against `clean`, averaged over channels."""
    similarity = structural_similarity(
        clean.numpy(),
        image.numpy(),
        data_range=1,
        channel_axis=0,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    return float(similarity)
