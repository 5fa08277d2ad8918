"""Renders titled panels of captioned samples as one image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

_MAX_SAMPLES_PER_ROW = 8  # excluding the clean tile
_PADDING, _TITLE_HEIGHT, _CAPTION_HEIGHT = 6, 32, 22  # in pixels
_CLEAN_CAPTION = "clean"
_BACKGROUND_COLOR = (200, 200, 200)  # composited under transparent pixels


class Panel(NamedTuple):
    title: str
    samples: Sequence[PIL.Image.Image]
    captions: Sequence[str]


def render_grid(clean: PIL.Image.Image, panels: Sequence[Panel], size: int) -> PIL.Image.Image:
    """Stack `panels` vertically, each with `clean` first, in tiles of at most `size` pixels.

    All panels must have the same sample count, and all samples the size of `clean`.
    """
    title_font, caption_font = PIL.ImageFont.load_default(18), PIL.ImageFont.load_default(14)
    sample_count = len(panels[0].samples)
    clean_tile = _make_tile(clean, size)
    captions = [_CLEAN_CAPTION, *(caption for panel in panels for caption in panel.captions)]
    caption_width = math.ceil(max(map(caption_font.getlength, captions))) + _PADDING
    cell_width = max(clean_tile.width, caption_width) + _PADDING
    cell_height = clean_tile.height + _CAPTION_HEIGHT
    panel_height = _TITLE_HEIGHT + math.ceil(sample_count / _MAX_SAMPLES_PER_ROW) * cell_height
    title_width = max(int(title_font.getlength(panel.title)) for panel in panels) + _PADDING
    column_count = 1 + min(sample_count, _MAX_SAMPLES_PER_ROW)
    width = _PADDING + max(column_count * cell_width, title_width)

    grid = PIL.Image.new("RGB", (width, len(panels) * panel_height), "white")
    draw = PIL.ImageDraw.Draw(grid)

    def draw_cell(tile: PIL.Image.Image, caption: str, column: int, top: int) -> None:
        left = _PADDING + column * cell_width
        grid.paste(tile, (left, top))
        draw.text((left, top + tile.height + 2), caption, "dimgrey", caption_font)

    for panel_index, panel in enumerate(panels):
        panel_top = panel_index * panel_height
        draw.text((_PADDING, panel_top + _PADDING), panel.title, "black", title_font)
        draw_cell(clean_tile, _CLEAN_CAPTION, 0, panel_top + _TITLE_HEIGHT)
        captioned_samples = zip(panel.samples, panel.captions, strict=True)
        for sample_index, (sample, caption) in enumerate(captioned_samples):
            row, column = divmod(sample_index, _MAX_SAMPLES_PER_ROW)
            top = panel_top + _TITLE_HEIGHT + row * cell_height
            draw_cell(_make_tile(sample, size), caption, 1 + column, top)
    return grid


def _make_tile(sample: PIL.Image.Image, size: int) -> PIL.Image.Image:
    """Return `sample` composited over the background and upsampled to at most `size` pixels.

    Nearest-neighbor upsampling by an integer factor preserves the noise level.
    """
    background = PIL.Image.new("RGBA", sample.size, _BACKGROUND_COLOR)
    opaque = PIL.Image.alpha_composite(background, sample.convert("RGBA"))
    factor = size // max(sample.size)
    tile_size = (factor * sample.width, factor * sample.height)
    return opaque.resize(tile_size, PIL.Image.Resampling.NEAREST)
