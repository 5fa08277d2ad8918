"""Render docs/images/noise-types.png from scikit-image's CC0 photograph of a coffee cup."""

from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import PIL.ImageOps
import skimage

from normaug import decoupled_noise
from normaug.kernels.noise_types import NOISE_TYPES

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs" / "images" / "noise-types.png"
SIGMA = 0.2
COLUMN_COUNT, ROW_COUNT = 3, 2
# In pixels. The total width fits a README, so a browser does not attenuate the noise by resampling.
TILE_WIDTH, TILE_HEIGHT, PADDING, TITLE_HEIGHT = 268, 192, 6, 30
UPSAMPLING_FACTOR = 2  # also reduces the file size, as noise is incompressible


def main() -> None:
    size = (TILE_WIDTH // UPSAMPLING_FACTOR, TILE_HEIGHT // UPSAMPLING_FACTOR)
    clean = PIL.ImageOps.fit(PIL.Image.fromarray(skimage.data.coffee()), size)
    samples = {"clean": clean} | {
        name: decoupled_noise(clean, SIGMA, "fixed", noise_type=name, seed=0)
        for name in NOISE_TYPES
    }
    cell_width, cell_height = TILE_WIDTH + PADDING, TILE_HEIGHT + TITLE_HEIGHT
    grid_size = (COLUMN_COUNT * cell_width + PADDING, ROW_COUNT * cell_height + PADDING)
    grid = PIL.Image.new("RGB", grid_size, "white")
    draw, font = PIL.ImageDraw.Draw(grid), PIL.ImageFont.load_default(20)
    for index, (title, sample) in enumerate(samples.items()):
        row, column = divmod(index, COLUMN_COUNT)
        left, top = PADDING + column * cell_width, TITLE_HEIGHT + row * cell_height
        draw.text((left + TILE_WIDTH // 2, top - PADDING), title, "black", font, anchor="ms")
        tile = sample.resize((TILE_WIDTH, TILE_HEIGHT), PIL.Image.Resampling.NEAREST)
        grid.paste(tile, (left, top))
    grid.save(OUTPUT_PATH, optimize=True)


if __name__ == "__main__":
    main()
