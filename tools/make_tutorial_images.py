"""Render the tutorial's figures into docs/images, from scikit-image's CC0 photographs."""

from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import skimage
import torch
from matplotlib.figure import Figure

from normaug import decoupled_noise, sorted_samples

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "docs" / "images"
# Noise makes a PNG several times larger. Chroma subsampling would hide color noise.
JPEG_OPTIONS = {"quality": 70, "subsampling": 0, "optimize": True}
DPI = 100
TILE_SIZE, TILE_GAP, TITLE_HEIGHT = 168, 6, 26  # in pixels


def save_comparison(
    photograph: np.ndarray, options_by_title: dict[str, dict[str, Any]], file_name: str
) -> None:
    """Save a row of copies of `photograph`, with Gaussian noise for each of `options_by_title`."""
    tile = np.array(PIL.ImageOps.fit(PIL.Image.fromarray(photograph), (TILE_SIZE, TILE_SIZE)))
    stride = TILE_SIZE + TILE_GAP
    width, height = stride * len(options_by_title) - TILE_GAP, TILE_SIZE + TITLE_HEIGHT
    figure = Figure((width / DPI, height / DPI), DPI)
    for index, (title, options) in enumerate(options_by_title.items()):
        # figimage does not resample, which would attenuate the noise.
        figure.figimage(decoupled_noise(tile, norm="chi", seed=index, **options), index * stride)
        center = (index * stride + TILE_SIZE / 2) / width
        figure.text(center, (TILE_SIZE + 8) / height, title, ha="center", family="monospace")
    figure.savefig(OUTPUT_DIRECTORY / file_name, pil_kwargs=JPEG_OPTIONS)


def save_level_histograms(file_name: str) -> None:
    """Save a histogram of the level for each of three norm distributions, at `sigma=0.1`."""
    figure = Figure((8.6, 2.2), DPI, layout="constrained")
    batch = torch.zeros(10_000, 3, 32, 32, dtype=torch.uint8)
    norms = ("max_entropy", "gamma_distance", "chi")
    for axes, norm in zip(figure.subplots(1, len(norms)), norms, strict=True):
        _, levels = decoupled_noise(batch, 0.1, norm, seed=0, return_level=True)
        axes.hist(levels.numpy(), bins=np.arange(0, 0.35, 0.008))
        axes.set_title(f'norm="{norm}"', family="monospace", size=10)
        axes.set(xlabel="level", yticks=[])
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(OUTPUT_DIRECTORY / file_name)


def main() -> None:
    grid = sorted_samples(skimage.data.chelsea(), sigma=0.2, count=5, seed=0, size=140)
    grid.save(OUTPUT_DIRECTORY / "sorted-samples.jpg", **JPEG_OPTIONS)
    coffee = skimage.data.coffee()
    sigmas = (0, 0.05, 0.1, 0.2, 0.4)
    save_comparison(coffee, {f"sigma={sigma}": {"sigma": sigma} for sigma in sigmas}, "sigmas.jpg")
    options_by_title: dict[str, dict[str, Any]] = {
        "sigma=0.1": {},
        "monochrome=True": {"monochrome": True},
        "grain=3": {"grain": 3},
        "channels=(2,)": {"channels": (2,)},
        "mean=0.2": {"mean": 0.2},
    }
    save_comparison(coffee, options_by_title, "options.jpg")
    save_level_histograms("levels.png")


if __name__ == "__main__":
    main()
